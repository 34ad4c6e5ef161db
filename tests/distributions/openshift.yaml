# In the style of OpenShift with a performance profile, less what only its own fork of the kubelet has.
flags: >-
  --config=/etc/openshift/kubelet.conf --kubeconfig=/var/lib/kubelet/kubeconfig --runtime-cgroups=/system.slice/crio.service
  --container-runtime-endpoint=/var/run/crio/crio.sock --node-labels=node.openshift.io/os_id=rhcos --node-ip=NODE_IP
  --minimum-container-ttl-duration=6m0s --cloud-provider= --hostname-override= --provider-id= --v=2
  --volume-plugin-dir=/etc/kubernetes/kubelet-plugins/volume/exec --system-reserved=cpu=500m,memory=1Gi,ephemeral-storage=1Gi
config:
  /etc/openshift/kubelet.conf:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
    authorization: {mode: Webhook}
    clusterDNS: [172.31.0.10]
    clusterDomain: cluster.local
    containerLogMaxSize: 50Mi
    enableSystemLogQuery: true
    featureGates: {NodeLogQuery: true, ProcMountType: true, SELinuxMount: false, UserNamespacesSupport: true}
    maxPods: 250
    memorySwap: {swapBehavior: NoSwap}
    nodeStatusReportFrequency: 5m
    nodeStatusUpdateFrequency: 10s
    podPidsLimit: 4096
    reservedSystemCPUs: "0"
    systemCgroups: /system.slice
    tlsMinVersion: VersionTLS12
links:
  /var/lib/kubelet/kubeconfig: /etc/kubernetes/kubelet.conf
  /run/crio/crio.sock: /run/containerd/containerd.sock
expect: {reservedSystemCPUs: "0"}
