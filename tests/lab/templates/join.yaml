apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery:
  bootstrapToken: {apiServerEndpoint: "@HUB_IP@:6443", token: "@TOKEN@", unsafeSkipCAVerification: true}
nodeRegistration:
  taints: @TAINTS@
  ignorePreflightErrors: [all] # they judge the host's kernel and swap
patches: {directory: /etc/kubernetes/patches}
timeouts: {kubeletHealthCheck: 2m, tlsBootstrap: 2m}
