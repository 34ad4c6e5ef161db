{{- if and .Values.podMonitor.enabled (not .Values.cleanup) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "proxy-rs.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  # Dashboards for kube-proxy look for the job that this label names.
  jobLabel: k8s-app
  selector:
    matchLabels:
      {{- include "proxy-rs.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
