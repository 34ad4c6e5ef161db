# Pods are known by their interfaces. Node ports are not served on loopback.
config:
  detectLocalMode: InterfaceNamePrefix
  detectLocal: {interfaceNamePrefix: cali}
  nodePortAddresses: [192.168.0.0/24]
steps:
- name: A node port with policy Local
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
    - {addresses: [10.244.1.2], nodeName: node1}
    - {addresses: [10.244.2.2], nodeName: node2}
