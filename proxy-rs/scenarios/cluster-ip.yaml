# The life of a cluster IP. Only clients that are not pods are masqueraded, and an endpoint that reaches itself.
steps:
- name: One endpoint here, one elsewhere and one that is not ready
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
    - {addresses: [10.244.2.2], nodeName: node2}
    - {addresses: [10.244.2.3], nodeName: node2, conditions: {ready: false, serving: false}}
- name: An endpoint in two slices counts once, and only its first address
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2, 10.244.2.99], nodeName: node2}
- name: The local endpoint goes
  delete: [EndpointSlice/web-1]
- name: The Service goes before its slice
  delete: [Service/web]
