{{/* The strictest container security context. The chart's containers start from it. */}}
{{- define "gpumem.restrictedContext" -}}
runAsNonRoot: true
runAsUser: 65534
runAsGroup: 65534
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* "true" on OpenShift, else empty. */}}
{{- define "gpumem.onOpenShift" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{/* Applies the user's podSecurityContext and securityContext to a container's context. A container's
fields win over its pod's, so the pod's are copied in. Takes the root and the chart's own context. */}}
{{- define "gpumem.withUserContext" -}}
{{- $values := (first .).Values }}
{{- $context := last . }}
{{- $added := $context.capabilities.add | default list }}
{{- $given := pick ($values.podSecurityContext | default dict) "runAsUser" "runAsGroup" "runAsNonRoot" "seccompProfile" "appArmorProfile" }}
{{- range $key, $value := $values.securityContext }}
  {{- $_ := set $given $key $value }}
{{- end }}
{{- if eq (toString $given.runAsUser) "0" }}
  {{- $_ := set $context "runAsNonRoot" false }}
{{- end }}
{{- if or $given.privileged (has "SYS_ADMIN" (($given.capabilities).add | default list)) }}
  {{- $_ := set $context "allowPrivilegeEscalation" true }}
{{- end }}
{{- range $key, $value := $given }}
  {{- if kindIs "invalid" $value }}
    {{- $_ := unset $context $key }}
  {{- else if eq $key "capabilities" }}
    {{- $_ := set $context.capabilities "drop" (dig "drop" $context.capabilities.drop $value) }}
    {{- with concat $added ($value.add | default list) | uniq }}
      {{- $_ := set $context.capabilities "add" . }}
    {{- end }}
  {{- else }}
    {{- $_ := set $context $key $value }}
  {{- end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The exporter container's security context. */}}
{{- define "gpumem.exporterContext" -}}
{{- $context := include "gpumem.restrictedContext" . | fromYaml }}
{{- $added := list }}
{{- if .Values.confirmHolders }}
  {{- $added = list "SYS_PTRACE" "DAC_READ_SEARCH" }}
  {{- /* The runtimes' AppArmor profile hides the open files of processes outside it. */}}
  {{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
    {{- $_ := set $context "appArmorProfile" (dict "type" "Unconfined") }}
  {{- end }}
{{- end }}
{{- if .Values.mig }}
  {{- $added = append $added "SYS_ADMIN" }}
{{- end }}
{{- if $added }}
  {{- $_ := set $context.capabilities "add" $added }}
{{- end }}
{{- /* Added capabilities take effect only for root, and only root may open the kubelet's socket. */}}
{{- $needsRoot := or $added .Values.allocations }}
{{- if $needsRoot }}
  {{- $_ := set $context "runAsNonRoot" false }}
  {{- $_ := set $context "runAsUser" 0 }}
{{- end }}
{{- $_ := set $context "privileged" .Values.privileged }}
{{- $_ := set $context "allowPrivilegeEscalation" (or .Values.privileged .Values.mig) }}
{{- $context = include "gpumem.withUserContext" (list . $context) | fromYaml }}
{{- $isRoot := eq (toString $context.runAsUser) "0" }}
{{- if and $needsRoot (or $context.runAsNonRoot (not $isRoot)) }}
  {{- fail "allocations, confirmHolders and mig need root, which your securityContext or podSecurityContext forbids: turn them off, or leave out runAsUser and runAsNonRoot" }}
{{- else if and $isRoot $context.runAsNonRoot }}
  {{- fail "runAsUser: 0 and runAsNonRoot: true contradict each other, so the pod would not start" }}
{{- else if and .Values.privileged (not $context.privileged) }}
  {{- fail "privileged: true and securityContext.privileged: false contradict each other" }}
{{- else if and (or $context.privileged .Values.mig) (not $context.allowPrivilegeEscalation) }}
  {{- fail "Kubernetes refuses securityContext.allowPrivilegeEscalation: false together with privileged or mig" }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The context of the init container that gives the state folder to the exporter's user. */}}
{{- define "gpumem.initContext" -}}
{{- $context := include "gpumem.restrictedContext" . | fromYaml }}
{{- $_ := set $context.capabilities "add" (list "CHOWN") }}
{{- $_ := set $context "runAsNonRoot" false }}
{{- $_ := set $context "runAsUser" 0 }}
{{- toYaml $context }}
{{- end }}

{{/* The context of the `helm test` containers: restricted, as the exporter's user unless that is root. */}}
{{- define "gpumem.testContext" -}}
{{- $context := include "gpumem.restrictedContext" . | fromYaml }}
{{- $exporter := include "gpumem.exporterContext" . | fromYaml }}
{{- range $key, $id := pick $exporter "runAsUser" "runAsGroup" }}
  {{- if $id }}
    {{- $_ := set $context $key $id }}
  {{- end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The exporter pod's security context. OpenShift's default SELinux type for containers may not read
other processes or write to a folder of the node, so there the pod gets the unconfined type. */}}
{{- define "gpumem.podContext" -}}
{{- $context := .Values.podSecurityContext | default dict | deepCopy }}
{{- if and (include "gpumem.onOpenShift" .) (not (hasKey $context "seLinuxOptions")) }}
  {{- $_ := set $context "seLinuxOptions" (dict "type" "spc_t") }}
{{- end }}
{{- with $context }}{{ toYaml . }}{{ end }}
{{- end }}

{{- define "gpumem.serviceAccountName" -}}
{{- $account := .Values.serviceAccount | default dict }}
{{- if and (not (dig "create" true $account)) (not $account.name) }}
  {{- fail "serviceAccount.create is false, so set serviceAccount.name: the namespace's default account should not get the right to list all pods" }}
{{- end }}
{{- $account.name | default (include "gpumem.fullname" .) }}
{{- end }}

{{/* The exporter and `helm test` need the API server. With automountServiceAccountToken off, only
their containers mount the token, from this volume. It is empty otherwise. */}}
{{- define "gpumem.tokenVolume" -}}
{{- if not (dig "automountServiceAccountToken" true (.Values.serviceAccount | default dict)) -}}
- name: gpumem-token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt}
      - downwardAPI:
          items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end }}
{{- end }}

{{- define "gpumem.tokenMount" -}}
- {name: gpumem-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}

{{/* The content of --web.config.file; empty with neither TLS nor passwords. */}}
{{- define "gpumem.webConfig" -}}
{{- $tls := .Values.web.tls }}
{{- $auth := .Values.web.basicAuth }}
{{- if and $tls.secretName (not $tls.serverName) }}
  {{- fail "web.tls.serverName is needed with web.tls.secretName: give a name that the certificate has" }}
{{- else if and (or $tls.serverName $tls.clientSecretName) (not $tls.secretName) }}
  {{- fail "web.tls.secretName is needed to turn TLS on" }}
{{- else if ne (empty $auth.users) (empty $auth.secretName) }}
  {{- fail "web.basicAuth needs both `users`, which the exporter admits, and `secretName`, which Prometheus sends" }}
{{- end }}
{{- range $name, $hash := $auth.users }}
  {{- if not (regexMatch `^\$2[aby]\$[0-9]{2}\$[./A-Za-z0-9]{53}$` (trim $hash)) }}
    {{- fail (printf "web.basicAuth.users.%s is not a bcrypt hash; make one with: htpasswd -nBC 10 ''" $name) }}
  {{- end }}
{{- end }}
{{- if $tls.secretName }}
tls_server_config:
  cert_file: tls.crt
  key_file: tls.key
  {{- if $tls.clientSecretName }}
  client_auth_type: RequireAndVerifyClientCert
  client_ca_file: ca.crt
  {{- end }}
{{- end }}
{{- with $auth.users }}
basic_auth_users:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A readiness or liveness probe. Takes the root and a path. The kubelet has no client certificate,
so where one is required the probe only opens the port. */}}
{{- define "gpumem.probe" -}}
{{- $tls := (first .).Values.web.tls }}
{{- if $tls.clientSecretName -}}
tcpSocket: {port: metrics}
{{- else -}}
httpGet: {port: metrics, path: {{ last . }}, scheme: {{ if $tls.secretName }}HTTPS{{ else }}HTTP{{ end }}}
{{- end }}
timeoutSeconds: 5
{{- end }}
