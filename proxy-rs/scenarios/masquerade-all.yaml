# All clients of a cluster IP are masqueraded, so none is balanced in the socket.
config:
  iptables: {masqueradeAll: true, masqueradeBit: 3}
  nftables: {masqueradeAll: true, masqueradeBit: 3}
steps:
- name: A cluster IP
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
    - {addresses: [10.244.1.2], nodeName: node1}
