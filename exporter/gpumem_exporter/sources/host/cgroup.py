"""Reads /proc/PID/cgroup by the shape of each path segment.

No prefix is relied on: cgroup drivers differ, and a private cgroup namespace hides the top.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

_UID = r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32}"
_POD = re.compile(rf"(?:.*-)?pod({_UID})(?:\.slice)?")
_CONTAINER = re.compile(r"(?:([a-z][a-z_-]*)[-_])?([0-9a-f]{64})(?:\.scope)?")
_RUNTIMES = {
    "docker": "docker",
    "cri-containerd": "containerd",
    "containerd": "containerd",
    "nerdctl": "containerd",
    "crio": "cri-o",
    "libpod": "podman",
}
_RUNTIME = re.compile(rf"({'|'.join(_RUNTIMES)})(?:[-_](?:conmon|payload|parent))?")
_USER = re.compile(r"user-([0-9]{1,10})\.slice|user@([0-9]{1,10})\.service|uid_([0-9]{1,10})")
_SLURM_ROOT = re.compile(r"slurm(?:_.+)?|(?:.+_)?slurmstepd(?:_.+)?\.scope|\.\.|uid_[0-9]+")
_SLURM_JOB = re.compile(r"job_([0-9]+)|(s[0-9A-HJKMNP-TV-Z]{13})")
_PBS_ID = r"[0-9]+(?:\[[0-9]*\])?(?:\.[\w.-]+?)?"
_PBS_JOB = re.compile(rf"(?:pbs\w*-)?({_PBS_ID})(\.orphan)?(?:\.slice)?")
_PBS_ROOT = re.compile(r"pbs\w*(?:\.service|\.slice)?|torque")
_LSF_JOB = re.compile(r"job\.([0-9]+(?:\[[0-9]+\])?)(?:\..*)?")
_SYSTEMD_ESCAPE = re.compile(r"\\x([0-7][0-9a-f])")


class Placement(NamedTuple):
    """The pod, container, job, user and systemd unit that a process's cgroup shows."""

    pod_uid: str = ""
    pod_is_nested: bool = False  # in a container, so perhaps of another cluster, as with kind
    container_id: str = ""
    runtime: str = ""
    scheduler: str = ""
    job_id: str = ""
    job_ended: bool = False  # PBS renames the groups that it could not remove
    sluid: str = ""  # newer Slurm names a job's cgroup by this unique ID, not by its number
    slurm_step: str = ""
    uid: int | None = None
    systemd_unit: str = ""
    memory_cgroup: str = ""  # relative to the cgroup mount

    @property
    def container_or_pod(self) -> str:
        return self.container_id or self.pod_uid

    @property
    def pod_or_container(self) -> str:
        return self.pod_uid or self.container_id


def parse_cgroup(text: str) -> Placement:
    paths: dict[str, str] = {}
    for line in text.split("\n"):
        fields = line.removesuffix("\r").removesuffix(" (deleted)").split(":", 2)
        if len(fields) == 3:
            paths[fields[1]] = fields[2]
    # Controllers can disagree, as when Slurm manages only the freezer: the most telling one wins.
    best = max(map(_parse_path, dict.fromkeys(paths.values())), key=_detail, default=Placement())
    v1_memory = next((p for names, p in paths.items() if "memory" in names.split(",")), None)
    if v1_memory is not None:
        return best._replace(memory_cgroup="memory" + v1_memory)
    return best._replace(memory_cgroup="." + paths[""] if "" in paths else "")


@lru_cache(maxsize=4096)
def whole_cgroup(place: Placement) -> str:
    """Return the memory cgroup of a process's whole job or container, or "" if it has none."""
    wanted = (place.container_id, place.job_id, place.sluid)
    segments = place.memory_cgroup.split("/") if any(wanted) else []
    for end in range(2, len(segments) + 1):
        found = _parse_path("/".join(segments[1:end]))
        if (found.container_id, found.job_id, found.sluid) == wanted:
            return "/".join(segments[:end])
    return ""


def _detail(place: Placement) -> tuple[bool | int, ...]:
    facts = (place.pod_uid, place.job_id or place.sluid, place.container_id, place.scheduler)
    more = (place.slurm_step, place.runtime, place.systemd_unit, place.uid is not None)
    return (*map(bool, (*facts, *more)), not place.systemd_unit.startswith("user@"))


def _parse_path(path: str) -> Placement:
    # containerd can join slice, runtime and ID with colons.
    segments = [segment for segment in re.split("[/:]", path) if segment]
    job = _job(segments)
    found = _container(segments) | job
    for segment in segments:
        if _CONTAINER.fullmatch(segment):
            break  # below it are the container's own users
        if user := _USER.fullmatch(segment):
            found.setdefault("uid", int(user[user.lastindex or 0]))
    if not (job or found.get("pod_uid") or found.get("container_id")):
        units = [segment for segment in segments if segment.endswith((".service", ".scope"))]
        found["systemd_unit"] = units[-1] if units else ""
    return Placement(**found)


def _container(segments: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for segment in segments:
        if pod := _POD.fullmatch(segment):
            if "pod_uid" in found and "container_id" in found:
                break  # a cluster inside a pod; this node's API knows the outer one
            nested = "container_id" in found
            found = {"pod_uid": pod[1].replace("_", "-"), "pod_is_nested": nested}
        elif "container_id" in found:
            continue  # below the container that the node knows, as with Docker in a pod
        elif container := _CONTAINER.fullmatch(segment):
            found["container_id"] = container[2]
            segment = container[1] or ""
        if "runtime" not in found and (runtime := _RUNTIME.fullmatch(segment)):
            found["runtime"] = _RUNTIMES[runtime[1]]
    return found


def _job(segments: list[str]) -> dict[str, Any]:
    for at, segment in enumerate(segments):
        above, below = segments[:at], segments[at + 1 :]
        # Users name the groups below their own systemd, so nothing there can claim a job.
        if segment.startswith("user@"):
            break
        if slurm := _SLURM_JOB.fullmatch(segment):
            step = below[0].removeprefix("step_") if below and below[0].startswith("step_") else ""
            if step or (above and _SLURM_ROOT.fullmatch(above[-1])):
                job_id, sluid = slurm.groups("")
                return {"scheduler": "slurm", "job_id": job_id, "sluid": sluid, "slurm_step": step}
        if any(map(_PBS_ROOT.fullmatch, above)):
            unescaped = _SYSTEMD_ESCAPE.sub(lambda code: chr(int(code[1], 16)), segment)
            if pbs := _PBS_JOB.fullmatch(unescaped):
                job_id = re.sub(r"^([^.]+)\.[0-9]+$", r"\1", pbs[1])  # a counter, not a server
                return {"scheduler": "pbs", "job_id": job_id, "job_ended": bool(pbs[2])}
        if (lsf := _LSF_JOB.fullmatch(segment)) and any(name.startswith("lsf") for name in above):
            return {"scheduler": "lsf", "job_id": lsf[1]}
        if segment == "htcondor" and below:
            return {"scheduler": "htcondor"}
    return {}
