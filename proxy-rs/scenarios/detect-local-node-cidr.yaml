# Pods are known by the Node's range, and a change of it rewrites the rules.
config: {detectLocalMode: NodeCIDR}
steps:
- name: The first range
  apply:
  - apiVersion: v1
    kind: Node
    metadata: {name: node1}
    spec: {podCIDRs: [10.244.1.0/24]}
    status: {addresses: [{type: InternalIP, address: 192.168.0.1}]}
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
    - {addresses: [10.244.2.2], nodeName: node2}
- name: Another range
  apply:
  - apiVersion: v1
    kind: Node
    metadata: {name: node1}
    spec: {podCIDRs: [10.244.9.0/24]}
    status: {addresses: [{type: InternalIP, address: 192.168.0.1}]}
