"""A simulated node that stands in for the driver, the host and the cluster."""
