# Traefik serves the Ingresses of this namespace on a node port. This one leads to deployment.yaml.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web}
spec:
  rules:
    - http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: traefik, labels: {app: traefik}}
spec:
  serviceAccountName: traefik
  containers:
    - name: main
      image: traefik:v3
      env: [{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}]
      args:
        - --entryPoints.web.address=:8000
        - --providers.kubernetesIngress.namespaces=$(NAMESPACE)
        - --providers.kubernetesIngress.disableClusterScopeResources
        - --global.checkNewVersion=false
---
apiVersion: v1
kind: Service
metadata: {name: traefik}
spec: {type: NodePort, selector: {app: traefik}, ports: [{port: 80, targetPort: 8000}]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: traefik}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: traefik}
rules:
  - apiGroups: ["", discovery.k8s.io, networking.k8s.io]
    resources: [services, secrets, endpointslices, ingresses]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: traefik}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: traefik}
subjects: [{kind: ServiceAccount, name: traefik}]
