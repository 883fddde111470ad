# The exporter, Prometheus, Alertmanager and Grafana, wired together. See docs/hosts.md.
#   docker compose --profile gpu up --build     this machine's GPUs
#   docker compose --profile demo up --build    a simulated node; needs no GPU
name: gpumem

x-service: &service
  profiles: [gpu, demo]
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-exporter: &exporter
  <<: *service
  build: ../..
  read_only: true
  ports: ["127.0.0.1:19835:19835"]

services:
  exporter:
    <<: *exporter
    profiles: [gpu]
    command: [--path.passwd=/host/passwd, --path.cgroupfs=/host/cgroup]
    # The driver lists only the processes that its caller can see.
    pid: host
    cgroup: host
    volumes:
      - /etc/passwd:/host/passwd:ro
      - /sys/fs/cgroup:/host/cgroup:ro
      # The image's STATE_DIRECTORY: it keeps the leak history when the container is replaced.
      - exporter:/var/lib/gpumem-exporter
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

  demo:
    <<: *exporter
    profiles: [demo]
    command: [demo, "--web.listen-address=:19835"]
    networks:
      default: {aliases: [exporter]}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://localhost:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../../alerts:/etc/prometheus/alerts:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yaml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ../../alerts/alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gpumem-fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasources.yaml:/etc/grafana/provisioning/datasources/gpumem.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/gpumem.yaml:ro
      - ../../dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  exporter:
  prometheus:
  alertmanager:
  grafana:
