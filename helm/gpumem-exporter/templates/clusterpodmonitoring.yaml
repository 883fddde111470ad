{{- if (.Values.googleManagedPrometheus).enabled }}
{{- if or .Values.podMonitor.enabled .Values.serviceMonitor.enabled }}
  {{- fail "turn on googleManagedPrometheus or a monitor, not both: they would write the same series" }}
{{- end }}
{{- $web := .Values.web }}
{{- $namespace := quote .Release.Namespace }}
# A PodMonitoring would put the exporter's namespace in place of the workload's.
apiVersion: monitoring.googleapis.com/v1
kind: ClusterPodMonitoring
metadata:
  name: {{ include "gpumem.clusterWideName" . }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumem.selectorLabels" . | nindent 6 }}
  targetLabels:
    metadata: [node]
  endpoints:
    - port: metrics
      interval: {{ .Values.googleManagedPrometheus.interval | default "15s" }}
      {{- with $web.tls.secretName }}
      scheme: https
      tls:
        serverName: {{ quote $web.tls.serverName }}
        ca:
          secret: {namespace: {{ $namespace }}, name: {{ quote . }}, key: ca.crt}
        {{- with $web.tls.clientSecretName }}
        cert:
          secret: {namespace: {{ $namespace }}, name: {{ quote . }}, key: tls.crt}
        key:
          secret: {namespace: {{ $namespace }}, name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
      {{- with $web.basicAuth.secretName }}
      {{- if ne (len $web.basicAuth.users) 1 }}
        {{- fail "with googleManagedPrometheus, web.basicAuth.users needs exactly one name: Google's collector can't read the name from a Secret" }}
      {{- end }}
      basicAuth:
        username: {{ keys $web.basicAuth.users | first | quote }}
        password:
          secret: {namespace: {{ $namespace }}, name: {{ quote . }}, key: password}
      {{- end }}
{{- end }}
