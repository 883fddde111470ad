"""Gathers the evidence that a process is an orphan: it outlived its parent, container or job."""

import os
from itertools import pairwise
from typing import NamedTuple

from gpumem_exporter.model.snapshot import OrphanReason
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.host.table import CONTAINER_SUPERVISORS, Entry, ProcessTable

from .owners import Identity

# People start programs from these and walk away, so outliving one is normal.
_SHELLS = {"sh", "ash", "bash", "dash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "nu", "xonsh"}
_SHELLS |= {"busybox", "pwsh", "ipython", "ipykernel_launcher", "ipykernel"}
_LOGINS = {"su", "sudo", "runuser", "login", "sshd", "sshd-session", "mosh-server", "cron", "crond"}
_DETACHERS = {"nohup", "setsid", "tmux", "screen", "SCREEN", "atd", "systemd", "slurmstepd"}
# A parent that ends sooner than this after starting its child was only there to launch it.
_LAUNCH_SECONDS = 60
# One that gave its child a process group of its own may first wait for a model to load.
_DETACHED_LAUNCH_SECONDS = 600
# Launchers whose workers lead their own sessions, and yet are of no use without the launcher.
_NEVER_DETACH = ("torchrun", "pt_elastic")


class _Link(NamedTuple):
    """A process and a parent that we saw alive."""

    child: Entry
    parent: Entry
    child_needs_parent: bool  # the parent is a program, and not a shell or a login


class OrphanWatch:
    """Follows one process's reasons to be called an orphan, and how long each has held."""

    def __init__(self, host: Host, table: ProcessTable, grace_seconds: float) -> None:
        self._host, self._table, self._grace = host, table, grace_seconds
        self._ancestry: _Ancestry | None = None
        self.since: dict[OrphanReason, float] = {}
        self.abandoned = False
        self._proven: set[OrphanReason] = set()

    def restore(self, since: dict[OrphanReason, float], abandoned: bool) -> None:
        """Take over what was seen before a restart. What had ended by then can't come back."""
        self.since, self.abandoned = since, abandoned
        self._proven = since.keys() & {"pod_deleted", "container_gone", "parent_died", "job_ended"}

    def update(
        self,
        live: Entry | None,
        identity: Identity | None,
        is_dead: bool,
        job_running: bool | None,
        now: float,
    ) -> tuple[OrphanReason | None, bool]:
        """Return the first reason that has outlasted the grace time, and `Process.abandoned`.

        `live` is the process's entry, or None if the process could not be read in this round.
        """
        if live and not self._ancestry:
            self._ancestry = _Ancestry(self._host, self._table, live, self._grace)
        ancestry = self._ancestry if live else None
        if job_running:  # a job that was requeued has the same ID
            self._proven.discard("job_ended")
        was_abandoned = self.abandoned and "parent_died" in self._proven
        self.abandoned = abandoned = was_abandoned or bool(ancestry and ancestry.is_abandoned())
        container = identity and identity.info.container_id
        # A service may well have detached itself on purpose.
        in_service = bool(identity and identity.info.systemd_unit.endswith(".service"))
        evidence: dict[OrphanReason, object] = {
            "owner_dead": is_dead,
            "zombie": live and live.stat.state == "Z",
            "pod_deleted": identity and identity.pod_is_gone,
            "job_ended": job_running is False,
            "container_gone": ancestry and container and ancestry.container_is_gone(container),
            "parent_died": abandoned
            or (ancestry and ancestry.lost_a_parent(only_if_seen=in_service)),
        }
        self.since = {
            reason: self.since.get(reason, now)
            for reason, holds in evidence.items()
            if holds or reason in self._proven
        }
        lasting = (reason for reason, since in self.since.items() if now - since >= self._grace)
        reason = next(lasting, None)
        return reason, abandoned and reason == "parent_died"


class _Ancestry:
    """A process's ancestors, as they were when the process was first seen on a GPU."""

    def __init__(self, host: Host, table: ProcessTable, entry: Entry, grace: float) -> None:
        self._host, self._table, self._entry = host, table, entry
        self._launch_seconds = min(_LAUNCH_SECONDS, grace)
        line = [entry, *table.ancestors(entry)]
        in_session = [member for member in self._session() if not member.adopted_by]
        pairs = [pair for pair in pairwise(line) if pair[0] in in_session]
        commands = host.command_lines({member.pid for pair in pairs for member in pair})
        self._links = {
            child.key: _Link(child, parent, _needs(child, parent, commands))
            for child, parent in pairs
        }
        # The container's first process, and the runtime's process above it.
        self._container = next((pair for pair in pairwise(line) if _supervises(pair[1])), None)

    def is_abandoned(self) -> bool:
        """Return whether a program that it belonged to, other than a shell, was seen to die."""
        for child, parent, child_needs_parent in self._links.values():
            if not (child.adopted_by and child_needs_parent and self._table.get(child.key)):
                continue
            may_have_detached = child.stat.group == child.pid
            may_have_detached &= not parent.stat.command.startswith(_NEVER_DETACH)
            launch_seconds = _DETACHED_LAUNCH_SECONDS if may_have_detached else self._launch_seconds
            if child.adopted_by - child.stat.started >= launch_seconds and not self._under_nohup(
                child
            ):
                return True
        return False

    def lost_a_parent(self, only_if_seen: bool) -> bool:
        """Return whether it lost any parent without plainly detaching, which is weaker evidence.

        With `only_if_seen`, only a parent that we saw alive counts.
        """
        for member in self._session():
            # A launcher that detached before it started this process, as Ray's does, is no loss.
            if not member.adopted_by or member.adopted_by < self._entry.stat.started:
                continue
            has_detached = member.stat.session == member.pid or self._under_nohup(member)
            if not has_detached and (member.stat.parent != member.first_parent or not only_if_seen):
                return True
        return False

    def container_is_gone(self, container_id: str) -> bool:
        """Return whether the container's first process and all its supervisors have ended."""
        if not self._container or any(self._table.get(member.key) for member in self._container):
            return False
        # `podman exec` has a supervisor of its own, which ends while the container goes on.
        entries = self._table.entries
        supervisors = {pid for pid, entry in entries.items() if _supervises(entry)}
        supervised = [pid for pid, entry in entries.items() if entry.stat.parent in supervisors]
        found = self._host.credentials(supervised)
        # An unread one may be this container's, unless it has just ended, as health checks do.
        unread = set(supervised) - found.keys()
        ended = {pid for pid, stat in self._host.stats(unread).items() if stat is None}
        return unread == ended and all(
            each.placement.container_id != container_id for each in found.values()
        )

    def _session(self) -> list[Entry]:
        """Return the process and its ancestors in its session. Any of them may lose a parent."""
        members = []
        for member in (self._entry, *self._table.ancestors(self._entry)):
            if member.stat.command == "slurmstepd":  # daemonises itself
                break
            members.append(member)
            if member.stat.session in (0, member.pid):
                break
        return members

    def _under_nohup(self, member: Entry) -> bool:
        """Return whether this process itself was started with nohup.

        Children inherit an ignored SIGHUP, so it must differ from its parent, or be a shell's job.
        """
        link, stat = self._links.get(member.key), member.stat
        began_here = not link.parent.stat.ignores_hangup if link else stat.group == member.pid
        return stat.ignores_hangup and began_here


def _supervises(entry: Entry) -> bool:
    return entry.stat.command.startswith(CONTAINER_SUPERVISORS)


def _needs(child: Entry, parent: Entry, commands: dict[int, str]) -> bool:
    """Return whether the parent is a program that its child is not meant to outlive."""
    if not (command := commands.get(parent.pid)):
        return False
    # A server that starts itself anew, as gunicorn does to upgrade, hands over and ends.
    if command == commands.get(child.pid) and not child.stat.forked_only:
        return False
    # The kernel names a shell after the script that it runs, so its first word counts too.
    words = command.split()
    names = [parent.stat.command, words[0], *(words[2:3] if words[1:2] == ["-m"] else ())]
    names = [os.path.basename(name).lstrip("-").partition(":")[0] for name in names]
    return (_SHELLS | _LOGINS | _DETACHERS).isdisjoint(names)
