"""The table of GPUs: who was given each, and what became of it."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.table import Panel
from grafana_foundation_sdk.models import units

from . import columns, style
from .promql import ANYWHERE, MEMORY, OUTSIDE, STALLED, WATCHED, Scope, coded, in_range, ranked
from .subject import status_notes
from .tables import LIMIT, Label, Number, order, table

_DEVICE = "instance, gpu, gpu_uuid"
# These labels tell apart the owners that share a GPU.
_SHARE = "pod, job_id"


def gpu_table(title: str, given: str, used: str, nodes: Scope, place: Sequence[Label]) -> Panel:
    """Return a row for each GPU and owner, from the series of allocations and of processes."""

    def gauge(name: str) -> str:
        return nodes(f"gpumem_device_{name}")

    def wasted(state: str) -> tuple[style.Word, str]:
        return style.STATES[state], ANYWHERE("gpumem_waste_gpus", f'state="{state}"')

    waits, spins = (ANYWHERE(STALLED, each) for each in ('_alone="true"', '_role="spinning"'))
    uses, use_words = coded(
        (style.NOT_GIVEN, OUTSIDE),
        (("Waits", style.STALLED), waits),
        (("Spins", style.STALLED), spins),
        *map(wasted, ("unused", "orphaned", "stopped", "idle")),
        (("In use", style.PLAIN), nodes(MEMORY)),
    )
    uses = f"({uses})\nand on (instance) {nodes('gpumem_up')}"
    health, health_words = coded(
        (("Lost", style.URGENT), f"{gauge('up')} == 0"),
        (("Blind", style.URGENT), f"{gauge('blind')} == 1"),
        (("Watched", style.PLAIN), f"{gauge('up')} and on (instance) {WATCHED}"),
    )
    single_digit = nodes("gpumem_device_up", 'gpu=~"."')
    urgency = ranked(
        f"{gauge('up')} == 0 or {gauge('blind')} == 1",
        waits,
        nodes(STALLED),
        # Equal rows are sorted as text, which would put GPU 10 before GPU 2.
        in_range(single_digit),
        in_range(gauge("up")),
    )
    return table(
        title,
        f"Up to {LIMIT}, with a row for each owner of a GPU. Unused: given to this owner, who has "
        "no process there, or only an idle context; that needs allocations to be on. The figures "
        "are the whole GPU's, now.",
        _DEVICE,
        f"{used}\nor on ({_DEVICE}, {_SHARE}) {given}",
        (
            columns.state("State", uses, use_words, "No process seen")._replace(by=_SHARE),
            columns.state("Health", health, health_words, "Unknown")._replace(width=85),
            *place,
            columns.OWNER,
            Number("Used", gauge("memory_used_bytes")),
            Number("Free", gauge("memory_free_bytes")),
            Number("Busy", gauge("utilization_ratio"), units.PercentUnit, 65, decimals=0),
            Number("Power", gauge("power_watts"), units.Watt, 70, decimals=0),
            order(urgency),
        ),
        status_notes(("It has no GPU", style.PLAIN)),
        by=_SHARE,
    )
