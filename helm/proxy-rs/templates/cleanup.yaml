{{- if .Values.cleanup }}
# Its pod on a node is ready once that node is clean.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "proxy-rs.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "proxy-rs.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "proxy-rs.selector" . | nindent 8 }}
    spec:
      {{- include "proxy-rs.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: clean
          {{- include "proxy-rs.image" . | nindent 10 }}
          args: [--cleanup, --bpffs=/host/bpf]
          {{- include "proxy-rs.securityContext" (list "NET_ADMIN" "NET_RAW") | nindent 10 }}
          volumeMounts:
            {{- include "proxy-rs.mounts" . | nindent 12 }}
      containers:
        - name: done
          {{- include "proxy-rs.image" . | nindent 10 }}
          command: [sleep, infinity]
          {{- include "proxy-rs.securityContext" list | nindent 10 }}
      volumes:
        {{- include "proxy-rs.volumes" . | nindent 8 }}
{{- end }}
