# GKE Standard with Google's driver installer. It has no NVIDIA runtime, so the library and the
# devices come from the node, and only a privileged pod may open them.
privileged: true
extraEnv:
  - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
extraVolumes:
  - name: driver
    hostPath: {path: /home/kubernetes/bin/nvidia, type: Directory}
  - name: dev
    hostPath: {path: /dev, type: Directory}
extraVolumeMounts:
  # On a new node the pod can start before the driver is installed. Both mounts show it once it is.
  - {name: driver, mountPath: /usr/local/nvidia, readOnly: true, mountPropagation: HostToContainer}
  - {name: dev, mountPath: /dev}
