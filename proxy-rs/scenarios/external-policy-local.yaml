# Outside clients get local endpoints and keep their address. Pods and the node get all, and the node is masqueraded.
steps:
- name: One endpoint here and one elsewhere
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80, nodePort: 30080}]
      type: LoadBalancer
      externalTrafficPolicy: Local
      healthCheckNodePort: 32000
    status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1}
    - {addresses: [10.244.2.2], nodeName: node2}
- name: With none here, outside clients are dropped
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2}
