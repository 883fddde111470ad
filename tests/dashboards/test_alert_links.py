"""Each alert's link, as Prometheus writes it, opens on its cause, its owner and its action."""

import re
from typing import NamedTuple

import pytest

from tests.dashboards import history
from tests.dashboards.fleets import TROUBLE_SEEN
from tests.dashboards.grafana import Cell, View


class Case(NamedTuple):
    """Texts that the first screen must have, for every alert of that name at that minute."""

    cause: str
    action: str
    fleet: str = "troubled"
    minute: int = TROUBLE_SEEN
    # For an alert about a GPU: a pattern for who was on it.
    was_there: str = ""
    # For an alert that fires about host RAM as well as about a GPU: the action in that case.
    host_action: str = ""
    # For an alert about the settings alone: every node is well and watched, and may be shown so.
    is_healthy: bool = False


XID_LOG = "sudo dmesg -T | grep Xid"
SAVE, FREE = "save their work", "gpumem-exporter who"
CASES = {
    "GPUMemoryLeak": Case("Leaking GPU memory", FREE, "mixed", 30),
    "HostMemoryLeak": Case("Leaking host RAM", FREE, "mixed", 30),
    "GPUMemoryLeakWorkers": Case("Workers are piling up", "stop what starts them"),
    "GPUMemoryLeakSlow": Case("Leaking GPU memory", SAVE),
    "HostMemoryLeakSlow": Case("Leaking host RAM", SAVE),
    "GPUMemoryLeakWorkersSlow": Case("Workers are piling up", "stop what starts them"),
    "GPUMemoryHeadroomLow": Case("little memory is free", "cap the pool"),
    "GPUOutOfMemory": Case(
        "Ran out of memory: a leak", "recent_results", "mixed", 110, host_action="a list or cache"
    ),
    "GPUOrphanedProcess": Case(
        "Orphaned: (dead|its job has ended)", "To free the memory", "mixed", 30
    ),
    "GPUStoppedHolder": Case("Stopped", "resume it", "mixed", 30),
    "GPUIdleHolder": Case("Idle for over an hour", "ask the owner", "mixed", 160),
    "GPUIdleJob": Case("Small idle processes", "kill 610"),
    "GPUMemoryUnattributed": Case("charged to no process", "gpumem-exporter who"),
    "GPUAllocatedUnused": Case("GPUs that it does not use", "request fewer GPUs", "mixed", 30),
    "GPUJobStalled": Case("Looks stalled", "restart the whole job", "mixed", 110),
    "GPUOutsideAllocation": Case("not given", "kill 702"),
    "GPUXidApplicationFault": Case("Xid 31: an application fault", XID_LOG, "mixed", 30, "22002"),
    "GPUXidHardwareFault": Case("Xid (48|79): a hardware fault", XID_LOG, was_there="703|80001"),
    "GPUXidOther": Case("Xid 94", XID_LOG, was_there="703"),
    "GPULost": Case("The GPU is lost", "Keep new work off", was_there="80001"),
    "GPUDriverUnreachable": Case("Can't reach the driver", "nvidia-smi"),
    "GPUMemExporterDown": Case("The exporter is down", "journalctl"),
    "GPUMemExporterBlind": Case("Blind", "hostPID"),
    "GPUMemExporterOutdated": Case("too old", "Upgrade the exporter"),
    "GPUMemRulesIncomplete": Case("no thresholds", "policy.rules.yaml", "no policy"),
    "GPUMemThresholdUnknown": Case("misspelt", "settings.rules.yaml", "misspelt", is_healthy=True),
    "GPUAllocationsUnreadable": Case("Can't read who was given", "gpumem-exporter who"),
}


def test_every_shipped_alert_has_a_case():
    assert sorted(CASES) == history.ALERT_NAMES


def is_about(row, labels):
    place = {"GPU": labels.get("gpu"), "Node": labels.get("instance")}
    return (
        all(row[name].text == text for name, text in place.items() if text and name in row)
        and row["Process"].text.startswith(labels.get("pid", "-"))
        and all(
            labels.get(name, "") in row["Owner"].text
            for name in ("user", "namespace", "pod", "job_id", "job_name")
        )
    )


def cells(screen):
    for title, panel in screen.items():
        rows = [{title: panel}] if isinstance(panel, Cell) else panel
        yield from ((title, cell) for row in rows for cell in row.values())


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_the_first_screen_says_what_is_wrong_whose_it_is_and_what_to_do(histories, servers, name):
    case = CASES[name]
    fired = history.fired(histories(case.fleet)[0], case.minute)
    alerts = [(labels, texts) for labels, texts in fired if labels["alertname"] == name]
    assert alerts, "it does not fire in this history"
    for labels, annotations in alerts:
        view = View.of_link(servers(case.fleet), annotations["dashboard"], case.minute)
        screen = view.first_screen()
        wrong = screen["What is wrong"]
        (row,) = (
            r for r in wrong if re.search(case.cause, r["Problem"].text) and is_about(r, labels)
        )
        assert row["Alert"].text == {"critical": "Page", "warning": "Ticket"}[labels["severity"]]

        about = labels.get("pid", "")
        # Fleet gives its first screen to the list of alerts.
        to_do = (view if view.dashboard["uid"] == "gpumem-fleet" else screen)["What to do"]
        steps = [row["Next step"].text for row in to_do if row["For"].text.startswith(about)]
        freeing = re.findall(r"`((?:kill|kubectl|scancel) .*?)`", annotations["action"])
        action = case.host_action if case.host_action and "gpu" not in labels else case.action
        assert any(all(text in step for text in (action, *freeing)) for step in steps), steps
        assert not any("{node}" in step for step in steps)
        if case.was_there:
            assert re.search(f"just before: PID ({case.was_there})", " ".join(steps))
        green = {title for title, cell in cells(screen) if cell.colour == "green"}
        # Xids are counted without the rules.
        assert "Not watched" in green if case.is_healthy else green <= {"Xids"}
