"""Feeds a RunHistory from the probes and from the driver, which can be slow and has its own thread.

Nothing that goes wrong here may end the command. It is noted in the history instead.
"""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache

from gpumem_exporter.analysis.account.history import (
    MAX_EXCERPTS,
    DeviceSample,
    HostSample,
    ProcessHistory,
    RunHistory,
)
from gpumem_exporter.analysis.native.failures import with_native_failure
from gpumem_exporter.analysis.oom.causes import Neighbour
from gpumem_exporter.config import DriverConfig
from gpumem_exporter.model.hardware import Failure
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.readings import Reading
from gpumem_exporter.model.source_code import Excerpt
from gpumem_exporter.plumbing.threads import try_start_thread
from gpumem_exporter.sources.host.limits import count_kernel_kills
from gpumem_exporter.sources.host.ram import RamReader
from gpumem_exporter.sources.native.reader import open_trace
from gpumem_exporter.sources.native.symbols import OWN_PROGRAM, Symbolizer
from gpumem_exporter.sources.nvml.client import WorkerDriver
from gpumem_exporter.sources.probe.reader import RecordReader, open_record
from gpumem_exporter.sources.source_code import read_excerpt

from .command_processes import ProcessTree, diagnose_missing_probe, neighbour_name
from .native_traces import TracedProcess

_DRIVER_SECONDS = 0.2
_PROBE_SECONDS = 0.1
_SYMBOLS_SECONDS = 20  # how long the account may wait for the names in a failure's stack
_MAX_UNNAMED = 64
_HOST_SECONDS = 0.25
_LONGEST_SEARCH_PAUSE = 1.0
_PROBE_START_SECONDS = 1.0  # a younger process may not have started its probe yet


@dataclass
class Member:
    """The state of watching one process of the command."""

    history: ProcessHistory
    program_started_at: float  # Unix time, to compare with the times of its source files
    last_news_at: float
    search_at: float
    reader: RecordReader | None = None
    record: Record | None = None  # the probe's own
    traced: TracedProcess | None = None
    read_trace_at: float = 0


