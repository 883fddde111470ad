"""Reads Slurm's jobs, GPU allocations and configuration on this node."""
