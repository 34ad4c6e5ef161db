# In the style of Bottlerocket.
flags: >-
  --cloud-provider external --kubeconfig /etc/kubernetes/kubelet/kubeconfig --config /etc/kubernetes/kubelet/config
  --container-runtime-endpoint=unix:///run/containerd/containerd.sock --containerd=/run/containerd/containerd.sock --root-dir /var/lib/kubelet
  --cert-dir /var/lib/kubelet/pki --hostname-override NODE_NAME --node-ip NODE_IP --node-labels "" --register-with-taints ""
  --runtime-cgroups=/runtime.slice/containerd.service
config:
  /etc/kubernetes/kubelet/config:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
    authorization: {mode: Webhook}
    address: 0.0.0.0
    clusterDNS: [10.100.0.10]
    clusterDomain: cluster.local
    configMapAndSecretChangeDetectionStrategy: Cache
    cpuCFSQuota: true
    cpuManagerPolicy: none
    hairpinMode: hairpin-veth
    kubeAPIBurst: 10000
    kubeAPIQPS: 10000
    kubeReserved: {cpu: 70m, memory: 574Mi, ephemeral-storage: 1Gi}
    kubeReservedCgroup: /runtime
    podPidsLimit: 1048576
    protectKernelDefaults: true
    resolvConf: /run/netdog/resolv.conf
    runtimeRequestTimeout: 15m
    seccompDefault: false
    shutdownGracePeriod: 0s
    staticPodPath: /etc/kubernetes/static-pods/
    volumePluginDir: /var/lib/kubelet/plugins/volume/exec
links:
  /etc/kubernetes/kubelet/kubeconfig: /etc/kubernetes/kubelet.conf
  /run/netdog/resolv.conf: /etc/resolv.conf
expect: {podPidsLimit: 1048576}
