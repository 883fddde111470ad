"""Snapshots and accounts as metrics, JSON, terminal text and pages. It decides nothing."""
