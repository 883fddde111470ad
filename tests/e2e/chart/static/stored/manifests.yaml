apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem
  namespace: gpumem
spec:
  ingress:
  - from:
    - namespaceSelector:
        matchLabels: {team: platform}
    - podSelector:
        matchLabels: {app.kubernetes.io/component: test, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/name: gpumem-exporter}
    ports:
    - {port: 20000, protocol: TCP}
  podSelector:
    matchLabels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/name: gpumem-exporter}
  policyTypes: [Ingress]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem
  namespace: gpumem
---
apiVersion: v1
data: {web.yaml: CnRsc19zZXJ2ZXJfY29uZmlnOgogIGNlcnRfZmlsZTogdGxzLmNydAogIGtleV9maWxlOiB0bHMua2V5CiAgY2xpZW50X2F1dGhfdHlwZTogUmVxdWlyZUFuZFZlcmlmeUNsaWVudENlcnQKICBjbGllbnRfY2FfZmlsZTogY2EuY3J0CmJhc2ljX2F1dGhfdXNlcnM6CiAgcHJvbWV0aGV1czogJDJ5JDA0JC4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4uLi4u}
kind: Secret
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem-web-config
  namespace: gpumem
---
apiVersion: v1
data: {config.yaml: "kubernetes:\n  pod_labels:\n    example.org/team: team\norphans:\n  grace_seconds: 60\n"}
kind: ConfigMap
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem
  namespace: gpumem
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem-gpumem
rules:
- apiGroups: ['']
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem-gpumem
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpumem-gpumem}
subjects:
- {kind: ServiceAccount, name: gpumem, namespace: gpumem}
---
apiVersion: v1
kind: Service
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem
  namespace: gpumem
