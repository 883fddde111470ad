# A user's values for chart 0.2.0, with made-up names.
image: {repository: registry.example.org/gpumem-exporter, tag: build-7, pullPolicy: Always}
imagePullSecrets: [{name: registry}]
fullnameOverride: gpumem
runtimeClassName: nvidia
restartWithoutLibrarySeconds: 300
nodeSelector: {pool: gpu}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [a]}]}]
tolerations: [{operator: Exists}]
priorityClassName: monitoring
maxUnavailable: 2
podLabels: {squad: gpu}
podAnnotations: {example.org/owner: platform}
resources: {requests: {cpu: 20m, memory: 96Mi}, limits: {memory: 300Mi}}
allocations: true
hostPodResources: /var/lib/k0s/kubelet/pod-resources
confirmHolders: true
mig: true
privileged: true
hostPasswd: /etc/passwd.site
hostCgroups: ""
hostState: /var/lib/gpumem
port: 20000
logLevel: debug
config:
  orphans: {grace_seconds: 60}
  kubernetes: {pod_labels: {example.org/team: team}}
extraEnv: [{name: LD_LIBRARY_PATH, value: /driver}]
extraVolumes: [{name: driver, hostPath: {path: /opt/nvidia, type: Directory}}]
extraVolumeMounts: [{name: driver, mountPath: /driver, readOnly: true}]
web:
  tls: {secretName: tls, serverName: gpumem, clientSecretName: client}
  basicAuth:
    users: {prometheus: $2y$04$.....................................................}
    secretName: login
serviceMonitor:
  enabled: true
  labels: {release: stack}
  interval: 30s
  relabelings: [{targetLabel: cluster, replacement: east}]
  metricRelabelings: [{action: labeldrop, regex: job_name}]
prometheusRule:
  enabled: true
  labels: {release: stack}
  alerts: {GPUIdleJob: false}
  for: {GPUIdleHolder: 7h}
  thresholds: {leak_page_seconds: 7201, idle_bytes: 8 * 1024^3}
  idleExemptions: [{namespace: serving}, {command: tritonserver|vllm}, {team: Vision}]
  alertLabels: {squad: gpu}
  runbookBaseUrl: https://wiki.example.org/gpumem
  grafanaBaseUrl: https://grafana.example.org
dashboards: {enabled: true, namespace: grafana, annotations: {grafana_folder: GPU}}
alertmanagerConfig:
  enabled: true
  labels: {release: stack}
  receivers:
    - {name: gpumem-page, webhookConfigs: [{url: "https://pager.example.org"}]}
    - {name: gpumem-ticket}
networkPolicy:
  enabled: true
  from: [{namespaceSelector: {matchLabels: {team: platform}}}]
