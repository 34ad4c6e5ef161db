# A cluster IP wins over a load balancer's address, that over an external IP, and then the older Service.
steps:
- name: The older Service has the external IP, but not the other's cluster IP
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: old, creationTimestamp: '2020-01-01T00:00:00Z'}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80}]
      externalIPs: [203.0.113.1, 10.96.0.11]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: old-1, labels: {kubernetes.io/service-name: old}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2}
  - apiVersion: v1
    kind: Service
    metadata: {name: new, creationTimestamp: '2021-01-01T00:00:00Z'}
    spec:
      clusterIPs: [10.96.0.11]
      ports: [{port: 80}]
      externalIPs: [203.0.113.1]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: new-1, labels: {kubernetes.io/service-name: new}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.3], nodeName: node2}
- name: The newer one gets it as its load balancer
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: new, creationTimestamp: '2021-01-01T00:00:00Z'}
    spec:
      clusterIPs: [10.96.0.11]
      ports: [{port: 80}]
      type: LoadBalancer
    status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
- name: The winner goes, and the other takes both addresses
  delete: [Service/new]
