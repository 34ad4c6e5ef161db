# In the style of kubespray, with its hardening.
flags: >-
  --v=2 --node-ip=NODE_IP --hostname-override=NODE_NAME --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf
  --config=/etc/kubernetes/kubelet-config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf --runtime-cgroups=/system.slice/containerd.service
config:
  /etc/kubernetes/kubelet-config.yaml:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /etc/kubernetes/ssl/ca.crt}
    authorization: {mode: Webhook}
    address: NODE_IP
    clusterDNS: [169.254.25.10]
    clusterDomain: cluster.local
    containerLogMaxFiles: 5
    containerRuntimeEndpoint: unix:///var/run/containerd/containerd.sock
    enforceNodeAllocatable: [pods]
    eventRecordQPS: 1
    healthzBindAddress: 127.0.0.1
    healthzPort: 10248
    kubeletCgroups: /system.slice/kubelet.service
    kubeReserved: {cpu: 100m, memory: 256Mi, ephemeral-storage: 500Mi, pid: "1000"}
    makeIPTablesUtilChains: true
    maxParallelImagePulls: 1
    nodeStatusUpdateFrequency: 10s
    podPidsLimit: -1
    protectKernelDefaults: true
    rotateCertificates: true
    shutdownGracePeriod: 60s
    shutdownGracePeriodCriticalPods: 20s
    streamingConnectionIdleTimeout: 5m
links:
  /etc/kubernetes/ssl/ca.crt: /etc/kubernetes/pki/ca.crt
expect: {nodeStatusReportFrequency: 10s}
