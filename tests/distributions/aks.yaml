# In the style of AKS, which passes flags and no file.
flags: >-
  --enable-server --v=2 --address=0.0.0.0 --kubeconfig=/var/lib/kubelet/kubeconfig --cloud-provider=external
  --anonymous-auth=false --authentication-token-webhook=true --authorization-mode=Webhook
  --client-ca-file=/etc/kubernetes/certs/ca.crt --tls-cert-file=/var/lib/kubelet/pki/kubelet.crt --tls-private-key-file=/var/lib/kubelet/pki/kubelet.key
  --cgroups-per-qos=true --enforce-node-allocatable=pods --kube-reserved=cpu=100m,memory=1638Mi,pid=1000
  --cluster-dns=10.0.0.10 --cluster-domain=cluster.local --container-log-max-size=50M --event-qps=0 --feature-gates=
  --image-gc-low-threshold=80 --max-pods=250 --node-status-update-frequency=10s --pod-max-pids=-1
  --node-labels=agentpool=system,kubernetes.azure.com/mode=system --pod-infra-container-image=example.com/pause:3.6
  --pod-manifest-path=/etc/kubernetes/manifests --protect-kernel-defaults=true --read-only-port=0 --rotate-certificates=true
  --runtime-request-timeout=15m --serialize-image-pulls=false --streaming-connection-idle-timeout=4h
  --volume-plugin-dir=/etc/kubernetes/volumeplugins --runtime-cgroups=/system.slice/containerd.service
  --image-credential-provider-config=/var/lib/kubelet/providers.yaml --image-credential-provider-bin-dir=/var/lib/kubelet/providers
config:
  /var/lib/kubelet/providers.yaml:
    apiVersion: kubelet.config.k8s.io/v1
    kind: CredentialProviderConfig
    providers:
      - name: acr-credential-provider
        apiVersion: credentialprovider.kubelet.k8s.io/v1
        defaultCacheDuration: 10m
        matchImages: ["*.acr.example"]
        args: [/etc/kubernetes/azure.json]
        tokenAttributes:
          serviceAccountTokenAudience: api://exchange
          cacheType: ServiceAccount
          requireServiceAccount: false
          optionalServiceAccountAnnotationKeys: [kubernetes.azure.com/acr-client-id]
links:
  /var/lib/kubelet/kubeconfig: /etc/kubernetes/kubelet.conf
  /etc/kubernetes/certs/ca.crt: /etc/kubernetes/pki/ca.crt
  /var/lib/kubelet/providers/acr-credential-provider: /bin/false
expect: {nodeStatusUpdateFrequency: 10s, nodeStatusReportFrequency: 5m0s}
