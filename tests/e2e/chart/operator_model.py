"""A model of what the Prometheus Operator makes of the chart's resources, after its promcfg.go and
amcfg.go. The operator itself does not run here."""

import re
from pathlib import Path


def snake_case(mapping):
    return {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in mapping.items()}


def _credentials(endpoint, secret_file):
    found = {"scheme": endpoint.get("scheme", "http")}
    if tls := endpoint.get("tlsConfig"):
        found["tls_config"] = {
            "server_name": tls["serverName"],
            "ca_file": secret_file(**tls["ca"]["secret"]),
        }
        if "cert" in tls:
            found["tls_config"]["cert_file"] = secret_file(**tls["cert"]["secret"])
            found["tls_config"]["key_file"] = secret_file(**tls["keySecret"])
    if auth := endpoint.get("basicAuth"):
        found["basic_auth"] = {
            "username": Path(secret_file(**auth["username"])).read_text(),
            "password_file": secret_file(**auth["password"]),
        }
    return found


def scrape_config(monitor, secret_file=None):
    """`secret_file(name, key)` is the path of a Secret's value."""
    namespace, spec = monitor["metadata"]["namespace"], monitor["spec"]
    through_service = monitor["kind"] == "ServiceMonitor"
    (endpoint,) = spec["endpoints" if through_service else "podMetricsEndpoints"]
    selected = "service" if through_service else "pod"

    def keep(label, value):
        return {"action": "keep", "source_labels": [f"__meta_kubernetes_{label}"], "regex": value}

    def copy(label, target):
        return {"source_labels": [f"__meta_kubernetes_{label}"], "target_label": target}

    return {
        "job_name": monitor["kind"],
        **_credentials(endpoint, secret_file),
        "kubernetes_sd_configs": [
            {
                "role": "endpoints" if through_service else "pod",
                "namespaces": {"names": [namespace]},
            }
        ],
        "relabel_configs": [
            *(
                keep(f"{selected}_label_{re.sub(r'[^a-zA-Z0-9]', '_', key)}", value)
                for key, value in spec["selector"]["matchLabels"].items()
            ),
            keep(
                f"{'endpoint' if through_service else 'pod_container'}_port_name", endpoint["port"]
            ),
            copy("namespace", "namespace"),
            copy("pod_name", "pod"),
            copy("pod_container_name", "container"),
            copy("service_name", "service"),
            {"target_label": "endpoint", "replacement": endpoint["port"]},
            *map(snake_case, endpoint["relabelings"]),
        ],
    }


def _matchers(matchers):
    return ['{name}{matchType}"{value}"'.format_map(each) for each in matchers]


def route(resource):
    plain = snake_case(resource)
    if "matchers" in plain:
        plain["matchers"] = _matchers(plain["matchers"])
    if "routes" in plain:
        plain["routes"] = [route(child) for child in plain["routes"]]
    return plain


def inhibit_rule(resource):
    return {
        "source_matchers": _matchers(resource["sourceMatch"]),
        "target_matchers": _matchers(resource["targetMatch"]),
        "equal": resource["equal"],
    }
