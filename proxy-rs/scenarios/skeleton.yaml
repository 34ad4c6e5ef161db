# The chains that are there whatever the Services, in both families. Other dumps leave them out.
skeleton: true
steps:
- name: A dual-stack Service with no endpoints
  apply:
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec:
      clusterIPs: [10.96.0.10, 'fd00:96::10']
      ports: [{port: 80}]
