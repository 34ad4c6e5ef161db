# In the style of GKE on Container-Optimized OS.
flags: >-
  --v=2 --cloud-provider=external --config /home/kubernetes/kubelet-config.yaml --kubeconfig=/var/lib/kubelet/kubeconfig
  --experimental-mounter-path=/home/kubernetes/containerized_mounter/mounter --cert-dir=/var/lib/kubelet/pki/
  --max-pods=110 --node-labels=cloud.google.com/gke-nodepool=default-pool --node-status-max-images=25
  --volume-plugin-dir=/home/kubernetes/flexvolume --registry-qps=10 --registry-burst=20
  --container-runtime-endpoint=unix:///run/containerd/containerd.sock --runtime-cgroups=/system.slice/containerd.service
config:
  /home/kubernetes/kubelet-config.yaml:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /etc/srv/kubernetes/pki/ca-certificates.crt}
    authorization: {mode: Webhook}
    clusterDNS: [10.8.0.10]
    clusterDomain: cluster.local
    enableDebuggingHandlers: true
    featureGates: {ExecProbeTimeout: false, RotateKubeletServerCertificate: true}
    kernelMemcgNotification: true
    kubeReserved: {cpu: 60m, ephemeral-storage: 1Gi, memory: 1019Mi}
    maxParallelImagePulls: 2
    readOnlyPort: 10255
    serializeImagePulls: false
    staticPodPath: /etc/kubernetes/manifests
links:
  /var/lib/kubelet/kubeconfig: /etc/kubernetes/kubelet.conf
  /etc/srv/kubernetes/pki/ca-certificates.crt: /etc/kubernetes/pki/ca.crt
expect: {maxParallelImagePulls: 2, registryPullQPS: 10}
