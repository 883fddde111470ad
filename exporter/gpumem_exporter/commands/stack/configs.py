"""The configs and flags of Prometheus and Alertmanager, from our rules and the user's choices.

Both run in the stack's folder and are given relative paths, so its name is never read as a glob.
"""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import bcrypt
import yaml
from requests.utils import get_environ_proxies, select_proxy

from gpumem_exporter.plumbing.packaged import ASSETS
from gpumem_exporter.plumbing.stack_login import USER

from .console import SIMULATED_PREFIX
from .endpoints import Endpoint, Endpoints
from .folder import ALERTMANAGER_DATA, GENERATED, PROMETHEUS_DATA, THRESHOLDS, Choices, Retention
from .programs import Version
from .site import WEBHOOK_PATH

AMTOOL = f"{GENERATED}/amtool"

_ALERTS = ASSETS / "alerts"
_NODE_PAGE_ANCHOR = (
    "{{ with $labels.gpu }}#gpu-{{ urlquery . }}"
    '{{ else }}{{ if eq $labels.kind "host" }}#host-ram{{ end }}{{ end }}'
)
_LOOPBACK = re.compile(r"localhost|127[.\d]+|::1")
_HEADER = "# Written anew at each start of `gpumem-exporter stack`, so edits here are lost.\n"
# The demo runs in real time, so that its rates and times left are true to the clock. Only the
# waits before a page are cut. The other files' sums need exactly one sample a minute.
_HURRIED_FILES = (THRESHOLDS, "policy.rules.yaml", "leaks.rules.yaml", "workloads.rules.yaml")
_HURRIED = "10s"
_NEW_NODES_WAIT = " offset 2m"  # gives a new node's overrides time to apply; the demo has none


class Plan(NamedTuple):
    """What this run of the stack is made of."""

    folder: Path
    endpoints: Endpoints
    node: str
    simulated: bool
    starts_exporter: bool
    webhooks: Sequence[str]


def write(plan: Plan, choices: Choices) -> None:
    """Write the rules and the configs of both servers into the folder's generated/."""
    rules = {file.name: _load(file) for file in sorted(_ALERTS.glob("*.rules.yaml"))}
    if choices.has_rules:  # the shipped settings stand in only for an empty file
        del rules[THRESHOLDS]
    for name, content in rules.items():
        for group in content["groups"]:
            if plan.simulated and name in _HURRIED_FILES:
                group["interval"] = _HURRIED
                for rule in group["rules"]:
                    rule["expr"] = rule["expr"].replace(_NEW_NODES_WAIT, "")
            group["rules"] = [_with_links(rule, plan) for rule in group["rules"]]
    files = {
        **rules,
        "prometheus.yaml": _prometheus(plan, [f"../{THRESHOLDS}", *rules]),
        "prometheus-web.yaml": _web_config(plan.endpoints.prometheus),
        "alertmanager.yaml": _alertmanager(plan, choices),
        "alertmanager-web.yaml": _web_config(plan.endpoints.alertmanager),
    }
    generated = plan.folder / GENERATED
    generated.mkdir(mode=0o700, exist_ok=True)
    for name, content in files.items():
        text = _HEADER + yaml.safe_dump(content, sort_keys=False)
        (generated / name).write_text(text, encoding="utf-8")
    (generated / "gpumem.tmpl").write_bytes((_ALERTS / "alertmanager/gpumem.tmpl").read_bytes())


