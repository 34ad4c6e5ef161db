# In the style of EKS on Amazon Linux 2023.
flags: >-
  --config=/etc/eks/kubelet/config.json --config-dir=/etc/eks/kubelet/config.json.d --kubeconfig=/var/lib/kubelet/kubeconfig
  --cloud-provider=external --hostname-override=NODE_NAME --node-ip=NODE_IP --runtime-cgroups=/runtime.slice/containerd.service
  --node-labels=eks.amazonaws.com/nodegroup=general,eks.amazonaws.com/capacityType=ON_DEMAND
  --image-credential-provider-config=/etc/eks/providers/config.json --image-credential-provider-bin-dir=/etc/eks/providers
config:
  /etc/eks/kubelet/config.json:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
    authorization: {mode: Webhook}
    clusterDNS: [10.100.0.10]
    clusterDomain: cluster.local
    featureGates: {RotateKubeletServerCertificate: true, MutableCSINodeAllocatableCount: true}
    hairpinMode: hairpin-veth
    kubeReserved: {cpu: 70m, ephemeral-storage: 1Gi, memory: 574Mi}
    kubeReservedCgroup: /runtime
    systemReservedCgroup: /system
    logging: {verbosity: 2}
    maxPods: 29
    protectKernelDefaults: true
    providerID: aws:///eu-north-1a/i-0123456789abcdef0
    readOnlyPort: 0
    serializeImagePulls: false
    serverTLSBootstrap: true
    tlsCertFile: /var/lib/kubelet/pki/kubelet.crt
    tlsPrivateKeyFile: /var/lib/kubelet/pki/kubelet.key
    tlsCipherSuites: [TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305, TLS_RSA_WITH_AES_128_GCM_SHA256]
  /etc/eks/kubelet/config.json.d/40-user.conf:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    maxPods: 58
  /etc/eks/providers/config.json:
    apiVersion: kubelet.config.k8s.io/v1
    kind: CredentialProviderConfig
    providers:
      - name: ecr-credential-provider
        apiVersion: credentialprovider.kubelet.k8s.io/v1
        defaultCacheDuration: 10m
        matchImages: ["*.dkr.ecr.*.example"]
links:
  /var/lib/kubelet/kubeconfig: /etc/kubernetes/kubelet.conf
  /etc/eks/providers/ecr-credential-provider: /bin/false
expect: {maxPods: 58}
