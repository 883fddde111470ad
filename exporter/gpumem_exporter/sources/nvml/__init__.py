"""Reads the GPUs through NVML, the NVIDIA driver's management library.

NVML can hang or crash its caller, so it is loaded only in a worker process. `client` runs in the
exporter and replaces a worker that fails. The other modules run in the worker.
"""
