# Each family has its own addresses, endpoints and source ranges.
steps:
- name: IPv4 alone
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
    - {addresses: [10.244.2.2], nodeName: node2}
- name: IPv6 joins, with a load balancer
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10, 'fd00:96::10']
      ports: [{port: 80, nodePort: 30080}]
      type: LoadBalancer
      loadBalancerSourceRanges: [198.51.100.0/24, '2001:db8:1::/48']
    status: {loadBalancer: {ingress: [{ip: '2001:db8::1'}]}}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-v6, labels: {kubernetes.io/service-name: web}}
    addressType: IPv6
    ports: [{port: 8080}]
    endpoints:
    - {addresses: ['fd00:244:0:1::2'], nodeName: node1}
- name: IPv6 leaves
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80}]
