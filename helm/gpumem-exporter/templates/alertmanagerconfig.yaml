{{/* These helpers convert alerts/alertmanager to the Operator's format. They change their argument in place. */}}

{{/* Converts matchers. Takes a route or an inhibit rule (`in`), their key there (`from`) and the Operator's (`to`). */}}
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

{{/* Refuses a route that names no receiver of ours, which would make the Operator drop them all. Takes
the routes, and the names of the user's receivers. */}}
{{- define "gpumem.checkRoutes" -}}
{{- $receivers := last . }}
{{- range first . }}
  {{- if and .receiver (not (has .receiver $receivers)) }}
    {{- fail (printf "alertmanagerConfig.routes: there is no receiver %q, only %s" .receiver (join ", " $receivers)) }}
  {{- end }}
  {{- include "gpumem.checkRoutes" (list .routes $receivers) }}
{{- end }}
{{- end }}

{{/* Converts a route and its children, and puts the user's routes under each child. Takes the route,
the names of the user's receivers, and the user's routes. */}}
{{- define "gpumem.convertRoute" -}}
{{- $route := index . 0 }}
{{- $receivers := index . 1 }}
{{- $teams := index . 2 }}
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
  {{- include "gpumem.convertRoute" (list . $receivers $teams) }}
  {{- $_ := set . "routes" $teams }}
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
      {{- range regexFindAll `template\s+"gpumem\.[^"]*"` $value -1 }}
        {{- $called := regexFind `".*"` . }}
        {{- if not (contains (print "define " $called) (print $definitions $value)) }}
          {{- fail (printf "alertmanagerConfig.receivers: alerts/alertmanager/gpumem.tmpl has no template %s" $called) }}
        {{- end }}
      {{- end }}
      {{- $_ := set $part $key (print $definitions $value) }}
    {{- else }}
      {{- include "gpumem.inlineTemplates" (list $value $definitions) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The definitions in the template file, without comments, and with the user's addresses filled in. */}}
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
{{- $teams := .Values.alertmanagerConfig.routes | default list | deepCopy }}
{{- include "gpumem.checkRoutes" (list $teams $names) }}
{{- include "gpumem.convertRoute" (list $route $names $teams) }}
{{- range $source.inhibit_rules }}
  {{- include "gpumem.convertMatchers" (dict "in" . "from" "source_matchers" "to" "sourceMatch") }}
  {{- include "gpumem.convertMatchers" (dict "in" . "from" "target_matchers" "to" "targetMatch") }}
{{- end }}
{{- include "gpumem.inlineTemplates" (list $receivers (include "gpumem.definitions" .)) }}
{{- $name := include "gpumem.fullname" . }}
{{- $namespace := include "gpumem.alertmanagerConfigNamespace" . }}
{{- /* Routes that would get no alert are not created. An upgrade of existing ones goes on, and its notes
say what is wrong. */}}
{{- with include "gpumem.routingProblems" . }}
  {{- if not (lookup "monitoring.coreos.com/v1alpha1" "AlertmanagerConfig" $namespace $name) }}
    {{- fail (printf "no page would be delivered.\n%s\n%s" . (include "gpumem.otherDeliveryProblems" $)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "gpumem.labelsWith" (list . .Values.alertmanagerConfig.labels) | nindent 4 }}
spec:
  {{- $spec := dict "route" $route "inhibitRules" $source.inhibit_rules "receivers" $receivers }}
  {{- /* YAML 1.1 parsers do not read a bare = as a string. */}}
  {{- toYaml $spec | replace "matchType: =\n" "matchType: \"=\"\n" | nindent 2 }}
{{- end }}
