# In the style of k0s.
flags: >-
  --root-dir=/var/lib/k0s/kubelet --config=/run/k0s/kubelet/config.yaml --kubeconfig=/var/lib/k0s/kubelet.conf --v=1
  --cert-dir=/var/lib/k0s/kubelet/pki --runtime-cgroups=/system.slice/containerd.service --hostname-override=NODE_NAME
config:
  /run/k0s/kubelet/config.yaml:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /var/lib/k0s/pki/ca.crt}
    authorization: {mode: Webhook}
    cgroupsPerQOS: true
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    containerRuntimeEndpoint: unix:///run/k0s/containerd.sock
    eventRecordQPS: 0
    kubeReservedCgroup: system.slice
    kubeletCgroups: /system.slice/containerd.service
    resolvConf: /etc/resolv.conf
    rotateCertificates: true
    tlsCipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256]
    tlsMinVersion: VersionTLS12
    volumePluginDir: /usr/libexec/k0s/kubelet-plugins/volume/exec
links:
  /var/lib/k0s/kubelet.conf: /etc/kubernetes/kubelet.conf
  /var/lib/k0s/pki/ca.crt: /etc/kubernetes/pki/ca.crt
  /run/k0s/containerd.sock: /run/containerd/containerd.sock
expect: {eventRecordQPS: 0}
