# Three web servers. Roll forward with `kubectl set env deployment/web VERSION=two`, and back with `kubectl rollout undo`.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.36
          env: [{name: VERSION, value: one}]
          command: [sh, -c, 'echo $VERSION >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
          readinessProbe: {httpGet: {port: 8080}}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}
