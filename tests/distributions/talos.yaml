# In the style of Talos, whose static pods come from a URL.
flags: >-
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubeconfig --kubeconfig=/etc/kubernetes/kubeconfig-kubelet
  --cert-dir=/var/lib/kubelet/pki --config=/etc/kubernetes/kubelet.yaml --hostname-override=NODE_NAME --node-ip=NODE_IP
config:
  /etc/kubernetes/kubelet.yaml:
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication:
      anonymous: {enabled: false}
      webhook: {enabled: true, cacheTTL: 2m0s}
      x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
    authorization: {mode: Webhook}
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    kubeletCgroups: /podruntime/kubelet
    systemCgroups: /system
    logging: {format: json, flushFrequency: 0, options: {json: {infoBufferSize: "0"}}}
    oomScoreAdj: -450
    port: 10250
    protectKernelDefaults: true
    rotateCertificates: true
    seccompDefault: true
    serializeImagePulls: false
    shutdownGracePeriod: 30s
    shutdownGracePeriodCriticalPods: 10s
    staticPodURL: http://127.0.0.1:40781
    streamingConnectionIdleTimeout: 5m0s
    systemReserved: {cpu: 50m, ephemeral-storage: 256Mi, memory: 384Mi, pid: "100"}
    tlsMinVersion: VersionTLS13
links:
  /etc/kubernetes/kubeconfig-kubelet: /etc/kubernetes/kubelet.conf
run: >-
  systemd-run systemd-socket-activate --accept --inetd --listen=127.0.0.1:40781
  sh -c 'sed -n "/^\r/q"; printf "HTTP/1.0 200 OK\r\n\r\n"'
expect: {staticPodURL: "http://127.0.0.1:40781"}
