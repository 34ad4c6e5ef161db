# Limits, and all that the restricted Pod Security Standard asks for.
apiVersion: v1
kind: Pod
metadata: {name: locked-down}
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: busybox:1.36
      command: [sleep, "86400"]
      resources: {limits: {cpu: 100m, memory: 32Mi}}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
