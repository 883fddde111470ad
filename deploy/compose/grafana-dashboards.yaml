apiVersion: 1
providers:
  - name: gpumem
    type: file
    folder: GPU memory
    options: {path: /etc/grafana/dashboards}
