"""Reports on the past, from Prometheus: a job, a workload, one moment, and waste."""
