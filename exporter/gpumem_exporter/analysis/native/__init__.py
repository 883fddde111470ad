"""Decides which native stacks grow, and which of their frames to name."""
