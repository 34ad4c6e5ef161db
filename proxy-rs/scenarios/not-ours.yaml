# Another proxy's Service, a headless one and an external name get no rules.
steps:
- name: None is served
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: other}}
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
  - apiVersion: v1
    kind: Service
    metadata: {name: headless}
    spec:
      clusterIPs: [None]
      ports: [{port: 80}]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: headless-1, labels: {kubernetes.io/service-name: headless, service.kubernetes.io/headless: ''}}
    addressType: IPv4
    ports: [{port: 8080}]
    endpoints:
    - {addresses: [10.244.2.3], nodeName: node2}
  - apiVersion: v1
    kind: Service
    metadata: {name: alias}
    spec:
      ports: [{port: 80}]
      type: ExternalName
      externalName: example.com
- name: The label goes
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80}]
- name: The label comes back
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: other}}
    spec:
      clusterIPs: [10.96.0.10]
      ports: [{port: 80}]
