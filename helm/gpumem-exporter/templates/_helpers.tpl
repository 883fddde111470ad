{{- define "gpumem.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-gpumem-exporter" .Release.Name) (contains "gpumem-exporter" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* The name of cluster-wide objects. It has the namespace, because two releases can share a name. */}}
{{- define "gpumem.clusterWideName" -}}
{{ printf "%s-%s" (include "gpumem.fullname" .) .Release.Namespace | quote }}
{{- end }}

{{- define "gpumem.releaseLabels" -}}
app.kubernetes.io/name: gpumem-exporter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpumem.selectorLabels" -}}
{{ include "gpumem.releaseLabels" . }}
app.kubernetes.io/component: exporter
{{- end }}

{{- define "gpumem.testLabels" -}}
{{ include "gpumem.releaseLabels" . }}
app.kubernetes.io/component: test
{{- end }}

{{/* The exporter's pods, for `kubectl -l`. */}}
{{- define "gpumem.selector" -}}
{{ include "gpumem.selectorLabels" . | replace ": " "=" | replace "\"" "" | replace "\n" "," }}
{{- end }}

{{- define "gpumem.labels" -}}
{{ include "gpumem.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* The chart's labels merged with the user's. Takes the root and the user's labels. */}}
{{- define "gpumem.labelsWith" -}}
{{ merge (include "gpumem.labels" (first .) | fromYaml) (last . | default dict) | toYaml }}
{{- end }}

{{/* An object's name, namespace and labels. Takes the root and the user's labels. */}}
{{- define "gpumem.metadata" -}}
name: {{ include "gpumem.fullname" (first .) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpumem.labelsWith" . | nindent 2 }}
{{- end }}

{{- define "gpumem.image" -}}
{{- $image := .Values.image }}
{{- $tag := $image.tag | default (ternary .Chart.AppVersion "" (empty $image.digest)) -}}
image: "{{ $image.repository }}{{ with $tag }}:{{ . }}{{ end }}{{ with $image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The part of a pod spec that the exporter and `helm test` share. */}}
{{- define "gpumem.podSpec" -}}
serviceAccountName: {{ include "gpumem.serviceAccountName" . | quote }}
{{- if include "gpumem.tokenVolume" . }}
automountServiceAccountToken: false
{{- end }}
enableServiceLinks: false
hostNetwork: {{ .Values.hostNetwork }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A glob pattern under files/, checked to match something. Takes the root and the pattern. */}}
{{- define "gpumem.files" -}}
{{- $pattern := printf "files/%s" (last .) }}
{{- if not ((first .).Files.Glob $pattern) }}
  {{- fail (printf "the chart has no %s. files/ holds links into the repository: use a whole checkout with symbolic links, or the output of `helm package`" $pattern) }}
{{- end }}
{{- $pattern }}
{{- end }}

{{/* This DaemonSet's state folder on the node; empty if it has none. `auto` gives none to a release
that mounts nothing else of the node, or that forbids root, which the init container needs. The key is
missing after `helm upgrade --reuse-values` from chart 0.1.0. */}}
{{- define "gpumem.hostState" -}}
{{- $parent := .Values.hostState }}
{{- if or (kindIs "invalid" $parent) (eq (toString $parent) "auto") }}
  {{- $mountsNothing := not (or .Values.hostPasswd .Values.hostCgroups) }}
  {{- $forbidsRoot := or (.Values.podSecurityContext).runAsNonRoot (.Values.securityContext).runAsNonRoot false }}
  {{- $parent = ternary "" "/run/gpumem-exporter" (or $mountsNothing $forbidsRoot) }}
{{- end }}
{{- if $parent }}
  {{- printf "%s/%s/%s" $parent .Release.Namespace (include "gpumem.fullname" .) | clean }}
{{- end }}
{{- end }}

{{/* Seconds after which an exporter without NVIDIA's library exits; 0 for never. `auto` is 0 for an
exporter that watches host RAM, which needs no driver. */}}
{{- define "gpumem.restartSeconds" -}}
{{- $seconds := .Values.restartWithoutLibrarySeconds }}
{{- if or (kindIs "invalid" $seconds) (eq (toString $seconds) "auto") }}
  {{- $seconds = ternary 120 0 (empty (((.Values.config).processes).watch)) }}
{{- end }}
{{- int $seconds }}
{{- end }}

{{/* The exporter's config file. */}}
{{- define "gpumem.config" -}}
{{- $config := .Values.config }}
{{- if .Values.events }}
  {{- $config = $config | default dict | deepCopy }}
  {{- $_ := set $config "kubernetes" (set ($config.kubernetes | default dict) "events" true) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
