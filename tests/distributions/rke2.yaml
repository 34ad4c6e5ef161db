# In the style of RKE2.
flags: >-
  --volume-plugin-dir=/var/lib/kubelet/volumeplugins --file-check-frequency=5s --sync-frequency=30s --cloud-provider=external
  --config-dir=/var/lib/rancher/rke2/agent/etc/kubelet.conf.d --containerd=/run/k3s/containerd/containerd.sock --hostname-override=NODE_NAME
  --kubeconfig=/var/lib/rancher/rke2/agent/kubelet.kubeconfig --node-ip=NODE_IP --node-labels= --read-only-port=0
config:
  /var/lib/rancher/rke2/agent/etc/kubelet.conf.d/00-rke2-defaults.conf:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /var/lib/rancher/rke2/agent/client-ca.crt}
    authorization: {mode: Webhook}
    address: 0.0.0.0
    clusterDNS: [10.43.0.10]
    clusterDomain: cluster.local
    containerRuntimeEndpoint: unix:///run/k3s/containerd/containerd.sock
    crashLoopBackOff: {}
    evictionMinimumReclaim: {imagefs.available: 10%, nodefs.available: 10%}
    healthzBindAddress: 127.0.0.1
    imageMaximumGCAge: 0s
    memorySwap: {}
    serializeImagePulls: false
    staticPodPath: /var/lib/rancher/rke2/agent/pod-manifests
    tlsCertFile: /var/lib/kubelet/pki/kubelet.crt
    tlsPrivateKeyFile: /var/lib/kubelet/pki/kubelet.key
links:
  /var/lib/rancher/rke2/agent/kubelet.kubeconfig: /etc/kubernetes/kubelet.conf
  /var/lib/rancher/rke2/agent/client-ca.crt: /etc/kubernetes/pki/ca.crt
  /run/k3s/containerd/containerd.sock: /run/containerd/containerd.sock
expect: {fileCheckFrequency: 5s}
