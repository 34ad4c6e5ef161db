# Work that runs to its end, now and each minute.
apiVersion: batch/v1
kind: Job
metadata: {name: parts}
spec:
  completions: 3
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      containers: [{name: main, image: "busybox:1.36", command: [echo, part $(JOB_COMPLETION_INDEX)]}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: clock}
spec:
  schedule: "* * * * *"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: OnFailure
          containers: [{name: main, image: "busybox:1.36", command: [date]}]
