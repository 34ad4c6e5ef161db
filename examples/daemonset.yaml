# A pod on each node, which reads a file of that node.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      terminationGracePeriodSeconds: 1
      volumes: [{name: name, hostPath: {path: /etc/hostname, type: File}}]
      containers:
        - name: main
          image: busybox:1.36
          command: [sh, -c, 'cat /node-name; sleep 86400']
          volumeMounts: [{name: name, mountPath: /node-name, readOnly: true}]
