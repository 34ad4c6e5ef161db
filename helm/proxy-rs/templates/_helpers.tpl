{{- define "proxy-rs.selector" -}}
app.kubernetes.io/name: proxy-rs
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "proxy-rs.metadata" -}}
name: {{ .Release.Name }}
labels:
  {{- include "proxy-rs.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The configuration that kubeadm or kind has given kube-proxy, if Helm can see the cluster. */}}
{{- define "proxy-rs.configOfKubeProxy" -}}
{{- lookup "v1" "ConfigMap" "kube-system" "kube-proxy" | dig "data" "config.conf" "" }}
{{- end }}

{{- define "proxy-rs.mode" -}}
{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace .Release.Name | dig "data" "config.yaml" "" | fromYaml }}
{{- .Values.mode | default $installed.mode | default "nftables" }}
{{- end }}

{{/* The kubelet gives a node-critical pod the OOM score -997, which the proxy could not lower. */}}
{{- define "proxy-rs.config" -}}
{{- $theirs := include "proxy-rs.configOfKubeProxy" . | fromYaml }}
{{- $defaults := dict "oomScoreAdj" -997 "clusterCIDR" (.Values.clusterCIDR | default $theirs.clusterCIDR | default "") }}
{{- if eq ($theirs.mode | default "") "ipvs" }}
{{- $_ := set $defaults "ipvs" (pick ($theirs.ipvs | default dict) "scheduler" "strictARP" "excludeCIDRs") }}
{{- end }}
{{- if and (not .Values.mode) (eq (include "proxy-rs.mode" .) "nftables") }}
{{- /* Whoever chooses no mode expects node ports on all addresses, as under kube-proxy's default. */}}
{{- $_ := set $defaults "nodePortAddresses" (list "0.0.0.0/0" "::/0") }}
{{- end }}
{{- $fixed := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" "mode" (include "proxy-rs.mode" .) }}
{{- $_ := set $fixed "healthzBindAddress" (printf "0.0.0.0:%d" (int .Values.healthPort)) }}
{{- $metricsHost := ternary "0.0.0.0" "127.0.0.1" .Values.podMonitor.enabled }}
{{- $_ := set $defaults "metricsBindAddress" (printf "%s:%d" $metricsHost (int .Values.metricsPort)) }}
{{- mergeOverwrite $defaults .Values.config $fixed | toYaml }}
{{- end }}

{{/* The release to stand in for, never ahead of the API server. It is a variable, since a flag would stop an older image. */}}
{{- define "proxy-rs.emulatedVersion" -}}
{{- $cluster := (semver .Capabilities.KubeVersion.Version).Minor | max 34 | min 37 }}
{{- $minor := .Values.emulatedVersion | default (printf "1.%d" $cluster) | trimPrefix "1." | int64 }}
{{- if gt $minor $cluster }}
{{- fail (printf "emulatedVersion is ahead of the API server, which is %s" .Capabilities.KubeVersion.Version) }}
{{- end -}}
- {name: PROXY_RS_EMULATED_VERSION, value: "1.{{ $minor }}"}
{{- end }}

{{- define "proxy-rs.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the capabilities that the container needs. */}}
{{- define "proxy-rs.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  seLinuxOptions: {type: spc_t}
  capabilities: {drop: [ALL], add: {{ toJson . }}}
{{- end }}

{{- define "proxy-rs.placement" -}}
hostNetwork: true
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{/* Every proxy needs these, to remove what kube-proxy, another mode or offlineAutonomy has left. */}}
{{- define "proxy-rs.volumes" -}}
- {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
- {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
- {name: state, hostPath: {path: /var/lib/proxy-rs, type: DirectoryOrCreate}}
{{- end }}

{{- define "proxy-rs.mounts" -}}
- {name: bpffs, mountPath: /host/bpf}
- {name: xtables-lock, mountPath: /run/xtables.lock}
- {name: state, mountPath: /var/lib/proxy-rs}
{{- end }}
