# Which threshold applies to whom. Set your own in settings.rules.yaml, not here.
#
# A rule that compares a finding with a threshold has two lines: one for owners with an override,
# and one for all others. An owner is (cluster, instance, user, namespace, pod, job_id).
groups:
  - name: gpumem-policy
    interval: 1m
    rules:
      # The most specific override wins: the one that matches more labels, then a pod label, then a
      # namespace or account, then a partition. Of two that are alike, the larger value wins.
      - record: owner:gpumem_setting:value
        expr: |
          max by (cluster, instance, user, namespace, pod, job_id, name) (
            owner:gpumem_setting:override{match=~".+,.+,.+,.+"}
            or ignoring (match) owner:gpumem_setting:override{match=~".+,.+,.+"}
            or ignoring (match) owner:gpumem_setting:override{match=~".+,.+"}
            or ignoring (match) owner:gpumem_setting:override{match!~"namespace|account|partition"}
            or ignoring (match) owner:gpumem_setting:override{match=~"namespace|account"}
            or ignoring (match) owner:gpumem_setting:override{match="partition"}
          )

      # The defaults, for a threshold that the settings file lacks.
      - {record: "fleet:gpumem_setting:default", labels: {name: leak_page_seconds}, expr: vector(4 * 3600)}
      - {record: "fleet:gpumem_setting:default", labels: {name: leak_pages}, expr: vector(1)}
      - {record: "fleet:gpumem_setting:default", labels: {name: leak_warning_seconds}, expr: vector(7 * 24 * 3600)}
      - {record: "fleet:gpumem_setting:default", labels: {name: headroom_ratio}, expr: vector(0.05)}
      - {record: "fleet:gpumem_setting:default", labels: {name: idle_bytes}, expr: vector(2 * 1024^3)}
      - {record: "fleet:gpumem_setting:default", labels: {name: stopped_bytes}, expr: vector(256 * 1024^2)}
      - {record: "fleet:gpumem_setting:default", labels: {name: unattributed_bytes}, expr: vector(1024^3)}
      - {record: "fleet:gpumem_setting:default", labels: {name: unused_seconds}, expr: vector(2 * 3600)}
      - {record: "fleet:gpumem_setting:default", labels: {name: stall_power_ratio}, expr: vector(0.3)}
      - {record: "fleet:gpumem_setting:default", labels: {name: outside_bytes}, expr: vector(64 * 1024^2)}
      - {record: "fleet:gpumem_setting:default", labels: {name: gpu_hour_price}, expr: vector(0)}

      # After a start the defaults wait two minutes, so that the settings file is evaluated first.
      - record: fleet:gpumem_setting:effective
        expr: |
          max by (name) (
            fleet:gpumem_setting:value
            or on (name) fleet:gpumem_setting:default and count_over_time(fleet:gpumem_setting:default[5m]) > 2
          )

      # Names that are set and are no threshold's.
      - record: fleet:gpumem_setting:unknown
        expr: group by (name) (fleet:gpumem_setting:value or owner:gpumem_setting:value) unless on (name) fleet:gpumem_setting:default
