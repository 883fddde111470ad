{{- if .Values.networkPolicy.enabled }}
{{- if .Values.hostNetwork }}
  {{- fail "a NetworkPolicy does not protect a hostNetwork pod: turn one of the two off" }}
{{- else if not .Values.networkPolicy.from }}
  {{- fail "networkPolicy.from is empty, which would shut Prometheus out: name its pods there" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpumem.metadata" (list . dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpumem.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: {{ .Values.port }}, protocol: TCP}
      from:
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
        - podSelector:
            matchLabels:
              {{- include "gpumem.testLabels" . | nindent 14 }}
{{- end }}
