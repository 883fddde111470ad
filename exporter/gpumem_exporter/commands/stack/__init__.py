"""The exporter, Prometheus and Alertmanager on one machine, for `gpumem-exporter stack`."""
