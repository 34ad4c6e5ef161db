# More than 32 backends are grouped in iptables. A frontend that does not fit in the eBPF maps is left to the table.
flags: [--ebpf-max-backends=33]
steps:
- name: 33 endpoints
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80}]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.10], nodeName: node2}
    - {addresses: [10.244.2.11], nodeName: node2}
    - {addresses: [10.244.2.12], nodeName: node2}
    - {addresses: [10.244.2.13], nodeName: node2}
    - {addresses: [10.244.2.14], nodeName: node2}
    - {addresses: [10.244.2.15], nodeName: node2}
    - {addresses: [10.244.2.16], nodeName: node2}
    - {addresses: [10.244.2.17], nodeName: node2}
    - {addresses: [10.244.2.18], nodeName: node2}
    - {addresses: [10.244.2.19], nodeName: node2}
    - {addresses: [10.244.2.20], nodeName: node2}
    - {addresses: [10.244.2.21], nodeName: node2}
    - {addresses: [10.244.2.22], nodeName: node2}
    - {addresses: [10.244.2.23], nodeName: node2}
    - {addresses: [10.244.2.24], nodeName: node2}
    - {addresses: [10.244.2.25], nodeName: node2}
    - {addresses: [10.244.2.26], nodeName: node2}
    - {addresses: [10.244.2.27], nodeName: node2}
    - {addresses: [10.244.2.28], nodeName: node2}
    - {addresses: [10.244.2.29], nodeName: node2}
    - {addresses: [10.244.2.30], nodeName: node2}
    - {addresses: [10.244.2.31], nodeName: node2}
    - {addresses: [10.244.2.32], nodeName: node2}
    - {addresses: [10.244.2.33], nodeName: node2}
    - {addresses: [10.244.2.34], nodeName: node2}
    - {addresses: [10.244.2.35], nodeName: node2}
    - {addresses: [10.244.2.36], nodeName: node2}
    - {addresses: [10.244.2.37], nodeName: node2}
    - {addresses: [10.244.2.38], nodeName: node2}
    - {addresses: [10.244.2.39], nodeName: node2}
    - {addresses: [10.244.2.40], nodeName: node2}
    - {addresses: [10.244.2.41], nodeName: node2}
    - {addresses: [10.244.2.42], nodeName: node2}
- name: One more changes one group, and does not fit in the maps
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.43], nodeName: node2}
- name: Only that one stays
  delete: [EndpointSlice/web-1]
