{{- $name := include "gpumem.fullname" . }}
{{- $web := include "gpumem.webConfig" . }}
{{- $hostState := include "gpumem.hostState" . }}
{{- $stateMount := "/var/lib/gpumem-exporter" }}
{{- $podResources := "/var/lib/kubelet/pod-resources" }}
{{- if and ((.Values.config).allocations).enabled (not .Values.allocations) }}
  {{- fail "set `allocations: true` in place of config.allocations.enabled: it also lets the pod reach the kubelet" }}
{{- else if and .Values.allocations (eq (toString ((.Values.config).kubernetes).enabled) "false") }}
  {{- fail "allocations need the pods' names, so config.kubernetes.enabled can't be false" }}
{{- else if and ((.Values.config).kubernetes).events (not .Values.events) }}
  {{- fail "set `events: true` in place of config.kubernetes.events: it also lets the account create Events" }}
{{- else if and .Values.events (eq (toString ((.Values.config).kubernetes).enabled) "false") }}
  {{- fail "events need the pods' names, so config.kubernetes.enabled can't be false" }}
{{- else if hasSuffix ".sock" (.Values.hostPodResources | default "") }}
  {{- fail "hostPodResources is the socket's folder: a kubelet that restarts makes a new socket" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpumem.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumem.selectorLabels" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: two exporters on a node would write the same series.
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "gpumem.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/config" (print (include "gpumem.config" .) $web | sha256sum) }}
        {{- $forKubectl := dict "kubectl.kubernetes.io/default-container" "exporter" }}
        {{- merge $checksum (.Values.podAnnotations | default dict) $forKubectl | toYaml | nindent 8 }}
    spec:
      {{- include "gpumem.podSpec" . | nindent 6 }}
      {{- with include "gpumem.podContext" . }}
      securityContext:
        {{- . | nindent 8 }}
      {{- end }}
      # The driver lists only the processes that its caller can see.
      hostPID: true
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.dra }}
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: "{{ $name }}-devices"}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.affinity }}
      affinity:
        {{- toYaml .Values.affinity | nindent 8 }}
      {{- else if not .Values.nodeSelector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
              - matchExpressions: [{key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}]
              - matchExpressions: [{key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
      {{- end }}
      {{- if $hostState }}
      initContainers:
        - name: hand-over-state
          {{- include "gpumem.image" . | nindent 10 }}
          command:
            - python
            - -c
            - |
              {{- .Files.Get "files/hand_over_state.py" | trim | nindent 14 }}
            - {{ include "gpumem.exporterContext" . | fromYaml | dig "runAsUser" 65534 | int | quote }}
          env:
            - {name: STATE_DIRECTORY, value: {{ $stateMount }}}
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "gpumem.initContext" . | nindent 12 }}
          volumeMounts:
            - {name: gpumem-state, mountPath: {{ $stateMount }}}
      {{- end }}
      containers:
        - name: exporter
          {{- include "gpumem.image" . | nindent 10 }}
          args:
            - --web.listen-address=:{{ .Values.port }}
            - --log.level={{ .Values.logLevel }}
            - --config.file=/etc/gpumem-exporter/config.yaml
            {{- if $web }}
            - --web.config.file=/etc/gpumem-exporter/web.yaml
            {{- end }}
            {{- if .Values.hostPasswd }}
            - --path.passwd=/host/passwd
            {{- end }}
            {{- if .Values.hostCgroups }}
            - --path.cgroupfs=/host/cgroup
            {{- end }}
            {{- if .Values.allocations }}
            - --allocations
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # So that alerts can say how to run `who` here.
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: GPUMEM_EXPORTER_POD, value: "{{ .Release.Namespace }}/$(POD_NAME)"}
            # The folder of the state file.
            - {name: STATE_DIRECTORY, value: {{ $stateMount }}}
            # For `gpumem-exporter who` in this pod.
            - {name: GPUMEM_EXPORTER_URL, value: "127.0.0.1:{{ .Values.port }}"}
            # Every GPU, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: GPUMEM_EXIT_WITHOUT_LIBRARY_SECONDS, value: {{ include "gpumem.restartSeconds" . | quote }}}
            {{- if .Values.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          # Both probes pass while the driver is down, so that Prometheus still scrapes `gpumem_up 0`.
          readinessProbe:
            {{- include "gpumem.probe" (list . "/-/ready") | nindent 12 }}
            periodSeconds: 10
          livenessProbe:
            {{- include "gpumem.probe" (list . "/-/healthy") | nindent 12 }}
            periodSeconds: 30
            failureThreshold: 4
          {{- $resources := .Values.resources | default dict | deepCopy }}
          {{- if .Values.dra }}
            {{- $_ := set $resources "claims" (append ($resources.claims | default list) (dict "name" "gpus")) }}
          {{- end }}
          {{- with $resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "gpumem.exporterContext" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/gpumem-exporter, readOnly: true}
            - {name: gpumem-state, mountPath: {{ $stateMount }}}
            {{- if .Values.hostPasswd }}
            - {name: passwd, mountPath: /host/passwd, readOnly: true}
            {{- end }}
            {{- if .Values.hostCgroups }}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            {{- end }}
            {{- if .Values.allocations }}
            - {name: gpumem-pod-resources, mountPath: {{ $podResources }}, readOnly: true}
            {{- end }}
            {{- if include "gpumem.tokenVolume" . }}
            {{- include "gpumem.tokenMount" . | nindent 12 }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: {{ quote $name }}}
              {{- if $web }}
              - secret: {name: "{{ $name }}-web-config"}
              {{- end }}
              {{- with .Values.web.tls.secretName }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        - name: gpumem-state
          {{- if $hostState }}
          hostPath: {path: {{ quote $hostState }}, type: DirectoryOrCreate}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.hostPasswd }}
        - name: passwd
          hostPath: {path: {{ quote . }}, type: File}
        {{- end }}
        {{- with .Values.hostCgroups }}
        - name: cgroups
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- if .Values.allocations }}
        - name: gpumem-pod-resources
          hostPath: {path: {{ .Values.hostPodResources | default $podResources | quote }}, type: Directory}
        {{- end }}
        {{- with include "gpumem.tokenVolume" . }}
        {{- . | nindent 8 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
