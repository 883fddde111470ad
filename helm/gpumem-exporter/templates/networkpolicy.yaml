{{- if include "gpumem.hasNetworkPolicy" . }}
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
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- /* A tenant can put any label on its own pod, so each peer names its namespaces, by the
        label that the API server sets. */}}
        {{- $namespaces := include "gpumem.admittedNamespaces" . | fromYaml }}
        {{- with $namespaces.anyPod }}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces.prometheusPods }}}
          podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [prometheus, prometheus-agent]}
        {{- end }}
        - podSelector:
            matchLabels:
              {{- include "gpumem.testLabels" . | nindent 14 }}
{{- end }}
