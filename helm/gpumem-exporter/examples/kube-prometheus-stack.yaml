# Beside kube-prometheus-stack. `release` is the name under which you installed that chart.
podMonitor:
  enabled: true
  labels: {release: kube-prometheus-stack}
prometheusRule:
  enabled: true
  labels: {release: kube-prometheus-stack}
  # Replace both: notifications link to them. The second is any address that serves this repository's
  # docs folder, such as your Git host's.
  grafanaBaseUrl: https://grafana.example.org
  runbookBaseUrl: https://git.example.org/gpumem-exporter/blob/main/docs
dashboards:
  enabled: true

# By default the Operator gives these routes only the alerts of their own namespace, which is none of
# ours. Put this in kube-prometheus-stack's own values first:
#   alertmanager:
#     alertmanagerSpec:
#       alertmanagerConfigMatcherStrategy: {type: OnNamespaceExceptForAlertmanagerNamespace}
# Then create the Secret `gpumem-receivers`, with the two keys below, in the routes' namespace.
alertmanagerConfig:
  enabled: true
  # Set this to Alertmanager's namespace, unless this chart is installed there.
  # namespace: monitoring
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
