# The node port does not follow the internal policy, also where the eBPF programs serve it on loopback.
steps:
- name: No endpoint is here
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80, nodePort: 30080}]
      type: NodePort
      sessionAffinity: ClientIP
      internalTrafficPolicy: Local
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2}
    - {addresses: [10.244.2.3], nodeName: node2}
