# One port number in three protocols. Only TCP is balanced in the socket, or rejected with a reset.
steps:
- name: Ports are matched by name
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: dns}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{name: t, port: 53}, {name: u, port: 53, protocol: UDP}, {name: s, port: 53, protocol: SCTP}]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: dns-1, labels: {kubernetes.io/service-name: dns}}
    addressType: IPv4
    ports: [{name: s, port: 3053, protocol: SCTP}, {name: t, port: 1053}, {name: u, port: 2053, protocol: UDP}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2}
- name: The slice goes
  delete: [EndpointSlice/dns-1]
