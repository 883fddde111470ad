"""The GPU driver, read through a worker process that can be replaced."""
