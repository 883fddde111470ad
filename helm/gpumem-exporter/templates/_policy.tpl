{{/* Refuses a regular expression that could never match. Takes the value's path, the label and the pattern. */}}
{{- define "gpumem.checkPattern" -}}
{{- $path := index . 0 }}
{{- $label := index . 1 }}
{{- $pattern := index . 2 }}
{{- /* Prometheus would refuse all the rules for one invalid pattern. */}}
{{- if not (regexMatch (print "|" $pattern) "") }}
  {{- fail (printf "%s: %s %q is not a valid regular expression" $path $label $pattern) }}
{{- end }}
{{- $isKubernetesName := has $label (list "namespace" "pod" "container" "workload") }}
{{- /* Only a pattern without groups or classes can be judged, one alternative at a time. */}}
{{- range ternary list (splitList "|" $pattern) (regexMatch `[(\[{\\]` $pattern) }}
  {{- if and $isKubernetesName (regexMatch `^[\w-]+-\*$` .) }}
    {{- fail (printf "%s: %s %q is a regular expression, not a glob: write %q" $path $label . (replace "*" ".*" .)) }}
  {{- else if and $isKubernetesName (regexMatch `^[^*?]*[A-Z_ ,/][^*?]*$` .) }}
    {{- fail (printf "%s: %s %q never matches: such a name has only lower-case letters, digits, - and dots. Join several with |" $path $label .) }}
  {{- else if and (eq $label "command") (regexMatch `^[\w ./-]{16,}$` .) }}
    {{- fail (printf "%s: command %q never matches: the label is the kernel's name for the process, cut to 15 characters, with no path or arguments" $path .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Refuses an item of prometheusRule.idleExemptions that could never match a process or an allocation. */}}
{{- define "gpumem.checkIdleExemptions" -}}
{{- $known := list "pid" "command" "account" "partition" "user" "namespace" "pod" "container" "workload" "job_id" "job_name" "gpu" "gpu_uuid" "job" "instance" "node" "cluster" }}
{{- $kubernetes := (.Values.config).kubernetes | default dict }}
{{- $known = concat $known (values ($kubernetes.pod_labels | default dict)) (values ($kubernetes.pod_annotations | default dict)) (.Values.prometheusRule.extraSeriesLabels | default list) }}
{{- range list .Values.podMonitor .Values.serviceMonitor }}
  {{- range concat (.relabelings | default list) (.metricRelabelings | default list) }}
    {{- $known = append $known .targetLabel }}
  {{- end }}
{{- end }}
{{- if (.Values.googleManagedPrometheus).enabled }}
  {{- $known = concat $known (list "project_id" "location") }}
{{- end }}
{{- $path := "prometheusRule.idleExemptions" }}
{{- range $exemption := .Values.prometheusRule.idleExemptions }}
  {{- if and (pick $exemption "pid" "command") (pick $exemption "account" "partition") }}
    {{- fail (printf "%s: %s never matches, because only processes have pid and command, and only allocations have account and partition" $path (toJson $exemption)) }}
  {{- end }}
  {{- range $label, $pattern := $exemption }}
    {{- if not (has $label $known) }}
      {{- fail (printf "%s: no series has the label %q. They have %s. A pod's label must be listed in config.kubernetes.pod_labels, and one that comes from elsewhere in prometheusRule.extraSeriesLabels" $path $label ($known | compact | uniq | sortAlpha | join ", ")) }}
    {{- end }}
    {{- include "gpumem.checkPattern" (list $path $label $pattern) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The rules for prometheusRule.overrides, as a YAML list: one for each threshold and set of labels.
Takes `root`, and the `names` of the thresholds. */}}
{{- define "gpumem.overrideRules" -}}
{{- $path := "prometheusRule.overrides" }}
{{- $kubernetes := (.root.Values.config).kubernetes | default dict }}
{{- $known := concat (list "namespace" "account" "partition" "user" "workload") (values ($kubernetes.pod_labels | default dict)) (values ($kubernetes.pod_annotations | default dict)) }}
{{- $lines := dict }}
{{- $given := list }}
{{- range $override := .root.Values.prometheusRule.overrides }}
  {{- include "gpumem.rejectUnknown" (dict "path" (print $path "[].thresholds") "given" .thresholds "known" (without $.names "gpu_hour_price")) }}
  {{- if and (hasKey .match "namespace") (pick .match "account" "partition") }}
    {{- fail (printf "%s: %s never matches, because only pods have a namespace, and only batch jobs an account and a partition" $path (toJson .match)) }}
  {{- end }}
  {{- $matchers := list }}
  {{- $patterns := 0 }}
  {{- range $label, $value := .match }}
    {{- if not (has $label $known) }}
      {{- fail (printf "%s: can't match the label %q, only %s. A pod's label must be listed in config.kubernetes.pod_labels" $path $label ($known | uniq | sortAlpha | join ", ")) }}
    {{- end }}
    {{- /* Users have names such as ann+ml@example.org and CORP\ann. */}}
    {{- $isPattern := regexMatch (ternary `[|*?(\[{^]|\.\+` `[|*?(\[{^+\\$]` (eq $label "user")) $value }}
    {{- if regexMatch `(^|\|)[\w-]*\*` $value }}
      {{- fail (printf "%s: %s %q is a regular expression, not a glob: write .* for any text" $path $label $value) }}
    {{- else if or $isPattern (ne $label "user") }}
      {{- include "gpumem.checkPattern" (list $path $label $value) }}
    {{- end }}
    {{- $patterns = add $patterns (ternary 1 0 $isPattern) }}
    {{- $matchers = append $matchers (printf "%s%s%q" $label (ternary "=~" "=" $isPattern) $value) }}
  {{- end }}
  {{- $selector := join ", " $matchers }}
  {{- range $name, $value := .thresholds }}
    {{- if has (list $name $selector) $given }}
      {{- fail (printf "%s sets %s twice for {%s}" $path $name $selector) }}
    {{- end }}
    {{- $given = append $given (list $name $selector) }}
    {{- $rule := printf "%s %s" $name (keys $override.match | sortAlpha | join ",") }}
    {{- $number := include "gpumem.threshold" (list (print $path "[].thresholds") $name $value) }}
    {{- /* The first line that matches wins, so exact values sort before patterns, and then as given. */}}
    {{- $line := printf "%02d%04d%s * present_over_time(gpumem_owner_info{%s}[1h])" $patterns (len $given) $number $selector }}
    {{- $_ := set $lines $rule (append (get $lines $rule | default list) $line) }}
  {{- end }}
{{- end }}
{{- $rules := list }}
{{- range $rule, $unsorted := $lines }}
  {{- $labels := dict "name" (splitList " " $rule | first) "match" (splitList " " $rule | last) }}
  {{- $expr := regexReplaceAll `(?m)^(or )?\d{6}` (sortAlpha $unsorted | join "\nor ") "$1" }}
  {{- $rules = append $rules (dict "record" "owner:gpumem_setting:override" "labels" $labels "expr" $expr) }}
{{- end }}
{{- toYaml $rules }}
{{- end }}
