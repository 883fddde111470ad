{{/* Refuses a key that the rule files don't have. Takes `path`, the `given` values and the `known` names. */}}
{{- define "gpumem.rejectUnknown" -}}
{{- range keys (.given | default dict) }}
  {{- if not (has . $.known) }}
    {{- fail (printf "%s has no %q; it has %s" $.path . ($.known | uniq | sortAlpha | join ", ")) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A threshold as PromQL. Takes the path of its map in the values, its name and its value. */}}
{{- define "gpumem.threshold" -}}
{{- $path := printf "%s.%s" (index . 0) (index . 1) }}
{{- $value := last . | toString | trim }}
{{- $number := `[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?` }}
{{- if not (regexMatch (printf `^%s( *[*/^] *%s)*$` $number $number) $value) }}
  {{- fail (printf "%s is %q; give a number in the unit that its name ends with, such as 7200 or \"2 * 3600\"" $path $value) }}
{{- else if and (hasSuffix "_ratio" $path) (gt (float64 $value) 1.0) }}
  {{- fail (printf "%s is %s; give a share from 0 to 1, such as 0.05 for 5%%" $path $value) }}
{{- end -}}
{{ $value }}
{{- end }}

{{/* An `or` line for an exemption rule. Takes a metric, and labels with their patterns. */}}
{{- define "gpumem.idleExemption" -}}
{{- $matchers := list }}
{{- range $label, $pattern := last . }}
  {{- $matchers = append $matchers (printf "%s=~%q" $label $pattern) }}
{{- end -}}
or {{ first . }}{ {{- join ", " $matchers -}} }
{{- end }}

{{- include "gpumem.checkIdleExemptions" . }}
{{- $values := .Values.prometheusRule }}
{{- if $values.enabled }}
{{- $groups := list }}
{{- $alerts := list }}
{{- $thresholds := list }}
{{- $exempting := dict
  "process:gpumem_idle_exempt_bytes:selected" "gpumem_process_memory_used_bytes"
  "allocation:gpumem_idle_exempt:selected" "gpumem_device_allocation_info" }}
{{- range $path, $_ := .Files.Glob (include "gpumem.files" (list . "alerts/*.rules.yaml")) }}
  {{- $file := $.Files.Get $path | fromYaml }}
  {{- range $group := required (printf "%s has no rule groups: %v" $path $file.Error) $file.groups }}
    {{- $rules := list }}
    {{- range $rule := $group.rules }}
      {{- if $rule.alert }}
        {{- $alerts = append $alerts $rule.alert }}
        {{- with get ($values.for | default dict) $rule.alert }}
          {{- $_ := set $rule "for" . }}
        {{- end }}
        {{- range $label, $text := $values.alertLabels }}
          {{- if hasKey $rule.labels $label }}
            {{- fail (printf "prometheusRule.alertLabels can't set %s: the alerts have their own, which the routes rely on" $label) }}
          {{- end }}
          {{- $_ := set $rule.labels $label $text }}
        {{- end }}
        {{- range $link, $base := dict "runbook" $values.runbookBaseUrl "dashboard" $values.grafanaBaseUrl }}
          {{- if and $base (get $rule.annotations $link) }}
            {{- $_ := set $rule.annotations (print $link "_url") (printf "%s/%s" (trimSuffix "/" $base) (get $rule.annotations $link)) }}
          {{- end }}
        {{- end }}
      {{- else if and (eq $rule.record "fleet:gpumem_setting:value") $rule.labels.name }}
        {{- $name := $rule.labels.name }}
        {{- $thresholds = append $thresholds $name }}
        {{- if hasKey ($values.thresholds | default dict) $name }}
          {{- $_ := set $rule "expr" (include "gpumem.threshold" (list "prometheusRule.thresholds" $name (get $values.thresholds $name)) | printf "vector(%s)") }}
        {{- end }}
      {{- else if hasKey $exempting $rule.record }}
        {{- $metric := get $exempting $rule.record }}
        {{- range $values.idleExemptions }}
          {{- $_ := set $rule "expr" (printf "%s\n%s\n" (trim $rule.expr) (include "gpumem.idleExemption" (list $metric .))) }}
        {{- end }}
      {{- end }}
      {{- if or $rule.record (dig ($rule.alert | default "") true ($values.alerts | default dict)) }}
        {{- $rules = append $rules $rule }}
      {{- end }}
    {{- end }}
    {{- if eq $group.name "gpumem-settings" }}
      {{- $rules = concat (include "gpumem.overrideRules" (dict "root" $ "names" $thresholds) | fromYamlArray) $rules }}
    {{- end }}
    {{- if $rules }}
      {{- $groups = append $groups (set $group "rules" $rules) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- include "gpumem.rejectUnknown" (dict "path" "prometheusRule.alerts" "given" $values.alerts "known" $alerts) }}
{{- include "gpumem.rejectUnknown" (dict "path" "prometheusRule.for" "given" $values.for "known" $alerts) }}
{{- include "gpumem.rejectUnknown" (dict "path" "prometheusRule.thresholds" "given" $values.thresholds "known" $thresholds) }}
{{- if (.Values.googleManagedPrometheus).enabled }}
# Google's namespaced kind, Rules, would see only the series of its own namespace.
apiVersion: monitoring.googleapis.com/v1
kind: ClusterRules
metadata:
  name: {{ include "gpumem.clusterWideName" . }}
  labels:
    {{- include "gpumem.labelsWith" (list . $values.labels) | nindent 4 }}
{{- else }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpumem.metadata" (list . $values.labels) | nindent 2 }}
{{- end }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
