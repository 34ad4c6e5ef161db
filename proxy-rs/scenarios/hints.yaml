# Node hints, or else zone hints, apply when each ready endpoint has one and one of them matches.
steps:
- name: The node is in zone a
  apply:
  - apiVersion: v1
    kind: Node
    metadata: {name: node1, labels: {topology.kubernetes.io/zone: a}}
    status: {addresses: [{type: InternalIP, address: 192.168.0.1}]}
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
    - {addresses: [10.244.2.2], nodeName: node2, hints: {forZones: [{name: a}]}}
    - {addresses: [10.244.2.3], nodeName: node2, hints: {forZones: [{name: b}]}}
- name: The node moves to zone b
  apply:
  - apiVersion: v1
    kind: Node
    metadata: {name: node1, labels: {topology.kubernetes.io/zone: b}}
    status: {addresses: [{type: InternalIP, address: 192.168.0.1}]}
- name: Node hints come first
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2, hints: {forZones: [{name: a}], forNodes: [{name: node1}]}}
    - {addresses: [10.244.2.3], nodeName: node2, hints: {forZones: [{name: b}], forNodes: [{name: node2}]}}
- name: One endpoint without hints turns them off
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2, hints: {forZones: [{name: a}], forNodes: [{name: node1}]}}
    - {addresses: [10.244.2.3], nodeName: node2}
- name: Hints that are all for others change nothing
  apply:
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.2], nodeName: node2, hints: {forZones: [{name: a}], forNodes: [{name: node2}]}}
    - {addresses: [10.244.2.3], nodeName: node2, hints: {forZones: [{name: c}], forNodes: [{name: node2}]}}
- name: Hints never filter the local endpoints
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80}]
      internalTrafficPolicy: Local
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.1.2], nodeName: node1, hints: {forZones: [{name: a}]}}
    - {addresses: [10.244.2.3], nodeName: node2, hints: {forZones: [{name: b}]}}
