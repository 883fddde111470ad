# Every value, with its default. docs/kubernetes.md groups them, and examples/ has what the GPU
# Operator, GKE and a plain device plugin need.

image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: gpumem-exporter
  # Empty for the chart's appVersion.
  tag: ""
  # sha256:..., to pin the image. It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# `nvidia`, unless that is the nodes' default runtime.
runtimeClassName: ""
# Reach the GPUs by a DRA claim with admin access, which takes none from the scheduler.
dra: false
# A CEL expression that narrows the claim, for nodes with more than 32 GPUs and MIG instances.
draSelector: ""
# A container gets NVIDIA's library only when it is created. After this long without the library, the
# exporter exits so that the kubelet creates a new container.
# 0 for never. `auto` is 120, or 0 with config.processes.watch.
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

# As in a pod. They override the exporter's defaults field by field: uid 65534, a read-only root, no
# capabilities and the runtime's seccomp profile. `runAsNonRoot: true` also turns `hostState: auto` off,
# so that no container runs as root.
podSecurityContext: {}
securityContext: {}
serviceAccount:
  create: true
  # Empty for the release's name. Needed with `create: false`.
  name: ""
  labels: {}
  annotations: {}
  # With false, the token is mounted explicitly, and only in the containers that need it.
  automountServiceAccountToken: true
rbac:
  # With false, give the account `list` and `watch` on all pods yourself.
  create: true

# See docs/performance.md. The limit leaves room for `gpumem-exporter who` in the pod.
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 256Mi}

# Say which pod was given each GPU, to find those that are held and not used. The pod then runs as root
# with no capabilities, mounts the folder below read-only, and may `get` DRA claims.
allocations: false
# The kubelet's folder for its pod-resources socket. It differs under k0s and MicroK8s.
hostPodResources: /var/lib/kubelet/pod-resources
# Tell a pod's owner of its leaks and out-of-memory exits by Events on the pod. The account may then
# `create` Events in every namespace.
events: false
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
# The node's folder that keeps the leak history when a pod is replaced, with a subfolder for each release.
# An init container, root with only CHOWN, gives that subfolder to the exporter. Empty for no folder and
# no init container: the history then survives only a container restart. `auto` is /run/gpumem-exporter,
# or empty if the two values above are empty or you set runAsNonRoot.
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
  # Thresholds for one team, by namespace, account, partition or an allowed pod label. The most specific
  # wins: [{match: {namespace: notebooks}, thresholds: {leak_pages: 0, idle_bytes: 8 * 1024^3}}]
  overrides: []
  # Processes and pods that are meant to wait, each by its labels: [{namespace: serving}]. Values are
  # regular expressions.
  idleExemptions: []
  # Labels that your series get from outside this release, so that idleExemptions may use them.
  extraSeriesLabels: []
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
  # Empty for the release's. Usually it must be Alertmanager's.
  namespace: ""
  labels: {}
  # gpumem-page and gpumem-ticket, in the operator's format: see examples/kube-prometheus-stack.yaml.
  receivers: []
  # Routes for teams, in the operator's format. They keep the shipped grouping and timing:
  # [{receiver: vision, matchers: [{name: namespace, value: vision, matchType: "="}]}]
  routes: []

# Keeps tenants from reading each other's data, where the network plugin enforces policies.
networkPolicy:
  # `auto` is true, except with hostNetwork.
  enabled: auto
  # Who may connect, as NetworkPolicy peers. Empty for the cluster's Prometheus and the usual monitoring
  # namespaces: see docs/kubernetes.md.
  from: []