spec:
  clusterIP: None
  ports:
  - {name: metrics, port: 20000, targetPort: metrics}
  selector: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/name: gpumem-exporter}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0}
  name: gpumem
  namespace: gpumem
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/name: gpumem-exporter}
  template:
    metadata:
      annotations: {checksum/config: 465e6c3c858010748b61ea375391c09667fe8d3806adc1fabf9f370b87d76529, example.org/owner: platform,
        kubectl.kubernetes.io/default-container: exporter}
      labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
        app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0, squad: gpu}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: zone
                operator: In
                values: [a]
      containers:
      - args: ['--web.listen-address=:20000', --log.level=debug, --config.file=/etc/gpumem-exporter/config.yaml, --web.config.file=/etc/gpumem-exporter/web.yaml,
          --path.passwd=/host/passwd, --allocations]
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        - name: POD_NAME
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
        - {name: GPUMEM_EXPORTER_POD, value: gpumem/$(POD_NAME)}
        - {name: STATE_DIRECTORY, value: /var/lib/gpumem-exporter}
        - {name: GPUMEM_EXPORTER_URL, value: '127.0.0.1:20000'}
        - {name: NVIDIA_VISIBLE_DEVICES, value: all}
        - {name: GPUMEM_EXIT_WITHOUT_LIBRARY_SECONDS, value: '300'}
        - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
        - {name: LD_LIBRARY_PATH, value: /driver}
        image: registry.example.org/gpumem-exporter:build-7
        imagePullPolicy: Always
        livenessProbe:
          failureThreshold: 4
          periodSeconds: 30
          tcpSocket: {port: metrics}
          timeoutSeconds: 5
        name: exporter
        ports:
        - {containerPort: 20000, name: metrics}
        readinessProbe:
          periodSeconds: 10
          tcpSocket: {port: metrics}
          timeoutSeconds: 5
        resources:
          limits: {memory: 300Mi}
          requests: {cpu: 20m, memory: 96Mi}
        securityContext:
          allowPrivilegeEscalation: true
          appArmorProfile: {type: Unconfined}
          capabilities:
            add: [SYS_PTRACE, DAC_READ_SEARCH, SYS_ADMIN]
            drop: [ALL]
          privileged: true
          readOnlyRootFilesystem: true
          runAsGroup: 65534
          runAsNonRoot: false
          runAsUser: 0
          seccompProfile: {type: RuntimeDefault}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {mountPath: /etc/gpumem-exporter, name: config, readOnly: true}
        - {mountPath: /var/lib/gpumem-exporter, name: gpumem-state}
        - {mountPath: /host/passwd, name: passwd, readOnly: true}
        - {mountPath: /var/lib/kubelet/pod-resources, name: gpumem-pod-resources, readOnly: true}
        - {mountPath: /driver, name: driver, readOnly: true}
      enableServiceLinks: false
      hostNetwork: false
      hostPID: true
      imagePullSecrets:
      - {name: registry}
      initContainers:
      - command: [python, -c, "\"\"\"Gives the node's state folder to the exporter's user. It runs as root, with CHOWN alone.\n\
            \nThe kubelet makes the folder for root, and the user changes with `confirmHolders` and `mig`.\n\"\"\"\n\nimport\
            \ os\nimport sys\n\nfolder, uid = os.environ[\"STATE_DIRECTORY\"], int(sys.argv[1])\ntry:\n    os.chown(folder,\
            \ 0, -1)  # without more capabilities, even root enters only its own folders\n    os.chmod(folder, 0o700)\n  \
            \  for entry in os.scandir(folder):\n        # A link of either kind could be to a file that is not the exporter's.\n\
            \        if entry.is_file(follow_symlinks=False) and entry.stat().st_nlink == 1:\n            os.lchown(entry,\
            \ uid, -1)\n    os.chown(folder, uid, -1)\nexcept OSError as error:\n    # An exporter without history is better\
            \ than none, and it reports what it can't save.\n    print(f\"can't give the state folder to uid {uid}: {error}\"\
            )\n", '0']
        env:
        - {name: STATE_DIRECTORY, value: /var/lib/gpumem-exporter}
        image: registry.example.org/gpumem-exporter:build-7
        imagePullPolicy: Always
        name: hand-over-state
        resources:
          limits: {memory: 300Mi}
          requests: {cpu: 20m, memory: 96Mi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            add: [CHOWN]
            drop: [ALL]
          readOnlyRootFilesystem: true
          runAsGroup: 65534
          runAsNonRoot: false
          runAsUser: 0
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
        - {mountPath: /var/lib/gpumem-exporter, name: gpumem-state}
      nodeSelector: {pool: gpu}
      priorityClassName: monitoring
      runtimeClassName: nvidia
      serviceAccountName: gpumem
      tolerations:
      - {operator: Exists}
      volumes:
      - name: config
        projected:
          sources:
          - configMap: {name: gpumem}
          - secret: {name: gpumem-web-config}
          - secret: {name: tls}
      - hostPath: {path: /var/lib/gpumem/gpumem/gpumem, type: DirectoryOrCreate}
        name: gpumem-state
      - hostPath: {path: /etc/passwd.site, type: File}
        name: passwd
      - hostPath: {path: /var/lib/k0s/kubelet/pod-resources, type: Directory}
        name: gpumem-pod-resources
      - hostPath: {path: /opt/nvidia, type: Directory}
        name: driver
  updateStrategy:
    rollingUpdate: {maxUnavailable: 2}
    type: RollingUpdate
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  labels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/managed-by: Helm,
    app.kubernetes.io/name: gpumem-exporter, app.kubernetes.io/version: 0.2.0, helm.sh/chart: gpumem-exporter-0.2.0, release: stack}
  name: gpumem
  namespace: gpumem
spec:
  endpoints:
  - basicAuth:
      password: {key: password, name: login}
      username: {key: username, name: login}
    interval: 30s
    metricRelabelings:
    - {action: labeldrop, regex: job_name}
    port: metrics
    relabelings:
    - {action: labeldrop, regex: namespace|pod|container|service|endpoint}
    - {action: replace, replacement: gpumem-exporter, targetLabel: job}
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: instance
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: node
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: __tmp_hash
    - {replacement: east, targetLabel: cluster}
    scheme: https
    tlsConfig:
      ca:
        secret: {key: ca.crt, name: tls}
      cert:
        secret: {key: tls.crt, name: client}
      keySecret: {key: tls.key, name: client}
      serverName: gpumem
  selector:
    matchLabels: {app.kubernetes.io/component: exporter, app.kubernetes.io/instance: gpumem-exporter, app.kubernetes.io/name: gpumem-exporter}
