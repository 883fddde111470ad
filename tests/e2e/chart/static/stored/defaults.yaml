# docs/kubernetes.md explains these. examples/ has what the GPU Operator, GKE and a plain device
# plugin need.

image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: gpumem-exporter
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# `nvidia`, unless that is the nodes' default runtime.
runtimeClassName: ""
# Reach the GPUs by a DRA claim with admin access, which takes none from the scheduler.
dra: false
# A container gets NVIDIA's library only as it is created. After this long without it, the exporter
# exits, and the kubelet makes a new one. 0 for never. `auto` is 120, or 0 with config.processes.watch.
restartWithoutLibrarySeconds: auto
# With both empty, it runs on nodes that carry one of the usual NVIDIA labels.
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {effect: NoSchedule, operator: Exists}
priorityClassName: ""
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}

# See docs/performance.md. The limit leaves room for `gpumem-exporter who` in the pod.
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 256Mi}

# Say which pod was given each GPU, to find those that are held and not used. The pod then runs as root
# with no capabilities, mounts the folder below read-only, and may `get` DRA claims.
allocations: false
# The kubelet's folder for its pod-resources socket. It differs under k0s and MicroK8s.
hostPodResources: /var/lib/kubelet/pod-resources
# Run as root with SYS_PTRACE and DAC_READ_SEARCH, to confirm who keeps an orphan's memory.
# Turn it on to get a probe's live bytes and leaking lines, too: see docs/probe.md.
confirmHolders: false
# Run as root with SYS_ADMIN, to read MIG instances. The GPU Operator's management device needs neither.
mig: false
# Only where no NVIDIA runtime lets the pod open the devices, as on GKE.
privileged: false
# The node's accounts, mounted read-only for the `user` label. Empty to mount nothing.
hostPasswd: /etc/passwd
# The node's cgroups, mounted read-only for what is left under a pod's memory limit. Empty to mount nothing.
hostCgroups: /sys/fs/cgroup
# Where on the node the leak history outlives a pod, in a subfolder for each release. An init container,
# root with only CHOWN, gives that subfolder to the exporter. Empty for neither: the history then outlives
# only a restart of the container. `auto` is /run/gpumem-exporter, or empty if the two values above are.
hostState: auto

hostNetwork: false
port: 19835
logLevel: info
# The exporter's config file: see docs/configuration.md.
config: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# The monitors and `helm test` follow these settings.
web:
  tls:
    # A Secret with tls.crt, tls.key and ca.crt. It turns TLS on.
    secretName: ""
    # A name in that certificate. Clients check it in place of the pod's address.
    serverName: ""
    # A Secret with Prometheus's tls.crt and tls.key. With it, every client needs a certificate
    # signed by ca.crt above.
    clientSecretName: ""
  basicAuth:
    # Names and bcrypt hashes. They turn passwords on.
    users: {}
    # A Secret with the `username` and `password` that Prometheus sends.
    secretName: ""

# For the Prometheus Operator: one of the two. `labels` are what its selectors look for.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  relabelings: []
  metricRelabelings: []
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  relabelings: []
  metricRelabelings: []

# For Google's managed Prometheus, in place of those: a ClusterPodMonitoring. The rules then become
# its ClusterRules.
googleManagedPrometheus:
  enabled: false
  interval: 15s

prometheusRule:
  enabled: false
  labels: {}
  # All are on. To turn one off: {GPUIdleHolder: false}
  alerts: {}
  # How long an alert's condition must hold: {GPUIdleHolder: 7h}
  for: {}
  # By their names in alerts/settings.rules.yaml: {leak_page_seconds: 7200}
  thresholds: {}
  # Processes and pods that are meant to wait, each by its labels: [{namespace: serving}]. Values are
  # regular expressions.
  idleExemptions: []
  # Added to every alert.
  alertLabels: {}
  # Where you serve the docs folder, and your Grafana. They make the alerts' links absolute.
  runbookBaseUrl: ""
  grafanaBaseUrl: ""

# One ConfigMap a dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  # Empty for the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# The routes and inhibitions of alerts/alertmanager, for the Prometheus Operator.
alertmanagerConfig:
  enabled: false
  labels: {}
  # gpumem-page and gpumem-ticket, in the operator's format: see examples/kube-prometheus-stack.yaml.
  receivers: []

networkPolicy:
  enabled: false
  # Who may connect, as NetworkPolicy peers.
  from: []
