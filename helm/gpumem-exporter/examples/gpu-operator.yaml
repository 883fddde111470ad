# The NVIDIA GPU Operator, with its runtime class.
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
  # From Operator 26.7, this has the pod stopped for driver upgrades and MIG changes. With an older
  # one it matches no node.
  # nvidia.com/gpu.deploy.client: "true"
