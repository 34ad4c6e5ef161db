apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: "@TOKEN@", ttl: 0s}]
localAPIEndpoint: {advertiseAddress: "@HUB_IP@"}
nodeRegistration: {name: hub, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v@KUBERNETES@
apiServer: {certSANs: [127.0.0.1]} # where k3s has its load balancer
certificatesDir: "@PKI@"
networking: {podSubnet: "@POD_CIDRS@", serviceSubnet: "@SERVICE_CIDRS@"}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
cgroupRoot: /kubelet
failSwapOn: false
failCgroupV1: false
# The nodes share the host's disk, however full that is.
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
