"""Reads this node's pods from the API server, and their GPUs from the kubelet."""
