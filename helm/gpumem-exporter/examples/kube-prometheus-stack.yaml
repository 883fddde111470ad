# Beside kube-prometheus-stack. `release` is the name under which you installed that chart.
podMonitor:
  enabled: true
  labels: {release: kube-prometheus-stack}
prometheusRule:
  enabled: true
  labels: {release: kube-prometheus-stack}
dashboards:
  enabled: true

# This needs a Secret `gpumem-receivers` with the two keys below, and a matcher strategy that lets
# other namespaces' alerts through: see docs/kubernetes.md.
alertmanagerConfig:
  enabled: true
  receivers:
    - name: gpumem-page
      pagerdutyConfigs:
        - routingKey: {name: gpumem-receivers, key: pagerduty-routing-key}
          sendResolved: true
          severity: critical
          description: '{{ template "gpumem.title" . }}'
          details:
            - key: firing
              value: '{{ template "gpumem.text" . }}'
    - name: gpumem-ticket
      slackConfigs:
        - apiURL: {name: gpumem-receivers, key: slack-webhook-url}
          sendResolved: true
          # Users choose process and job names, so Slack must not format them.
          mrkdwnIn: [pretext]
          title: '{{ template "gpumem.slack.title" . }}'
          fallback: '{{ template "gpumem.slack.title" . }}'
          text: '{{ template "gpumem.slack.text" . }}'
