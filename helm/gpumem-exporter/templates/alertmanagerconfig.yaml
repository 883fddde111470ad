{{/* Each of these turns a piece of alerts/alertmanager into the operator's form, in place. */}}

{{/* Takes a route or an inhibit rule, the key of its matchers, and the operator's key for them. */}}
{{- define "gpumem.convertMatchers" -}}
{{- $form := `^(\w+)(=~|!~|!=|=)"([^"\\]*)"$` }}
{{- $converted := list }}
{{- range get .in .from }}
  {{- if not (regexMatch $form .) }}
    {{- fail (printf "alertmanager.yaml: the chart can't convert the matcher %s" .) }}
  {{- end }}
  {{- $converted = append $converted (dict "name" (regexReplaceAll $form . "$1") "matchType" (regexReplaceAll $form . "$2") "value" (regexReplaceAll $form . "$3")) }}
{{- end }}
{{- $_ := set (unset .in .from) .to $converted }}
{{- end }}

{{/* Takes a route, and the names of the user's receivers. */}}
{{- define "gpumem.convertRoute" -}}
{{- $route := first . }}
{{- $receivers := last . }}
{{- if and $route.receiver (not (has $route.receiver $receivers)) }}
  {{- fail (printf "alertmanagerConfig.receivers needs one named %s: see examples/kube-prometheus-stack.yaml" $route.receiver) }}
{{- end }}
{{- if $route.matchers }}
  {{- include "gpumem.convertMatchers" (dict "in" $route "from" "matchers" "to" "matchers") }}
{{- end }}
{{- range keys $route }}
  {{- $value := get $route . }}
  {{- $_ := set (unset $route .) (camelcase . | untitle) $value }}
{{- end }}
{{- range $route.routes }}
  {{- include "gpumem.convertRoute" (list . $receivers) }}
{{- end }}
{{- end }}

{{/* The resource can't load a template file, so each text that calls ours gets the definitions.
     Takes any part of the receivers, and the definitions. */}}
{{- define "gpumem.inlineTemplates" -}}
{{- $part := first . }}
{{- $definitions := last . }}
{{- if or (kindIs "map" $part) (kindIs "slice" $part) }}
  {{- range $key, $value := $part }}
    {{- if and (kindIs "map" $part) (kindIs "string" $value) (regexMatch `template\s+"gpumem\.` (toString $value)) }}
      {{- $_ := set $part $key (print $definitions $value) }}
    {{- else }}
      {{- include "gpumem.inlineTemplates" (list $value $definitions) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The template file without what lies between its definitions, and with the user's addresses. */}}
{{- define "gpumem.definitions" -}}
{{- $text := .Files.Get (include "gpumem.files" (list . "alerts/alertmanager/gpumem.tmpl")) }}
{{- $text = regexReplaceAll `(?s)\{\{/\*.*?\*/\}\}` $text "" }}
{{- $text = regexReplaceAll `\s+(\{\{ define )` $text "$1" | trim }}
{{- $urls := .Values.prometheusRule }}
{{- range $name, $base := dict "docs_url" $urls.runbookBaseUrl "grafana_url" $urls.grafanaBaseUrl }}
  {{- if $base }}
    {{- $define := printf `{{ define "gpumem.%s" }}` $name }}
    {{- $text = replace $define (print $define (trimSuffix "/" $base) "/") $text }}
  {{- end }}
{{- end }}
{{- $text }}
{{- end }}

{{- if .Values.alertmanagerConfig.enabled }}
{{- $source := .Files.Get (include "gpumem.files" (list . "alerts/alertmanager/alertmanager.yaml")) | fromYaml }}
{{- $receivers := .Values.alertmanagerConfig.receivers | default list | deepCopy }}
{{- $names := list }}
{{- range $receivers }}
  {{- $names = append $names .name }}
{{- end }}
{{- /* The root route would match everyone's alerts. Ours is its one child. */}}
{{- $route := first $source.route.routes }}
{{- include "gpumem.convertRoute" (list $route $names) }}
{{- range $source.inhibit_rules }}
  {{- include "gpumem.convertMatchers" (dict "in" . "from" "source_matchers" "to" "sourceMatch") }}
  {{- include "gpumem.convertMatchers" (dict "in" . "from" "target_matchers" "to" "targetMatch") }}
{{- end }}
{{- include "gpumem.inlineTemplates" (list $receivers (include "gpumem.definitions" .)) }}
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  {{- include "gpumem.metadata" (list . .Values.alertmanagerConfig.labels) | nindent 2 }}
spec:
  {{- $spec := dict "route" $route "inhibitRules" $source.inhibit_rules "receivers" $receivers }}
  {{- /* To YAML 1.1 parsers a bare = is no string. */}}
  {{- toYaml $spec | replace "matchType: =\n" "matchType: \"=\"\n" | nindent 2 }}
{{- end }}
