"""Our client of the Prometheus query API."""