def write_amtool(folder: Path, alertmanager: Endpoint, amtool: str) -> None:
    """Write a script that runs amtool with the password, which no command line may show.

    Every version of amtool reads a config file under $HOME. Debian's has a name of its own.
    """
    home = folder / GENERATED
    config = {"alertmanager.url": f"http://{USER}:{alertmanager.password}@{alertmanager.address}"}
    for file in (home / ".config/amtool/config.yml", home / ".config/prometheus/amtool.yml"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(_HEADER + yaml.safe_dump(config))
    command = f'HOME={shlex.quote(str(home))} exec {shlex.quote(amtool)} "$@"'
    (folder / AMTOOL).write_bytes(os.fsencode(f"#!/bin/sh\n{_HEADER}{command}\n"))
    (folder / AMTOOL).chmod(0o700)


def _web_config(endpoint: Endpoint) -> dict[str, Any]:
    salt = bcrypt.gensalt(rounds=4)  # the lowest cost is enough for a random password
    return {"basic_auth_users": {USER: bcrypt.hashpw(endpoint.password.encode(), salt).decode()}}


def _login(endpoint: Endpoint) -> dict[str, Any]:
    return {"basic_auth": {"username": USER, "password": endpoint.password}}


def _load(file: Path) -> Any:
    return yaml.safe_load(file.read_bytes())


def _with_links(rule: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Give an alert absolute links. There is no Grafana, so its dashboard is the node page."""
    if "alert" not in rule:
        return rule
    shipped = rule["annotations"]
    prefix = SIMULATED_PREFIX if plan.simulated else ""
    annotations = shipped | {
        "summary": prefix + shipped["summary"],
        "dashboard": plan.endpoints.exporter.url(_NODE_PAGE_ANCHOR),
        "runbook": plan.endpoints.site.url(shipped["runbook"]),
    }
    return rule | {"annotations": annotations}


def _prometheus(plan: Plan, rule_files: Sequence[str]) -> dict[str, Any]:
    # With no port in `instance`, another --port continues the same history.
    labels = {"instance": plan.node, "node": plan.node}
    target = {"targets": [plan.endpoints.exporter.address], "labels": labels}
    alertmanager = {
        "static_configs": [{"targets": [plan.endpoints.alertmanager.address]}],
        **_login(plan.endpoints.alertmanager),
    }
    demo = {"evaluation_interval": _HURRIED, "external_labels": {"simulated": "true"}}
    return {
        "global": {"scrape_interval": "15s", **(demo if plan.simulated else {})},
        "rule_files": rule_files,
        "scrape_configs": [{"job_name": "gpumem-exporter", "static_configs": [target]}],
        "alerting": {"alertmanagers": [alertmanager]},
    }


def _alertmanager(plan: Plan, choices: Choices) -> dict[str, Any]:
    config: dict[str, Any] = _load(_ALERTS / "alertmanager/alertmanager.yaml")
    site = plan.endpoints.site
    ours = [{"url": site.url(WEBHOOK_PATH), "http_config": _login(site)}]
    ours += map(_webhook, plan.webhooks)
    for receiver in config["receivers"]:
        receiver |= choices.receivers.get(receiver["name"], {})
        receiver["webhook_configs"] = [*ours, *(receiver.get("webhook_configs") or [])]
    if choices.alertmanager_global:
        config["global"] = choices.alertmanager_global
    if plan.simulated:
        _hurry(config["route"])
    return config


def _webhook(address: str) -> dict[str, Any]:
    """Return a webhook's config, with the proxy that the environment names for its address.

    Alertmanager does not read those variables. Loopback gets none: there it would be the proxy's.
    """
    proxy = select_proxy(address, get_environ_proxies(address))
    if not proxy or _LOOPBACK.fullmatch(urlsplit(address).hostname or ""):
        return {"url": address}
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return {"url": address, "http_config": {"proxy_url": proxy}}


def _hurry(route: dict[str, Any]) -> None:
    """Shorten the wait before a page, for the demo."""
    if "group_wait" in route and route.get("receiver") == "gpumem-page":
        route["group_wait"] = _HURRIED
    for inner in route.get("routes", []):
        _hurry(inner)


def prometheus_flags(
    endpoint: Endpoint, version: Version | None, retention: Retention
) -> list[str]:
    flags = [
        *_common_flags("prometheus", endpoint),
        f"--storage.tsdb.path={PROMETHEUS_DATA}",
        f"--storage.tsdb.retention.time={retention.days}d",
        f"--storage.tsdb.retention.size={retention.gibibytes}GB",  # its GB is 2^30 bytes
    ]
    if version and version < (2, 33):
        flags.append("--enable-feature=promql-at-modifier")
    return flags


def alertmanager_flags(endpoint: Endpoint, version: Version | None) -> list[str]:
    flags = [
        *_common_flags("alertmanager", endpoint),
        f"--storage.path={ALERTMANAGER_DATA}",
        "--cluster.listen-address=",  # otherwise it listens for peers on every address
    ]
    if version and version >= (0, 25):
        flags.append("--data.maintenance-interval=1m")  # save silences often, in case it is killed
    return flags


def _common_flags(server: str, endpoint: Endpoint) -> list[str]:
    return [
        f"--config.file={GENERATED}/{server}.yaml",
        f"--web.config.file={GENERATED}/{server}-web.yaml",
        f"--web.listen-address={endpoint.address}",
        f"--web.external-url={endpoint.url()}",
        "--log.level=warn",
    ]