class Watcher:
    """Starts watching at once. `root` is the command's PID, which must not be reaped yet."""

    def __init__(self, root: int, history: RunHistory) -> None:
        self._tree, self._history = ProcessTree(root), history
        self._members: dict[int, Member] = {}
        self._on_gpus: set[int] = set()
        self._neighbour_name = lru_cache(maxsize=1024)(neighbour_name)
        self._ram, self._read_ram_at = RamReader(), 0.0
        self._symbolizer = Symbolizer(OWN_PROGRAM)
        self._unnamed_failures: list[Member] = []  # of processes that have ended
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._start("run-probes", self._watch_probes)
        self._start("run-driver", self._watch_driver)

    def _start(self, name: str, watch: Callable[[], None]) -> None:
        def watch_and_note_errors() -> None:
            try:
                watch()
            except Exception as error:
                self._history.watch_problem = f"it failed with {error!r}"

        if thread := try_start_thread(name, watch_and_note_errors):
            self._threads.append(thread)
        else:
            self._history.watch_problem = (
                "it could not start a thread; raise the limit on tasks (`ulimit -u`) or memory"
            )

    def stop(self) -> None:
        """Take the last records, without waiting long for a stuck driver or process."""
        self._stopping.set()
        for thread in self._threads:
            thread.join(2)
        self._name_failures()

    def _name_failures(self) -> None:
        """Wait for symbols: a native program usually exits at once when an allocation fails."""
        deadline = time.monotonic() + _SYMBOLS_SECONDS
        for member in self._unnamed_failures:
            traced = member.traced
            while traced and traced.awaits_failures_names and time.monotonic() < deadline:
                traced.wait_for_names(deadline - time.monotonic())
                trace = traced.update(has_probe=bool(member.record))
                member.history.record = with_native_failure(member.record, trace)
            self._read_excerpts(member)

    def _watch_driver(self) -> None:
        with closing(WorkerDriver(DriverConfig())) as driver:
            while not self._stopping.is_set():
                reading = driver.read()
                driver.take_xids()
                samples = [] if isinstance(reading, Failure) else self._samples(reading)
                with self._lock:
                    if isinstance(reading, Failure) and not self._history.cards:
                        self._history.driver_problem = reading.message
                    elif samples and not self._stopping.is_set():
                        self._history.driver_problem = ""
                        self._history.add_samples(samples)
                if isinstance(reading, Failure) and reading.reason == "no_library":
                    return
                self._stopping.wait(_DRIVER_SECONDS)

    def _samples(self, reading: Reading) -> list[DeviceSample]:
        now, samples = time.monotonic(), []
        for device in reading.devices:
            holders = tuple(
                Neighbour(context.pid, self._neighbour_name(context.pid), context.used_bytes)
                for context in device.contexts or ()
                if context.used_bytes
            )
            samples.append(DeviceSample(now, device.card, device.memory, holders))
        self._on_gpus = {holder.pid for sample in samples for holder in sample.holders}
        return samples

    def _watch_probes(self) -> None:
        tree, last_round = self._tree, False
        while not last_round:
            last_round = self._stopping.wait(_PROBE_SECONDS if self._members else 0.01)
            now, ended = time.monotonic(), tree.update(self._on_gpus)
            if last_round:
                ended += [pid for pid in tree.members if not tree.is_alive(pid)]
            for pid in tree.members:
                if pid not in self._members or now >= self._members[pid].search_at:
                    self._search_for_record(self._update_member(tree, pid, now), now)
            for pid, member in self._members.items():
                if now >= member.read_trace_at or pid in ended:
                    self._read_trace(member, now)
                self._read_record(member, now)
            if now >= self._read_ram_at or last_round:
                self._read_ram(now)
            for pid in self._members.keys() & ended:
                self._close(self._members.pop(pid))
                with self._lock:
                    self._history.ended(pid, now)

    def _close(self, member: Member) -> None:
        if member.reader:
            member.reader.close()
        traced, has_room = member.traced, len(self._unnamed_failures) < _MAX_UNNAMED
        if traced and traced.awaits_failures_names and has_room:
            self._unnamed_failures.append(member)
        elif traced:
            traced.reader.close()

    def _read_trace(self, member: Member, now: float) -> None:
        """Read a native trace, or look for one. It appears when the process first uses CUDA."""
        began, pid = time.thread_time(), member.history.pid
        if not (member.traced and member.traced.reader.is_alive):
            with suppress(PermissionError):
                if reader := open_trace(pid):
                    if member.traced:
                        member.traced.reader.close()
                    member.traced = TracedProcess(pid, reader, self._symbolizer)
        if member.traced and (trace := member.traced.update(has_probe=bool(member.record))):
            with self._lock:
                self._history.add_trace(pid, trace)
            self._read_excerpts(member)
        member.read_trace_at = now + 50 * (time.thread_time() - began)

    def _read_ram(self, now: float) -> None:
        began = time.thread_time()
        workers = [pid for pid, member in self._members.items() if not member.history.used_gpu]
        resident, private = self._ram.read(
            self._members, workers if self._history.processes else ()
        )
        sample = HostSample(now, resident, private, count_kernel_kills(), self._ram.limit_bytes)
        with self._lock:
            self._history.add_host_sample(sample)
        self._read_ram_at = now + max(_HOST_SECONDS, 20 * (time.thread_time() - began))

    def _update_member(self, tree: ProcessTree, pid: int, now: float) -> Member:
        """Add a process that is new, or read its command again, which `exec` changes."""
        command, member = tree.command(pid), self._members.get(pid)
        if member and command in ("", member.history.command):
            return member
        with self._lock:
            process = self._history.started(pid, command, tree.parent(pid))
        if not member:
            member = self._members[pid] = Member(process, time.time(), now, now)
            parent = self._members.get(process.parent or 0)
            if parent and parent.history.command == command:  # a fork runs its parent's code
                member.program_started_at = parent.program_started_at
        elif not (member.reader or process.missing_probe):
            member.program_started_at = time.time()
        return member

    def _search_for_record(self, member: Member, now: float) -> None:
        """Look for the process's record. This is repeated, because `exec` starts a new one."""
        process, silent_seconds = member.history, now - member.last_news_at
        member.search_at = now + min(silent_seconds / 4, _LONGEST_SEARCH_PAUSE)
        found = None
        with suppress(PermissionError):  # a set-UID program, which the driver still lists
            found = open_record(process.pid)
        if not found:
            # A process that is exiting has closed its record, and has lost nothing by that.
            exiting = process.record and process.record.ending != "running"
            if silent_seconds >= _PROBE_START_SECONDS and not (process.pools or exiting):
                process.missing_probe = diagnose_missing_probe(process.pid) or process.missing_probe
            return
        process.missing_probe = None
        if member.reader and member.reader.same_file(found):
            found.close()
            return
        if member.reader:
            member.reader.close()
        member.reader = found

    def _read_record(self, member: Member, now: float) -> None:
        record = member.reader.read() if member.reader else None
        if record and record is not member.record:
            member.record, member.last_news_at = record, now
            if record.pools:
                member.search_at = now + _LONGEST_SEARCH_PAUSE
        record = with_native_failure(member.record, member.traced.trace if member.traced else None)
        if record and record is not member.history.record:
            with self._lock:
                self._history.add_record(member.history.pid, record)
            self._read_excerpts(member)

    def _read_excerpts(self, member: Member) -> None:
        """Read a site's source as soon as it is named: the file may be edited later in the run."""
        excerpts, record = member.history.excerpts, member.history.record or Record(0)
        sites = [site for pool in record.pools for site in pool.sites]
        sites += [found.site for trace in member.history.traces[-1:] for found in trace.sites]
        if record.failure and record.failure.site:
            sites.append(record.failure.site)
        for site in sites:
            if (
                site.line
                and (site.file, site.line) not in excerpts
                and len(excerpts) < MAX_EXCERPTS
            ):
                excerpts[site.file, site.line] = self._read_excerpt(site, member)

    def _read_excerpt(self, site: Site, member: Member) -> Excerpt:
        return read_excerpt(site, member.program_started_at)
