"""What surrounds the panels: variables, annotations and links between dashboards."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard as builder
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from .promql import ALL

DATASOURCE = model.DataSourceRef("prometheus", "${datasource}")
FLEET, GPU, PROCESS, WASTE = (f"gpumem-{name}" for name in ("fleet", "gpu", "process", "waste"))
_TITLES = {FLEET: "Fleet", GPU: "Node and GPU", PROCESS: "Job or process", WASTE: "Waste"}
_FILTERS = {
    FLEET: ("instance", "namespace", "user"),
    GPU: ("instance", "gpu_uuid"),
    PROCESS: ("namespace", "user", "workload", "job_id", "instance", "pid"),
    WASTE: ("instance", "namespace", "user"),
}
_LABELS = {"instance": "Node", "gpu_uuid": "GPU", "job_id": "Job", "pid": "PID"}
_GRAFANA_11_SCHEMA = 39


def variable(name: str, query: str) -> builder.QueryVariable:
    """Its options follow the time range, so that a dead process can still be chosen."""
    return (
        builder.QueryVariable(name)
        .label(_LABELS.get(name, name.replace("_", " ").capitalize()))
        .datasource(DATASOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def _all_at_first(choice: builder.QueryVariable) -> builder.QueryVariable:
    return choice.multi(True).include_all(True).current(model.VariableOption(True, ALL, "$__all"))


def label_filter(name: str, selector: str = "", query: str = "") -> builder.QueryVariable:
    """Its "All" also matches series that lack the label."""
    query = query or f"label_values({selector}, {name})"
    return _all_at_first(variable(name, query)).all_value(".*")


def hidden_list(name: str, query: str) -> builder.QueryVariable:
    """Stands for all that the query finds, and for nothing else."""
    return _all_at_first(variable(name, query)).hide(model.VariableHide.HIDE_VARIABLE)


def row_link(title: str, uid: str, keep: Sequence[str] = (), **columns: str) -> model.DashboardLink:
    """Sets variables from a row's columns, keeps some as they are, and opens the rest."""

    def parameter(name: str) -> str:
        if name in columns:
            return f"var-{name}=${{__data.fields.{columns[name]}:percentencode}}"
        return f"${{{name}:queryparam}}" if name in keep else f"var-{name}={ALL}"

    query = "&".join(map(parameter, _FILTERS[uid]))
    url = f"/d/{uid}?${{datasource:queryparam}}&{query}&${{__url_time_range}}"
    return model.DashboardLink(title, url=url)


def _page_link(source: str, target: str) -> builder.DashboardLink:
    # The GPU dashboard shows one node, and can't take several or all.
    shared = [name for name in _FILTERS[source] if name in _FILTERS[target] and target != GPU]
    query = "&".join(f"${{{name}:queryparam}}" for name in ("datasource", *shared))
    return (
        builder.DashboardLink(_TITLES[target])
        .type(model.DashboardLinkType.LINK)
        .icon("dashboard")
        .url(f"/d/{target}?{query}")
        .keep_time(True)
    )


class Annotation(model.AnnotationQuery):
    """The SDK lacks the fields that the Prometheus data source reads."""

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
        .description(f"{question.capitalize()} Needs gpumem-exporter and its recording rules.")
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
    for number, panel in enumerate(panels, 1):
        panel.build().id_val = number
        draft.with_panel(panel)
    dashboard = draft.build()
    dashboard.annotations = model.AnnotationContainer(list(annotations))
    dashboard.schema_version = _GRAFANA_11_SCHEMA
    return dashboard
