{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob (include "gpumem.files" (list . "dashboards/*.json")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "{{ include "gpumem.fullname" $ }}-{{ base $path | trimSuffix ".json" | trimPrefix "gpumem-" }}"
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "gpumem.labelsWith" (list $ $.Values.dashboards.labels) | nindent 4 }}
  {{- with $.Values.dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* The sidecar writes every chart's dashboards into one folder, under these names. */}}
  gpumem-{{ base $path | trimPrefix "gpumem-" }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
