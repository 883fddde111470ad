"""The sentences that alerts take from the node, in the labels `_subject`, `_action`, `_detail`.

Each change of a label is a new series, so no sentence has a figure that moves. The rules replace
{node} with their name for the node.
"""

from collections.abc import Iterator, Mapping, Sequence

from gpumem_exporter.analysis.findings.states import ProcessStanding
from gpumem_exporter.analysis.fixes import CGROUP_ADVICE, CGROUP_NAMES
from gpumem_exporter.analysis.verdicts.advice import Advice, advise_for_cgroup, who_command
from gpumem_exporter.analysis.verdicts.wording import (
    OUTSIDE_POOLS,
    describe_again,
    describe_earlier,
    name_process,
    ordinal,
)
from gpumem_exporter.model.growth import Recurrence
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    Death,
    Leak,
    OrphanReason,
    Owner,
    Process,
    Snapshot,
    short_container_id,
)
from gpumem_exporter.model.units import size

MAX_LENGTH = 1000
_MAX_ADVICE_LENGTH = 600  # a command is never cut: `kill 1234` would become `kill 12`
_SHOWN_NEIGHBOURS = 3
# Programs that keep no work in memory.
_SERVERS = ("vllm", "VLLM::", "sglang", "tritonserver", "uvicorn", "gunicorn", "ollama")
_TURN_ON_THE_PROBE = (
    "turn on the probe in the job, and confirmHolders in the chart, so that the exporter may "
    "read it."
)
_LEAKS_OF_GROUPS = {
    "workers": "workers are piling up",
    "device": "an unknown process is leaking",
    "cgroup": "its processes are leaking host RAM",
}
_ORPHANS: dict[OrphanReason, str] = {
    "owner_dead": "It is dead, but a process that it forked keeps its memory.",
    "zombie": "Its main thread has exited, but other threads or children keep its memory.",
    "pod_deleted": "Its pod was deleted, but it is still there.",
    "job_ended": "Its job has ended, but it is still there.",
    "container_gone": "Its container is gone, but it is still there.",
    "parent_died": "The program that started it died, or it lost its shell and has been idle for "
    "an hour.",
}


def subject(owner: Owner) -> str:
    """Return what a notification leads with, such as "Job 77 of ann"."""
    of_user = f" of {owner.user}" if owner.user else ""
    if owner.job_id:
        return f"Job {owner.job_id}{of_user}"
    if not (owner.workload or owner.pod):
        return f"User {owner.user}" if owner.user else ""
    kind = "Workload" if owner.workload else "Pod"
    # A bare uid says nothing about a pod.
    named = "" if owner.user.isdecimal() or owner.user == "root" else of_user
    return f"{kind} {owner.namespace}/{owner.workload or owner.pod}{named}"


def process_subject(owner: Owner, program: str, container_id: str) -> str:
    """Return the subject of an alert about one process: "Job 77 of ann: train.py (PID 7)"."""
    names = ["PID other" if owner.pid == OTHER_PID else f"PID {owner.pid}"]
    if container_id and not owner.pod:
        names.append(f"container {short_container_id(container_id)}")
    return _after_subject(owner, f"{program or owner.command or 'a process'} ({', '.join(names)})")


def leak_subject(leak: Leak) -> str:
    """Return a leak's summary, up to where it is: "Job 77 of ann: workers are piling up"."""
    owner, program, container_id, _ = leak.tenant
    if leak.kind in _LEAKS_OF_GROUPS:
        text = _LEAKS_OF_GROUPS[leak.kind]
        return _after_subject(owner, text if subject(owner) else text.capitalize())
    leaking = "is leaking host RAM" if leak.kind == "host" else "is leaking"
    return f"{process_subject(owner, program, container_id)} {leaking}"


def _after_subject(owner: Owner, text: str) -> str:
    return ": ".join(filter(None, (subject(owner), text)))


def leak_action(leak: Leak, advice: Advice | None, snapshot: Snapshot) -> str:
    run, process = _run_who(snapshot), snapshot.processes.get(leak.tenant.owner.pid)
    if leak.kind == "workers":
        return f"{run} to list them, and have the owner stop what starts them."
    if leak.kind == "device":
        return (
            f"{run}. The driver charges this memory to no process that can be seen: look for "
            "managed memory, or at who has the GPU open."
        )
    if leak.kind == "cgroup" and process:
        advice = advise_for_cgroup(process, snapshot.location)
        process = process._replace(container_pid=None)
    look = _run_inspect(process) if process and leak.kind == "gpu" and not leak.retainer else ""
    if _keeps_no_work(leak):
        return f"{run}. {look}{_remedy('To free the memory:', advice, process)}"
    end = _remedy("Then end it:", advice, process)
    return f"{run}, and have the owner save their work. {look}{end}"


def leak_detail(leak: Leak, largest: Mapping[Card, list[int]], snapshot: Snapshot) -> str:
    return " ".join(
        filter(None, (*_leak_course(leak), _leak_surroundings(leak, largest, snapshot)))
    )


def _leak_course(leak: Leak) -> Iterator[str]:
    if leak.is_at_limit:
        yield "It has reached its limit, and is out of memory until it gives some back."
        yield _again(leak.recurrence)
        return
    if leak.spike_bytes:
        yield f"The time left allows for a spike of {size(leak.spike_bytes)}, as was seen before."
    if earlier := leak.recurrence:
        yield f"Its workload ran out of memory {describe_earlier(earlier)}."
        yield f"This would be the {ordinal(earlier.times + 1)} time."


