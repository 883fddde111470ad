"""Judges the processes that `run` watched."""
