"""Reads the outside world: the driver, the kernel, Kubernetes, Slurm and the probe."""
