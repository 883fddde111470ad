apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpumem.metadata" (list . dict) | nindent 2 }}
data:
  config.yaml: |
    {{- include "gpumem.config" . | nindent 4 }}
{{- with include "gpumem.webConfig" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: "{{ include "gpumem.fullname" $ }}-web-config"
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gpumem.labels" $ | nindent 4 }}
data:
  web.yaml: {{ b64enc . }}
{{- end }}
