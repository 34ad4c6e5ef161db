# In the style of MicroK8s, which passes flags and no file.
flags: >-
  --kubeconfig=/var/snap/microk8s/current/credentials/kubelet.config --cert-dir=/var/snap/microk8s/current/certs
  --client-ca-file=/var/snap/microk8s/current/certs/ca.crt --anonymous-auth=false --authentication-token-webhook=true
  --root-dir=/var/snap/microk8s/common/var/lib/kubelet --read-only-port=0 --serialize-image-pulls=false
  --container-runtime-endpoint=/var/snap/microk8s/common/run/containerd.sock --containerd=/var/snap/microk8s/common/run/containerd.sock
  --node-labels=microk8s.io/cluster=true,node.kubernetes.io/microk8s-worker=microk8s-worker
  --cluster-domain=cluster.local --cluster-dns=10.152.183.10 --resolv-conf=/etc/resolv.conf --authorization-mode=Webhook
links:
  /var/snap/microk8s/current/credentials/kubelet.config: /etc/kubernetes/kubelet.conf
  /var/snap/microk8s/current/certs/ca.crt: /etc/kubernetes/pki/ca.crt
  /var/snap/microk8s/common/run/containerd.sock: /run/containerd/containerd.sock
expect: {clusterDNS: [10.152.183.10]}
