"""What surrounds the panels: variables, annotations and links between dashboards."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard as builder
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from .promql import ALL, MEMORY, Scope, chosen, in_range, ranked

DATASOURCE = model.DataSourceRef("prometheus", "${datasource}")
FLEET, GPU, PROCESS = "gpumem-fleet", "gpumem-gpu", "gpumem-process"
JOB, WASTE = "gpumem-job", "gpumem-waste"
_TITLES = {FLEET: "Fleet", GPU: "Node and GPU", PROCESS: "Process", JOB: "Job", WASTE: "Waste"}
FILTERS = {
    FLEET: ("instance", "namespace", "user"),
    GPU: ("instance", "gpu_uuid"),
    PROCESS: ("namespace", "user", "workload", "job_id", "instance", "pid"),
    JOB: ("cluster", "namespace", "user", "workload", "pod", "job_id"),
    WASTE: ("instance", "namespace", "user"),
}
_LABELS = {"instance": "Node", "gpu_uuid": "GPU", "job_id": "Job", "pid": "PID"}
_GRAFANA_11_SCHEMA = 39

# With every filter open, a large fleet would otherwise read each process's history many times.
MOST_NODES = 16
SHOWN_NODES = Scope('instance=~"$nodes"')


def variable(name: str, query: str) -> builder.QueryVariable:
    """Return a variable whose choices are read once, when the dashboard opens.

    If they were read at each refresh, Grafana would swap a PID or node that has gone for another.
    """
    return (
        builder.QueryVariable(name)
        .label(_LABELS.get(name, name.replace("_", " ").capitalize()))
        .datasource(DATASOURCE)
        .query(query.replace("\n", " "))
        .refresh(model.VariableRefresh.ON_DASHBOARD_LOAD)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def _all_at_first(choice: builder.QueryVariable) -> builder.QueryVariable:
    return choice.multi(True).include_all(True).current(model.VariableOption(True, ALL, "$__all"))


def label_filter(name: str, query: str) -> builder.QueryVariable:
    """Return a filter whose "All" also matches series that lack the label."""
    return _all_at_first(variable(name, query)).all_value(".*")


def filters(uid: str, metric: str, **other_metrics: str) -> list[builder.QueryVariable]:
    """Return the dashboard's filters. Each narrows the choices of those after it."""
    names = FILTERS[uid]
    selectors = (
        chosen(*names[:position])(other_metrics.get(name, metric))
        for position, name in enumerate(names)
    )
    return [
        label_filter(name, f"label_values({selector}, {name})")
        for name, selector in zip(names, selectors, strict=True)
    ]


def hidden_list(name: str, label: str, expr: str) -> builder.QueryVariable:
    """Return a hidden variable that stands for each value of the label in a query's result.

    It is always set to "All", so a copied URL never carries a stale value. With no result, it
    matches only series that lack the label.
    """
    return (
        _all_at_first(variable(name, f"query_result(group by ({label}) ({expr}))"))
        .regex(f'/{label}="([^"]+)"/')
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .hide(model.VariableHide.HIDE_VARIABLE)
    )


def shown_nodes(scope: Scope, urgent: str, *metrics: str) -> builder.QueryVariable:
    """Choose the nodes whose history is read: by `urgent`, alerts, processes, then `metrics`."""
    now = (urgent, scope("ALERTS", 'origin="gpumem"'), scope(MEMORY))
    scores = ranked(*now, *(in_range(scope(metric)) for metric in metrics))
    nodes = f"bottomk({MOST_NODES}, min by (instance) ({scores}))"
    return hidden_list("nodes", "instance", nodes)


def row_link(title: str, uid: str, *columns: str, keep: Sequence[str] = ()) -> model.DashboardLink:
    """Return a link that sets filters from a row's columns, keeps some, and opens the rest."""

    def parameter(name: str) -> str:
        if name in columns:
            return f"var-{name}=${{__data.fields.{name}:percentencode}}"
        return f"${{{name}:queryparam}}" if name in keep else f"var-{name}={ALL}"

    query = "&".join(map(parameter, FILTERS[uid]))
    url = f"/d/{uid}?${{datasource:queryparam}}&{query}&${{__url_time_range}}"
    return model.DashboardLink(title, url=url)


def _one_node(uid: str) -> builder.QueryVariable:
    """Return the first chosen node, for the link to the GPU dashboard, which takes only one."""
    nodes = SHOWN_NODES if uid in (PROCESS, JOB) else chosen("instance")
    return variable("one_node", f"label_values({nodes('gpumem_up')}, instance)").hide(
        model.VariableHide.HIDE_VARIABLE
    )


def _page_link(source: str, target: str) -> builder.DashboardLink:
    shared = [name for name in FILTERS[source] if name in FILTERS[target] and target != GPU]
    query = "&".join(f"${{{name}:queryparam}}" for name in ("datasource", *shared))
    if target == GPU:
        query += "&var-instance=${one_node:percentencode}"
    return (
        builder.DashboardLink(_TITLES[target])
        .type(model.DashboardLinkType.LINK)
        .icon("dashboard")
        .url(f"/d/{target}?{query}")
        .keep_time(True)
    )


class Annotation(model.AnnotationQuery):
    """An annotation with the Prometheus data source's own fields, which the SDK lacks."""

    def __init__(
        self, name: str, colour: str, expr: str, title: str, text: str, value_is_time: bool = False
    ) -> None:
        super().__init__(name, DATASOURCE, icon_color=colour, expr=expr)
        self._fields = {
            "step": "60s",
            "titleFormat": title,
            "textFormat": text,
            "useValueForTime": value_is_time,
        }

    def to_json(self) -> dict[str, object]:
        return {**super().to_json(), **self._fields}


def page(
    uid: str,
    question: str,
    variables: Sequence[builder.QueryVariable],
    panels: Sequence[Builder[model.Panel]],
    annotations: Sequence[Annotation] = (),
    since: str = "now-6h",
    refresh: str = "1m",
) -> model.Dashboard:
    draft = (
        builder.Dashboard(f"GPU memory / {_TITLES[uid]}: {question}")
        .uid(uid)
        .description(
            f"{question[0].upper()}{question[1:]} Needs gpumem-exporter and its recording rules."
        )
        .tags(["gpumem"])
        .time(since, "now")
        .refresh(refresh)
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .links([_page_link(uid, other) for other in _TITLES if other != uid])
        .with_variable(
            builder.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
    )
    for choice in variables:
        draft.with_variable(choice)
    if uid != GPU:
        draft.with_variable(_one_node(uid))
    for number, panel in enumerate(panels, 1):
        panel.build().id_val = number
        draft.with_panel(panel)
    dashboard = draft.build()
    dashboard.annotations = model.AnnotationContainer(list(annotations))
    dashboard.schema_version = _GRAFANA_11_SCHEMA
    return dashboard
