# Endpoints that serve while they terminate are used only where none is ready.
steps:
- name: Outside clients get the terminating local one, and all others the ready one
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80, nodePort: 30080}]
      type: NodePort
      externalTrafficPolicy: Local
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1, conditions: {ready: false, serving: true, terminating: true}}
    - {addresses: [10.244.2.2], nodeName: node2}
- name: With none ready, those that still serve are used
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1, conditions: {ready: false, serving: true, terminating: true}}
    - {addresses: [10.244.2.2], nodeName: node2, conditions: {ready: false, serving: false, terminating: true}}
- name: With none serving, clients are rejected
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1, conditions: {ready: false, serving: false, terminating: true}}
