"""Columns that several tables share.

A column that shows several labels joins them with "|", and Grafana rewrites that text by the
first pattern that matches.
"""

from itertools import product

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import DashboardLink

from . import page, style
from .page import row_link
from .tables import Label, Number

_SOME, _ANY = r"([^|]+)", r"[^|]*"
# The patterns for "user|namespace|workload|pod|job_id|job_name". Each part is there or not, and
# has the same number of groups either way.
_USER = {_SOME: "$1", "()": ""}
_POD = {
    rf"{_SOME}\|(?:{_ANY}\|{_SOME}|{_SOME}\|)": "$2/$3$4",
    rf"{_SOME}\|\|()()": "$2",
    r"\|\|()()()": "",
}
_JOB = {rf"{_SOME}\|(.*)": "job $5 $6", r"\|.*": ""}
_OWNER_PATTERNS = {
    rf"{user}\|{pod}\|{job}": ", ".join(filter(None, (_POD[pod], _JOB[job], _USER[user]))) or "-"
    for user, pod, job in product(_USER, _POD, _JOB)
}
_OWNER = ("user", "namespace", "workload", "job_id")

# As in the alerts, a node is named by its `node` label if it has one. Cloud names are long.
NODE = Label(
    "target",
    "Node",
    340,
    row_link("This node's GPUs", page.GPU, "instance"),
    "node, instance",
    {rf"\|?{_SOME}.*": "$1", r"\|": "-"},
)
GPU = Label("gpu", "GPU", 52, row_link("This GPU", page.GPU, "instance", "gpu_uuid"))
PROCESS = Label(
    "process",
    "Process",
    145,
    row_link("This process", page.PROCESS, "instance", "pid", *_OWNER),
    "pid, _program, command",
    {rf"{_SOME}\|\|?{_SOME}.*": "$1 $2", rf"{_SOME}\|\|": "$1", r"\|\|": "-"},
)
OWNER = Label(
    "owner",
    "Owner",
    link=row_link("Its GPUs, on all nodes", page.JOB, *_OWNER),
    sources="user, namespace, workload, pod, job_id, job_name",
    patterns=_OWNER_PATTERNS,
)
WORKLOAD = OWNER._replace(title="Workload or job")
WORKLOAD_LABELS = "user, namespace, workload, job_id, job_name"


def group(label: str, link: DashboardLink | None) -> Label:
    """Return the column that names each row of a sum by one label."""
    patterns = {r"\|": f"no {label}", r"(.*)\|": "$1"}
    return Label("name", label.title(), 0, link, f"{label}, name", patterns)


def time_left(seconds: str) -> Number:
    return Number("Time left", seconds, units.Seconds, 115, {0: style.OUT_OF_MEMORY})


def moment(title: str, seconds: str) -> Number:
    return Number(title, f"1000 * {seconds}", units.DateTimeFromNow, 125)


def state(title: str, codes: str, words: style.Words, missing: str = "-") -> Number:
    return Number(title, codes, "", 130, words, missing=missing)
