# nftables, ebpf, iptables or ipvs. Empty is nftables, except that an upgrade keeps the mode that is installed.
mode: ""

# The release of Kubernetes to stand in for, such as "1.36". If empty, the cluster's, within 1.34 to 1.37.
emulatedVersion: ""

# Where the API server is. It cannot be reached through its Service before the proxy runs.
apiServer:
  host: ""
  port: 6443

# The range of all pods' addresses, or one for each family with a comma between. If empty, that of kube-proxy's ConfigMap.
clusterCIDR: ""

# More fields of KubeProxyConfiguration, and more flags.
config: {}
extraArgs: []

# No image is published: build one with `make image` or the Dockerfile.
image:
  repository: localhost/proxy-rs
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
resources:
  requests: {cpu: 10m, memory: 32Mi}

# Traffic flows on while a node's proxy is replaced, but changes wait for the new one.
maxUnavailable: 10%

healthPort: 10256
metricsPort: 10249

# Where the container runtime mounts its pods' network namespaces. Only ebpf mode looks.
netnsFolder: /var/run/netns

# Keeps the Services on each node's disk, and serves them after a reboot without the API server. The kubelet needs its own flag.
offlineAutonomy: false

# For the Prometheus operator. It also opens the metrics port to the network.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Removes the rules and pins from each node, and runs no proxy. The script `clean-nodes` sets it.
cleanup: false
