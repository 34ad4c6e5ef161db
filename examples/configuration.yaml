# A ConfigMap as a file, which follows edits, and a Secret as a variable.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {colour: green}
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {PASSWORD: example}
---
apiVersion: v1
kind: Pod
metadata: {name: configured}
spec:
  terminationGracePeriodSeconds: 1
  volumes: [{name: settings, configMap: {name: settings}}]
  containers:
    - name: main
      image: busybox:1.36
      command: [sleep, "86400"]
      envFrom: [{secretRef: {name: keys}}]
      volumeMounts: [{name: settings, mountPath: /settings}]
