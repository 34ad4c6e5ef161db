apiVersion: v1
kind: Pod
metadata: {generateName: usual-}
spec:
  nodeName: "@NODE@"
  volumes: [{name: settings, configMap: {name: usual}}, {name: keys, secret: {secretName: usual}}, {name: scratch, emptyDir: {}}]
  initContainers: [{name: first, image: "busybox:1.36", command: ["true"]}]
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, "echo ok >/tmp/index.html; httpd -h /tmp; trap exit TERM; sleep 86400 & wait"]
      env: [{name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
      ports: [{containerPort: 80}]
      resources: {requests: {cpu: 1m}, limits: {memory: 64Mi}}
      volumeMounts: [{name: settings, mountPath: /settings}, {name: keys, mountPath: /keys}, {name: scratch, mountPath: /tmp}]
      startupProbe: {tcpSocket: {port: 80}}
      readinessProbe: {httpGet: {port: 80}}
      livenessProbe: {exec: {command: ["true"]}}
