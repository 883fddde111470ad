{{/* "true" if the release has a NetworkPolicy, else empty. */}}
{{- define "gpumem.hasNetworkPolicy" -}}
{{- $enabled := toString (dig "enabled" "auto" .Values.networkPolicy) }}
{{- if and (eq $enabled "true") .Values.hostNetwork }}
  {{- fail "a NetworkPolicy does not protect a hostNetwork pod: turn one of the two off" }}
{{- else if and (ne $enabled "false") (not .Values.hostNetwork) -}}
true
{{- end }}
{{- end }}

{{/* The cluster's Prometheus and PrometheusAgent resources whose service account may list the pods of
every namespace, as a YAML list. Only a cluster's administrator can grant that, so a tenant's own
Prometheus is not among them. The list is empty under `helm template`, which reads no cluster. */}}
{{- define "gpumem.clusterPrometheuses" -}}
{{- $servers := list }}
{{- range $kind, $api := dict "Prometheus" "monitoring.coreos.com/v1" "PrometheusAgent" "monitoring.coreos.com/v1alpha1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "%s/%s" $api $kind) }}
    {{- $servers = concat $servers ((lookup $api $kind "" "").items | default list) }}
  {{- end }}
{{- end }}
{{- $trusted := list }}
{{- if $servers }}
  {{- $rbac := "rbac.authorization.k8s.io/v1" }}
  {{- $bindings := (lookup $rbac "ClusterRoleBinding" "" "").items }}
  {{- range $server := $servers }}
    {{- $account := dict "kind" "ServiceAccount" "namespace" $server.metadata.namespace "name" (($server.spec).serviceAccountName | default "default") }}
    {{- $listsPods := false }}
    {{- range $binding := $bindings }}
      {{- range $binding.subjects }}
        {{- if deepEqual (pick . "kind" "namespace" "name") $account }}
          {{- range (lookup $rbac "ClusterRole" "" $binding.roleRef.name).rules }}
            {{- $groups := .apiGroups | default list }}
            {{- $resources := .resources | default list }}
            {{- if and (or (has "" $groups) (has "*" $groups)) (or (has "pods" $resources) (has "*" $resources)) (or (has "list" .verbs) (has "*" .verbs)) (not .resourceNames) }}
              {{- $listsPods = true }}
            {{- end }}
          {{- end }}
        {{- end }}
      {{- end }}
    {{- end }}
    {{- if $listsPods }}
      {{- $trusted = append $trusted $server }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $trusted }}
{{- end }}

{{/* The namespaces that the default NetworkPolicy admits, as YAML: `anyPod`, the usual monitoring
namespaces, and `prometheusPods`, from which only Prometheus may connect. Once the cluster's Prometheus
is known, a usual name that no namespace has is left out, so that a tenant can't take it later. */}}
{{- define "gpumem.admittedNamespaces" -}}
{{- $found := list }}
{{- range include "gpumem.clusterPrometheuses" . | fromYamlArray }}
  {{- $found = append $found .metadata.namespace }}
{{- end }}
{{- $usual := list }}
{{- range list "monitoring" "prometheus" "kube-prometheus-stack" "observability" "cattle-monitoring-system" "openshift-monitoring" "openshift-user-workload-monitoring" "gmp-system" "gke-gmp-system" }}
  {{- if or (not $found) (lookup "v1" "Namespace" "" .) }}
    {{- $usual = append $usual . }}
  {{- end }}
{{- end }}
{{- dict "anyPod" $usual "prometheusPods" (append $found .Release.Namespace | uniq | sortAlpha) | toYaml }}
{{- end }}
