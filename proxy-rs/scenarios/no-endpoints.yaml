# With no endpoints at all, each address rejects, whatever the policy.
steps:
- name: No slice
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80, nodePort: 30080}]
      type: NodePort
      externalTrafficPolicy: Local
      externalIPs: [203.0.113.1]
- name: An endpoint that is not ready changes nothing
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1, conditions: {ready: false, serving: false}}
- name: It becomes ready
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1}
