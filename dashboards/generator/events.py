"""What happened at one moment: Xid errors and out-of-memory exits."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.table import Panel

from . import columns, style, wording
from .page import Annotation
from .promql import HOLDER, OUT_OF_MEMORY, WATCHED, Scope, happened, in_range
from .tables import LIMIT, UNWATCHED, Label, notes, table

XID_TIME = "gpumem_device_xid_last_timestamp_seconds"
_XID_CLASSES = {
    "application": "Application fault",
    "hardware": "Hardware fault",
    "other": "Program, driver or hardware",
}


def xid_table(gpus: Scope, nodes: Scope, place: Sequence[Label]) -> Panel:
    key = "instance, gpu_uuid, xid"
    findings = f"topk by ({key}) (1, {in_range(gpus('gpumem_finding_xid_timestamp_seconds'))})"
    answered = f"max_over_time({nodes('gpumem_up')}[$__range])"
    return table(
        "Xid errors",
        f"The {LIMIT} latest in this time range, one row for each GPU and error number. An "
        "application fault needs no reset of the GPU; a hardware fault does. An Xid without a "
        "cause only follows another, or is a test.",
        key,
        f"-{happened(gpus(XID_TIME))}",
        (
            columns.moment("Last", happened(gpus(XID_TIME))),
            *place,
            Label("xid", "Xid", 55),
            Label("_class", "Cause", 150, patterns=_XID_CLASSES, expr=findings),
            Label("_detail", "Who was there", expr=findings),
        ),
        notes(
            (f"{answered} == 1", ("None was reported in this time range", style.PLAIN)),
            (answered, ("Unknown: the driver does not answer", style.UNKNOWN)),
        ),
        height=5,
    )


def out_of_memory_table(owners: Scope, nodes: Scope) -> Panel:
    exits = happened(owners(OUT_OF_MEMORY))
    return table(
        "Out-of-memory exits",
        f"The {LIMIT} latest in this time range. Probably: nothing saw the allocation fail.",
        HOLDER,
        f"-topk by ({HOLDER}) (1, {exits})",
        (
            columns.moment("When", exits),
            Label(
                "problem", "Cause", 250, sources="certain, cause", patterns=wording.OUT_OF_MEMORY
            ),
            columns.NODE,
            columns.GPU,
            columns.PROCESS,
            columns.OWNER,
        ),
        notes(
            (nodes(WATCHED), ("None was seen in this time range", style.PLAIN)),
            (in_range(nodes("gpumem_up")), UNWATCHED),
        ),
        height=6,
    )


def xid_annotation(gpus: Scope, on_cards: str = "") -> Annotation:
    expr, text = f"1000 * {gpus(XID_TIME)}{on_cards}", "{{instance}} GPU {{gpu}}"
    return Annotation("Xid errors", style.URGENT, expr, "Xid {{xid}}", text, value_is_time=True)
