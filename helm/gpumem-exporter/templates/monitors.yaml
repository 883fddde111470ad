{{/* A monitor's endpoint. Takes the root and the monitor's values. deploy/prometheus/kubernetes.yaml gives the same labels. */}}
{{- define "gpumem.endpoint" -}}
{{- $web := (first .).Values.web }}
{{- $monitor := last . -}}
port: metrics
interval: {{ $monitor.interval }}
{{- with $web.tls.secretName }}
scheme: https
tlsConfig:
  serverName: {{ quote $web.tls.serverName }}
  ca:
    secret: {name: {{ quote . }}, key: ca.crt}
  {{- with $web.tls.clientSecretName }}
  cert:
    secret: {name: {{ quote . }}, key: tls.crt}
  keySecret: {name: {{ quote . }}, key: tls.key}
  {{- end }}
{{- end }}
{{- with $web.basicAuth.secretName }}
basicAuth:
  username: {name: {{ quote . }}, key: username}
  password: {name: {{ quote . }}, key: password}
{{- end }}
relabelings:
  # The Operator sets these to the exporter's own pod, which would hide the workload's.
  - {action: labeldrop, regex: namespace|pod|container|service|endpoint}
  - {action: replace, targetLabel: job, replacement: gpumem-exporter}
  # The pod's address changes at a rollout. With the node's name, each series and its shard stay the same.
  {{- range list "instance" "node" "__tmp_hash" }}
  - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: {{ . }}}
  {{- end }}
  {{- with $monitor.relabelings }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $monitor.metricRelabelings }}
metricRelabelings:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- if and .Values.podMonitor.enabled .Values.serviceMonitor.enabled }}
  {{- fail "turn on podMonitor or serviceMonitor, not both: they would write the same series" }}
{{- end }}
{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpumem.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumem.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - {{ include "gpumem.endpoint" (list . .Values.podMonitor) | indent 6 | trim }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpumem.metadata" (list . dict) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "gpumem.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.port }}, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpumem.metadata" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumem.selectorLabels" . | nindent 6 }}
  endpoints:
    - {{ include "gpumem.endpoint" (list . .Values.serviceMonitor) | indent 6 | trim }}
{{- end }}
