{{- $web := .Values.web }}
{{- $token := include "gpumem.tokenVolume" . }}
{{- $hasCredentials := include "gpumem.webConfig" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "gpumem.fullname" . | trunc 58 | trimSuffix "-" }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpumem.testLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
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
      env:
        - {name: SELECTOR, value: {{ include "gpumem.selector" . | quote }}}
        - {name: TLS_SERVER_NAME, value: {{ quote $web.tls.serverName }}}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 256Mi}
      securityContext:
        {{- include "gpumem.testContext" . | nindent 8 }}
  {{- if or $token $hasCredentials }}
      volumeMounts:
        {{- if $token }}
        {{- include "gpumem.tokenMount" . | nindent 8 }}
        {{- end }}
        {{- if $hasCredentials }}
        - {name: credentials, mountPath: /credentials, readOnly: true}
        {{- end }}
  volumes:
    {{- $token | nindent 4 }}
  {{- if $hasCredentials }}
    - name: credentials
      projected:
        sources:
          {{- with $web.tls.secretName }}
          - secret:
              name: {{ quote . }}
              items: [{key: ca.crt, path: ca.crt}]
          {{- end }}
          {{- with $web.tls.clientSecretName }}
          - secret:
              name: {{ quote . }}
              items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
          {{- end }}
          {{- with $web.basicAuth.secretName }}
          - secret:
              name: {{ quote . }}
              items: [{key: username, path: username}, {key: password, path: password}]
          {{- end }}
  {{- end }}
  {{- end }}
