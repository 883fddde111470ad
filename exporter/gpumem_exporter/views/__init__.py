"""Snapshots as text. Nothing here does I/O."""
