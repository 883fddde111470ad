apiVersion: v2
name: gpumem-exporter
description: A Prometheus exporter that shows who holds each GPU's memory and whether it leaks, with alerts and dashboards.
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
keywords: [gpu, nvidia, prometheus, monitoring]
