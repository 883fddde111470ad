"""Follows the sources over time, and makes snapshots of the node."""