def _again(recurrence: Recurrence | None) -> str:
    again = describe_again(recurrence)
    return again and f"For its workload, this is {again}."


def _leak_surroundings(leak: Leak, largest: Mapping[Card, list[int]], snapshot: Snapshot) -> str:
    process = snapshot.processes.get(leak.tenant.owner.pid)
    if leak.kind != "gpu":
        part, limit = leak.grows_in, process.host_limit_bytes if process and not leak.card else None
        grows = f"It grows in {CGROUP_NAMES[part]}. {CGROUP_ADVICE[part]}" if part else ""
        bound = f"Its container, job or unit has a limit of {size(limit)}." if limit else ""
        return f"{grows} {bound}".strip()
    sentences = [f"Kept by {leak.retainer}. {leak.fix}"] if leak.retainer else []
    if site := leak.site or (OUTSIDE_POOLS if leak.is_outside_pools else ""):
        sentences.append(f"Where: {site}.")
    elif snapshot.probes_denied:
        sentences.append(f"To see the line, {_TURN_ON_THE_PROBE}")
    if neighbours := _neighbours(leak, largest, snapshot):
        sentences.append(f"These can fail with it: {'; '.join(neighbours)}.")
    return " ".join(sentences)


def headroom_action(snapshot: Snapshot) -> str:
    return f"{_run_who(snapshot)}. Have the owner cap the pool, or move to a larger GPU."


def ratchet_action(snapshot: Snapshot) -> str:
    return f"{_run_who(snapshot)}. Have the owner free what each step leaves behind, or restart it."


def holder_action(standing: ProcessStanding, advice: Advice | None, snapshot: Snapshot) -> str:
    ask = "" if standing.state == "orphaned" else ", and ask the owner"
    resume = " They can resume it." if standing.state == "stopped" else ""
    remedy = _remedy("To free the memory:", advice, standing.process)
    return f"{_run_who(snapshot)}{ask}.{resume} {remedy}"


def holder_detail(standing: ProcessStanding) -> str:
    reason = standing.process.orphan_reason
    return _ORPHANS[reason] if reason and standing.state == "orphaned" else ""


def unattributed_action(snapshot: Snapshot) -> str:
    return f"{_run_who(snapshot)} to see who is on the GPU, or has it open."


def unused_detail(cards: Sequence[Card]) -> str:
    names = (f"{'a MIG instance of ' if card.is_instance else ''}GPU {card.gpu}" for card in cards)
    return ", ".join(names)


def death_detail(death: Death, snapshot: Snapshot) -> str:
    if death.split:
        return f"Filled by: {death.split}."
    could_be_sure = snapshot.probes_denied and death.card and not death.certain
    hint = f"To be sure next time, {_TURN_ON_THE_PROBE}" if could_be_sure else ""
    return " ".join(filter(None, (_again(death.recurrence), hint)))


def _run_who(snapshot: Snapshot) -> str:
    command = who_command(snapshot.location)
    return f"Run `{command}`" if command else "Run `gpumem-exporter who` on {node}"


def _run_inspect(process: Process) -> str:
    """Return the step that must come before a restart, which destroys the evidence."""
    started = f" --started {process.start_time:.0f}" if process.start_time else ""
    command = f"gpumem-exporter inspect {process.owner.pid}{started}"
    return f"While it runs, `{command}` as root on {{node}} names a Python variable that leaks. "


def _remedy(lead_in: str, advice: Advice | None, process: Process | None) -> str:
    if not (advice and process) or len(advice.hint + advice.command) > _MAX_ADVICE_LENGTH:
        return "It says what would free the memory."
    words = [advice.hint or lead_in]
    if advice.command:
        words.append(f"`{advice.command}` on {{node}}" if advice.on_node else f"`{advice.command}`")
    if process.container_pid:
        words.append(f"(it is PID {process.container_pid} in its container)")
    return " ".join(words)


def _keeps_no_work(leak: Leak) -> bool:
    owner = leak.tenant.owner
    # A ReplicaSet's pods are named after the Deployment, a hash of its template, and a suffix.
    suffixes = owner.pod.removeprefix(f"{owner.workload}-").split("-")
    in_a_deployment = bool(owner.workload) and len(suffixes) == 2 and len(suffixes[0]) >= 8
    names = (owner.command, leak.tenant.program)
    return in_a_deployment or any(name.startswith(_SERVERS) for name in names)


def largest_pids(snapshot: Snapshot) -> dict[Card, list[int]]:
    """Return enough of each device's largest processes to name any one's neighbours."""
    largest = {}
    for device in snapshot.devices:
        # By order of magnitude, or processes of about one size would keep swapping places.
        ranked = sorted(
            (-holding.used_bytes.bit_length(), holding.pid)
            for holding in device.holdings or ()
            if holding.used_bytes and holding.pid != OTHER_PID
        )
        largest[device.card] = [pid for _, pid in ranked[: _SHOWN_NEIGHBOURS + 1]]
    return largest


def _neighbours(leak: Leak, largest: Mapping[Card, list[int]], snapshot: Snapshot) -> list[str]:
    on_its_gpu = largest.get(leak.card, []) if leak.card else []
    others = [pid for pid in on_its_gpu if pid != leak.tenant.owner.pid]
    pids = sorted(others[:_SHOWN_NEIGHBOURS])
    processes = (snapshot.processes[pid] for pid in pids)
    return [name_process(process.owner, process.name) for process in processes]
