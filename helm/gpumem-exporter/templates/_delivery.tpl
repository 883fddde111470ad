{{/* Checks that the cluster's Prometheus Operator would act on this release. They read the cluster, so
under `helm template` they find nothing. */}}

{{/* "true" if a label selector matches. Takes the selector and the labels. */}}
{{- define "gpumem.selects" -}}
{{- $labels := last . | default dict }}
{{- $matches := true }}
{{- range $key, $value := (first .).matchLabels }}
  {{- $matches = and $matches (hasKey $labels $key) (eq (get $labels $key) $value) }}
{{- end }}
{{- range (first .).matchExpressions }}
  {{- $exists := hasKey $labels .key }}
  {{- $listed := and $exists (has (get $labels .key) (.values | default list)) }}
  {{- $matches = and $matches (get (dict "In" $listed "NotIn" (not $listed) "Exists" $exists "DoesNotExist" (not $exists)) .operator) }}
{{- end }}
{{- if $matches }}true{{ end }}
{{- end }}

{{/* Why a Prometheus or Alertmanager would ignore one of our resources; empty if it selects it.
Takes `root`, `server`, `field` (podMonitor, rule, ...), `value` (our section of the values) and `namespace`. */}}
{{- define "gpumem.whyIgnored" -}}
{{- $spec := .server.spec | default dict }}
{{- $server := printf "%s %s/%s" .server.kind .server.metadata.namespace .server.metadata.name }}
{{- $labels := include "gpumem.labelsWith" (list .root (get .root.Values .value).labels) | fromYaml }}
{{- $namespaceLabels := ((lookup "v1" "Namespace" "" .namespace).metadata).labels | default (dict "kubernetes.io/metadata.name" .namespace) }}
{{- $selector := printf "%sSelector" .field }}
{{- $namespaceSelector := printf "%sNamespaceSelector" .field }}
{{- if not (kindIs "map" (get $spec $selector)) }}
  {{- printf "%s has no %s, so it selects nothing. Set that to {}." $server $selector }}
{{- else if not (include "gpumem.selects" (list (get $spec $selector) $labels)) }}
  {{- printf "%s selects only %s. Set %s.labels to match." $server (toJson (get $spec $selector)) .value }}
{{- else if not (kindIs "map" (get $spec $namespaceSelector)) }}
  {{- if ne .namespace .server.metadata.namespace }}
    {{- printf "%s looks only in its own namespace. Set its %s to select %s." $server $namespaceSelector .namespace }}
  {{- end }}
{{- else if not (include "gpumem.selects" (list (get $spec $namespaceSelector) $namespaceLabels)) }}
  {{- printf "The %s of %s does not select the namespace %s." $namespaceSelector $server .namespace }}
{{- end }}
{{- end }}

{{- define "gpumem.alertmanagerConfigNamespace" -}}
{{ .Values.alertmanagerConfig.namespace | default .Release.Namespace }}
{{- end }}

