# A sidecar starts first, ships the main container's log, and does not keep the pod from finishing.
apiVersion: v1
kind: Pod
metadata: {name: sidecar}
spec:
  restartPolicy: Never
  volumes: [{name: logs, emptyDir: {}}]
  initContainers:
    - name: shipper
      image: busybox:1.36
      restartPolicy: Always
      command:
        - sh
        - -c
        - |
          touch /logs/app
          exec </logs/app
          trap 'cat; exit' TERM # ships the rest when it is asked to stop
          while cat; do sleep 1; done
      volumeMounts: [{name: logs, mountPath: /logs}]
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, 'echo work is done >>/logs/app']
      volumeMounts: [{name: logs, mountPath: /logs}]
