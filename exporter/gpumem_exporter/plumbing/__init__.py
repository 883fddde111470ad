"""Threads, settings files and flags: support that knows nothing about GPUs."""