{{/* Why no Alertmanager would route our alerts, one reason a line; empty if one would, or none is found. */}}
{{- define "gpumem.routingProblems" -}}
{{- $namespace := include "gpumem.alertmanagerConfigNamespace" . }}
{{- $problems := list }}
{{- $delivered := false }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/Alertmanager" }}
  {{- range (lookup "monitoring.coreos.com/v1" "Alertmanager" "" "").items }}
    {{- $reasons := include "gpumem.whyIgnored" (dict "root" $ "server" . "field" "alertmanagerConfig" "value" "alertmanagerConfig" "namespace" $namespace) | list | compact }}
    {{- $strategy := dig "spec" "alertmanagerConfigMatcherStrategy" "type" "OnNamespace" . }}
    {{- $exceptOwn := "OnNamespaceExceptForAlertmanagerNamespace" }}
    {{- $exempt := and (eq $strategy $exceptOwn) (eq .metadata.namespace $namespace) }}
    {{- $relabelled := eq (($.Values.prometheusRule.alertLabels).namespace | default "") $namespace }}
    {{- if not (or (eq $strategy "None") $exempt $relabelled) }}
      {{- $reasons = append $reasons (printf "Alertmanager %s/%s would give these routes only the alerts with namespace=%q, but ours carry the workload's namespace, or none. In kube-prometheus-stack's values set alertmanager.alertmanagerSpec.alertmanagerConfigMatcherStrategy.type=%s, and here alertmanagerConfig.namespace=%s. An Operator too old for that type takes None." .metadata.namespace .metadata.name $namespace $exceptOwn .metadata.namespace) }}
    {{- end }}
    {{- $problems = concat $problems $reasons }}
    {{- $delivered = or $delivered (not $reasons) }}
  {{- end }}
{{- end }}
{{- if not $delivered }}{{ join "\n" $problems }}{{ end }}
{{- end }}

{{/* Everything else that stands between an alert and a page with working links, one item a line. */}}
{{- define "gpumem.otherDeliveryProblems" -}}
{{- $problems := list }}
{{- $servers := include "gpumem.clusterPrometheuses" . | fromYamlArray }}
{{- range $value, $field := dict "podMonitor" "podMonitor" "serviceMonitor" "serviceMonitor" "prometheusRule" "rule" }}
  {{- if and (get $.Values $value).enabled (not ($.Values.googleManagedPrometheus).enabled) }}
    {{- $reasons := list }}
    {{- range $servers }}
      {{- if or (eq .kind "Prometheus") (ne $field "rule") }}
        {{- $reasons = append $reasons (include "gpumem.whyIgnored" (dict "root" $ "server" . "field" $field "value" $value "namespace" $.Release.Namespace)) }}
      {{- end }}
    {{- end }}
    {{- if not (has "" $reasons) }}
      {{- $problems = concat $problems $reasons }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if .Values.alertmanagerConfig.enabled }}
  {{- range $value, $target := dict "grafanaBaseUrl" "your Grafana" "runbookBaseUrl" "the folder that serves docs/runbooks.md, as in your Git host's copy of this repository" }}
    {{- $url := get $.Values.prometheusRule $value | default "" }}
    {{- if or (not $url) (regexMatch `^https?://[^/]*\.example\.org(/|$)` $url) }}
      {{- $problems = append $problems (printf "Links in notifications are dead until you set prometheusRule.%s to the address of %s." $value $target) }}
    {{- end }}
  {{- end }}
  {{- $namespace := include "gpumem.alertmanagerConfigNamespace" . }}
  {{- /* Without a cluster, every Secret would look missing. */}}
  {{- if lookup "v1" "Namespace" "" "kube-system" }}
    {{- range include "gpumem.missingSecretKeys" (list $namespace .Values.alertmanagerConfig.receivers) | splitList "\n" | compact | uniq }}
      {{- $problems = append $problems . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- join "\n" $problems }}
{{- end }}

{{/* A line for each Secret key that the receivers name and the cluster lacks. Takes the namespace and
any part of the receivers. */}}
{{- define "gpumem.missingSecretKeys" -}}
{{- $namespace := first . }}
{{- $part := last . }}
{{- if and (kindIs "map" $part) (hasKey $part "name") (hasKey $part "key") }}
  {{- if not (or (hasKey ((lookup "v1" "Secret" $namespace $part.name).data | default dict) $part.key) (hasKey ((lookup "v1" "ConfigMap" $namespace $part.name).data | default dict) $part.key)) }}
    {{- printf "The Operator ignores these routes until the Secret %s/%s has the key %s.\n" $namespace $part.name $part.key }}
  {{- end }}
{{- else if or (kindIs "map" $part) (kindIs "slice" $part) }}
  {{- range $part }}
    {{- include "gpumem.missingSecretKeys" (list $namespace .) }}
  {{- end }}
{{- end }}
{{- end }}
