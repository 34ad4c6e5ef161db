{{- if not .Values.cleanup }}
{{- $ebpf := eq (include "proxy-rs.mode" .) "ebpf" }}
{{- $args := list "--config=/etc/proxy-rs/config.yaml" "--bpffs=/host/bpf" }}
{{- $offline := ternary (list "--offline-autonomy") list (.Values.offlineAutonomy | default false) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "proxy-rs.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "proxy-rs.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "proxy-rs.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "proxy-rs.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "proxy-rs.selector" . | nindent 8 }}
        # Monitoring stacks find the Service proxy by this label.
        k8s-app: kube-proxy
      annotations: {{ merge (dict "checksum/config" (include "proxy-rs.config" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "proxy-rs.placement" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}
      initContainers:
        # Only this container is privileged. It makes the kernel settings, and mounts bpffs if the node has none.
        - name: prepare-node
          {{- include "proxy-rs.image" . | nindent 10 }}
          args: {{ append $args "--init-only" | toJson }}
          env:
            {{- include "proxy-rs.emulatedVersion" . | nindent 12 }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: config, mountPath: /etc/proxy-rs, readOnly: true}
            {{- if $ebpf }}
            - {name: bpffs, mountPath: /host/bpf, mountPropagation: Bidirectional}
            {{- end }}
      containers:
        - name: proxy-rs
          {{- include "proxy-rs.image" . | nindent 10 }}
          args: {{ concat $args (list "--hostname-override=$(NODE_NAME)" "--cgroup-root=/host/cgroup") $offline .Values.extraArgs | toJson }}
          env:
            {{- include "proxy-rs.emulatedVersion" . | nindent 12 }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ required "set apiServer.host to the API server's own address: see `kubectl cluster-info`" .Values.apiServer.host | quote }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ .Values.apiServer.port | quote }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          # The proxy waits for its health port while another proxy holds it. A restart would only add a back-off.
          startupProbe:
            httpGet: {path: /livez, port: {{ .Values.healthPort }}}
            periodSeconds: 2
            failureThreshold: 1000000
          # Ready means that the node's rules are written, so a rolling update waits for that.
          readinessProbe:
            httpGet: {path: /readyz, port: {{ .Values.healthPort }}}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: {{ .Values.healthPort }}}
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          {{- /* Legacy iptables needs NET_RAW. PERFMON lets the programs read the kernel's socket. */}}
          {{- include "proxy-rs.securityContext" (concat (list "NET_ADMIN" "NET_RAW") (ternary (list "BPF" "PERFMON") list $ebpf)) | nindent 10 }}
          volumeMounts:
            {{- include "proxy-rs.mounts" . | nindent 12 }}
            - {name: console, mountPath: /run/proxy-rs}
            {{- if $offline }}
            - {name: pod-addresses, mountPath: /run/kubelet-rs-offline, readOnly: true}
            {{- end }}
            - {name: config, mountPath: /etc/proxy-rs, readOnly: true}
            {{- if $ebpf }}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: netns, mountPath: /host/netns, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        {{- include "proxy-rs.volumes" . | nindent 8 }}
        - {name: console, emptyDir: {}}
        {{- if $offline }}
        - {name: pod-addresses, hostPath: {path: /run/kubelet-rs-offline, type: DirectoryOrCreate}}
        {{- end }}
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        {{- if $ebpf }}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: netns, hostPath: {path: {{ quote .Values.netnsFolder }}, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
