{{- if .Values.dra }}
{{- if semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail "dra needs Kubernetes 1.34 or later" }}
{{- end }}
{{- $name := include "gpumem.clusterWideName" . }}
# NVIDIA has one class for whole GPUs and one for MIG instances, and a claim for all of a class can't be
# met on a node that has none of it. This class has both. A MIG instance without a UUID does not exist
# yet: under dynamic MIG, claiming it would create it.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == 'gpu.nvidia.com'
          && device.attributes['gpu.nvidia.com'].type in ['gpu', 'mig']
          && 'uuid' in device.attributes['gpu.nvidia.com']
    {{- with .Values.draSelector }}
    - cel:
        expression: {{ quote . }}
    {{- end }}
---
# A ResourceQuota counts devices by class, so a tenant could use this class to pass its GPU quota.
# The policy keeps the class for claims with admin access, which only labelled namespaces may make.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims], operations: [CREATE]}
  validations:
    - message: gpumem-exporter's device class is only for claims with admin access
      expression: >-
        object.spec.?devices.?requests.orValue([]).all(request,
          (request.?exactly.?deviceClassName.orValue("") != {{ $name }} || request.exactly.?adminAccess.orValue(false))
          && request.?firstAvailable.orValue([]).all(option, option.deviceClassName != {{ $name }}))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  # Its spec is immutable, so a change to the spec needs a new name.
  name: "{{ include "gpumem.fullname" . }}-devices"
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpumem.labels" . | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: {{ $name }}, allocationMode: All, adminAccess: true}
{{- end }}
