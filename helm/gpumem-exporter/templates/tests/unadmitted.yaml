{{- if include "gpumem.hasNetworkPolicy" . }}
{{- $token := include "gpumem.tokenVolume" . }}
# This pod lacks the labels that the NetworkPolicy admits, so it shows whether the cluster enforces it.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "gpumem.fullname" . | trunc 47 | trimSuffix "-" }}-test-unadmitted
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpumem.releaseLabels" . | nindent 4 }}
    app.kubernetes.io/component: test-unadmitted
  annotations:
    helm.sh/hook: test
    # First, because Helm stops at a test that fails, and `--logs` needs every test's pod.
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "gpumem.podSpec" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "gpumem.image" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/helm_test.py" | trim | nindent 10 }}
        - unadmitted
      env:
        - {name: SELECTOR, value: {{ include "gpumem.selector" . | quote }}}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 256Mi}
      securityContext:
        {{- include "gpumem.testContext" . | nindent 8 }}
  {{- if $token }}
      volumeMounts:
        {{- include "gpumem.tokenMount" . | nindent 8 }}
  volumes:
    {{- $token | nindent 4 }}
  {{- end }}
{{- end }}
