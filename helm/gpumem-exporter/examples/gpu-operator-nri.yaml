# The NVIDIA GPU Operator with its NRI plugin, which makes no runtime class. Install the chart in
# the Operator's namespace: by default the annotation works only there.
podAnnotations:
  nvidia.cdi.k8s.io/container.exporter: management.nvidia.com/gpu=all
nodeSelector:
  nvidia.com/gpu.present: "true"
