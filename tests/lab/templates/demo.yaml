apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
        - name: web
          image: busybox:1.36
          command: [sh, -c]
          args:
            - |
              hostname >/tmp/index.html
              touch /tmp/healthy
              trap 'exit 0' TERM
              httpd -f -p 8080 -h /tmp &
              wait
          readinessProbe: {httpGet: {port: 8080}}
          livenessProbe: {httpGet: {port: 8080, path: /healthy}, periodSeconds: 2}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  containers: [{name: client, image: "busybox:1.36", command: [sleep, "86400"]}]
