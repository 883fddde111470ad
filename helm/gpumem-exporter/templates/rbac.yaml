{{- $account := .Values.serviceAccount | default dict }}
{{- $accountName := include "gpumem.serviceAccountName" . }}
{{- $role := include "gpumem.clusterWideName" . }}
{{- if dig "create" true $account }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $accountName }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpumem.labelsWith" (list . $account.labels) | nindent 4 }}
  {{- with $account.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- if include "gpumem.tokenVolume" . }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
{{- if dig "create" true (.Values.rbac | default dict) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- if .Values.allocations }}
  # A pod's claim says whether the pod was given a GPU, or only has admin access to it.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  {{- end }}
  {{- if .Values.events }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $accountName }}
    namespace: {{ .Release.Namespace | quote }}
{{- if include "gpumem.onOpenShift" . }}
---
# OpenShift admits a pod only under a security context constraint that its account may use. The built-in
# `privileged` allows hostPID, host folders and added capabilities. It does not make the pod privileged.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpumem.metadata" (list . dict) | nindent 2 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpumem.metadata" (list . dict) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "gpumem.fullname" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $accountName }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
{{- end }}
