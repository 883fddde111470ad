# NVIDIA's device plugin and container toolkit, without the Operator. Nothing labels the nodes, so:
#   kubectl label node NODE nvidia.com/gpu.present=true
# Leave the runtime class out if NVIDIA's runtime is the nodes' default.
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
