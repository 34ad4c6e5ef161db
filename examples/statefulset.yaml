# A pod that notes each of its starts on a claim. It needs a default StorageClass, or a free PersistentVolume.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: diary}
spec:
  selector: {matchLabels: {app: diary}}
  template:
    metadata: {labels: {app: diary}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.36
          command: [sh, -c, 'echo started >>/data/diary; wc -l </data/diary; sleep 86400']
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
