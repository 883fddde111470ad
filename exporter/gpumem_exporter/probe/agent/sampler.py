"""The probe itself: when to sample, record stacks and publish, and what to do at a fork or exit."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import RLock, get_ident
from collections import Counter
from contextlib import suppress
from itertools import islice, starmap
from time import monotonic, thread_time
from types import TracebackType
from typing import Any

from .counters_only import Paddle, TensorFlow
from .cuda import CUDA
from .cupy import Cupy
from .errors import out_of_memory_text, requested_bytes
from .framework import Framework, is_being_imported
from .interpreter import COLLECTOR, harmless, unobserved
from .jax import Jax
from .pace import MIB, Allowance, Pace, Sampling
from .pause import collection_disabled
from .pools import Pool
from .record_file import RecordFile
from .schedule import Walking
from .sites import (
    Stack,
    cell_line,
    describe_site,
    stack_of,
    stack_of_backward,
    traceback_sites,
    users_site,
)
from .thread import ProbeThread
from .torch import Torch

FRAMEWORK_OF = {kind.name: kind for kind in (Torch, Jax, Cupy, TensorFlow, Paddle)}
# Libraries that use a GPU and have no pool that the probe reads. Their programs are only walked.
_OTHER_GPU_LIBRARIES = {"catboost", "cudf", "cuml", "faiss", "lightgbm", "numba", "onnxruntime"}
_OTHER_GPU_LIBRARIES |= {"pycuda", "tensorrt", "warp", "xgboost"}


class Probe:
    """Notices frameworks as they are imported, samples their pools, and publishes the record."""

    __module__ = "gpumem_probe"  # lets a second copy of the probe see that one is running

    _SHARE_FOR_STACKS = 0.002  # of the program's time, for recording and listing them
    _RECORDING_SECONDS = 30  # on a cluster, the longest recording once a line has been named
    _REST_FACTOR = 20  # and the rest after it, as a multiple of its length
    _FORK_WAIT_SECONDS = 2

    def __init__(self, pace: Pace) -> None:
        self.pace, self.eager = pace, pace.eager
        self._importing: dict[str, Framework | None] = {}  # None once it is prepared
        self._frameworks: list[Framework] = []
        self._notes: list[str] = []
        self._expects_pools = False
        self._idle_seconds = 2 * pace.publish_seconds  # between samples until then
        self._begin()

    def _begin(self) -> None:
        """Sets up the state that a forked child must not share with its parent."""
        self._thread: ProbeThread | None = None
        self._listing_thread = 0
        self._forking: dict[int, bool] = {}  # by thread: whether its fork stopped our thread
        self._used_gpu_at_fork = False
        self._sampling = Sampling(self.pace)
        self.pools: dict[tuple[str, int], Pool] = {}
        self._lock = RLock()
        self._ending = "running"
        self._failure: dict[str, Any] | None = None
        self._failed_pool: Pool | None = None
        self._recording_since: float | None = monotonic() if self.pace.eager else None
        self._rest_until = self._list_at = self._list_on_failure_at = self._search_at = 0.0
        self._listing_seconds = self._failing_since = 0.0
        self._published_at = monotonic()
        self._walking = Walking(self.pace, self._segments, self.note)
        self._stack_allowance, self._errors = Allowance(2, self._SHARE_FOR_STACKS), 0
        self._file = self._open_record()
        self._write()

    def _open_record(self) -> RecordFile:
        return RecordFile()

    def _finish_at_exit(self) -> None:
        atexit.register(unobserved(harmless(self._finish)))

    @property
    def thread(self) -> int:
        """The ID of the probe's thread, or 0 while there is none."""
        return self._thread.ident if self._thread else 0

    def has_pools(self) -> bool:
        return bool(self.pools)

    def install(self) -> None:
        COLLECTOR.install()
        sys.meta_path.insert(0, self)
        self._finish_at_exit()
        os.register_at_fork(
            before=unobserved(harmless(self._before_fork)),
            after_in_parent=unobserved(harmless(self._after_fork_in_parent)),
            after_in_child=unobserved(harmless(self._after_fork_in_child)),
        )
        for name in FRAMEWORK_OF:
            self.find_spec(name)
        if self.eager or not _OTHER_GPU_LIBRARIES.isdisjoint(sys.modules):
            self._ensure_thread()

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        """An import hook that finds no module, and only notices which frameworks are imported."""
        package = name.partition(".")[0]
        if package in FRAMEWORK_OF and get_ident() in (self.thread, self._listing_thread):
            # PyTorch's snapshot asks hasattr(torch, "_inductor"), which imports it. That takes
            # seconds, and breaks an import of the same modules on another thread.
            raise AttributeError(f"the probe does not import {name}")
        if name in _OTHER_GPU_LIBRARIES:
            self._ensure_thread()
        if package in FRAMEWORK_OF and sys.modules.get(package):
            try:
                if package not in self._importing:
                    self._importing[package] = FRAMEWORK_OF[package](sys.modules[package], self)
                framework, self._importing[package] = self._importing[package], None
                if framework and framework.prepare():
                    self._frameworks = [*self._frameworks, framework]
                else:
                    self._importing[package] = framework
            except Exception as error:
                self.note(package, error)

    def note(self, framework: str, problem: object) -> None:
        """Publishes why the probe has lost sight of something."""
        text = f"{framework}: {problem}".split(". ")[0][:200]
        if text not in self._notes and len(self._notes) < 4:
            self._notes = [*self._notes, text]
            # Written at once, since there may be no thread. Whoever holds the lock will write it.
            if self._lock.acquire(blocking=False):
                try:
                    with suppress(OSError):
                        self._write()
                finally:
                    self._lock.release()

    def start_thread(self) -> None:
        """For an adapter whose framework may have a pool from now on."""
        self._expects_pools = True
        self._sampling.expect_rise()
        if self._thread and self.thread:
            self._thread.wake()
        self._ensure_thread()

    def _ensure_thread(self) -> None:
        if not self.thread and self._ending == "running":
            self._thread = ProbeThread(self._step, self._stop_recording)
            try:
                self._thread.start(0 if self._expects_pools else self._idle_seconds)
            except RuntimeError as error:
                self.note("every framework", error)

    def _before_fork(self) -> None:
        """Waits until the probe is outside any framework, whose locks the child would inherit."""
        # Python 3.12 warns of a fork among threads, so ours leaves if it is the only other one.
        stopped = False
        if self._thread and self.thread and sys.version_info >= (3, 12):
            alone = len(os.listdir("/proc/self/task")) == 2
            stopped = alone and self._thread.stop(self._FORK_WAIT_SECONDS)
        if self._lock.acquire(timeout=self._FORK_WAIT_SECONDS):
            self._forking[get_ident()] = stopped
        self._used_gpu_at_fork = self._has_used_gpu()

    def _has_used_gpu(self) -> bool:
        """Asks the frameworks too, since a program may fork before its pool is first sampled."""
        with suppress(Exception):
            frameworks = filter(self._is_imported, self._frameworks)
            return bool(self.pools) or any(it.is_known() and it.devices() for it in frameworks)
        return False

    def _after_fork_in_parent(self) -> None:
        if get_ident() in self._forking:
            stopped = self._forking.pop(get_ident())
            self._lock.release()
            if stopped:
                self._ensure_thread()

    def _after_fork_in_child(self) -> None:
        had_thread, used_gpu = self.thread or self._forking.get(get_ident()), self._used_gpu_at_fork
        if self.thread:
            next(COLLECTOR.resuming())
        self._thread, self._listing_thread, self._ending = None, 0, "exited"
        self._lock, self._forking = RLock(), {}
        self._file.close()
        for framework in self._frameworks:
            framework.forked()
        if used_gpu:  # a forked child, such as a data loader's worker, can't use CUDA again
            self._frameworks, self._importing = [], dict.fromkeys(FRAMEWORK_OF)
            self._expects_pools = False
        if self.eager or not used_gpu:  # `run` also asks what keeps a worker's host memory
            self._begin()
            if had_thread:
                self._ensure_thread()

    def _step(self) -> float | None:
        """Takes one sample. Returns the seconds until the next, or None if there is no next."""
        with self._lock:
            if self._ending != "running":
                return None
            try:
                self._sample_and_publish()
            except Exception as error:
                self.note("every framework", f"stopped by {error!r}")
                return None
        return self._sampling.pause() if self._expects_pools else self._idle_seconds

    def _sample_and_publish(self) -> None:
        now, began = monotonic(), thread_time()
        if search := now >= self._search_at or not self.pools:
            self._search_at = now + 1
        self._sample(look_for_pools=search)
        # Walks and listings have their own allowances.
        paid = self._walking.walk_if_due(self.pools.values())
        if now - self._published_at >= self.pace.publish_seconds * 0.95:
            self._decide_on_stacks()
            paid += self._list_sites_if_due()
            self._publish()
        for framework in self._frameworks:
            self._switch_stacks(framework)
        for key, pool in self.pools.items():
            self._sampling.follow(key, pool.peak, floor_rises=now < pool.trigger.until)
        self._sampling.sampled(now, thread_time() - began - paid)

    def _segments(self) -> list[dict[str, Any]] | None:
        self._listing_thread = get_ident()
        try:
            frameworks = {pool.framework for pool in self.pools.values()}
            return next(filter(None, (each.segments() for each in frameworks)), None)
        except Exception:
            return None
        finally:
            self._listing_thread = 0

    def _stop_recording(self) -> None:
        for framework in self._frameworks if self._ending == "running" else ():
            with suppress(Exception):
                framework.record_stacks(False)

    def _is_imported(self, framework: Framework) -> bool:
        return not is_being_imported(framework.module)

    def _sample(self, look_for_pools: bool) -> None:
        for framework in filter(self._is_imported, self._frameworks):
            try:
                devices = [device for name, device in self.pools if name == framework.name]
                if look_for_pools:
                    if not framework.is_known():
                        raise NotImplementedError(f"unknown version {framework.module.__version__}")
                    devices = framework.devices()
                for device in devices:
                    self._read_pool(framework, device)
            except Exception as error:
                self._drop(framework, error)
        pool, failure = self._failed_pool, self._failure
        if pool and failure and pool.allocated_at > failure["time"]:
            failure["worked_seconds"] = pool.allocated_at - failure["time"]

    def _read_pool(self, framework: Framework, device: int, even_empty: bool = False) -> None:
        key, counters = (framework.name, device), framework.counters(device)
        if counters is None:
            return
        if key not in self.pools and (even_empty or counters.live or counters.reserved):
            if not self.pools:  # registered again, to run before the framework's own tear-down
                self._finish_at_exit()
            self.pools[key] = Pool(framework, device, self.pace)
        if key in self.pools:
            pool = self.pools[key]
            rejected = counters.rejections > pool.counters.rejections
            pool.add(counters)
            if rejected:
                self._note_failure([pool], None, None, ())

    def _drop(self, framework: Framework, error: Exception) -> None:
        self.note(framework.name, error)
        self._frameworks = [each for each in self._frameworks if each is not framework]
        self.pools = {key: p for key, p in self.pools.items() if p.framework is not framework}
        with suppress(Exception):
            framework.record_stacks(False)

    def _switch_stacks(self, framework: Framework) -> None:
        if framework.has_sites and self._is_imported(framework):
            try:
                framework.record_stacks(self._recording_since is not None)
            except Exception as error:
                self._give_up_sites(framework, error)

    def _give_up_sites(self, framework: Framework, error: object) -> None:
        self.note(framework.name, f"no lines: {error}")
        framework.has_sites = False
        with suppress(Exception):
            framework.record_stacks(False)

    def _decide_on_stacks(self) -> None:
        now, pools = monotonic(), self.pools.values()
        for pool in pools:
            pool.end_interval(now)
        since = self._recording_since
        if since is not None:
            self._stack_allowance.spend(self._cost_of_stacks())
        # Once the allowance is spent it must half refill, since a short recording names no line.
        is_affordable = self._stack_allowance.fullness() > (0.5 if since is None else 0)
        wanted = is_affordable and any(now < pool.trigger.until for pool in pools)
        if self.pace.eager:
            wanted = wanted or self._stacks_are_cheap(now)
        elif since is not None:
            named = any(site["growing"] for pool in pools for site in pool.sites.top)
            if not wanted or (named and now - since > self._RECORDING_SECONDS):
                self._rest_until = now + self._REST_FACTOR * (now - since) * named
        if not wanted or now < self._rest_until:
            self._recording_since = None
        elif since is None:
            self._recording_since = now
            self._list_at = max(self._list_at, now + self.pace.publish_seconds / 2)

    def has_long_grown(self) -> bool:
        return any(pool.trigger.until > monotonic() + 5 for pool in self.pools.values())

    def _stacks_are_cheap(self, now: float) -> bool:
        pools = [pool for pool in self.pools.values() if pool.framework.has_sites]
        if any(pool.counters.allocations is None for pool in pools):
            return False  # CuPy's allocations are counted only while they are recorded
        return self._cost_of_stacks() <= self._SHARE_FOR_STACKS * (now - self._published_at)

    def _cost_of_stacks(self) -> float:
        """The seconds that recording takes, or would have taken, since the last record."""
        pools = [pool for pool in self.pools.values() if pool.framework.has_sites]
        return sum(pool.new_allocations * pool.framework.seconds_per_stack for pool in pools)

    def _list_sites_if_due(self) -> float:
        """Returns the CPU seconds that it took."""
        now, pools = monotonic(), self.pools.values()
        changed = any(abs(pool.counters.live - pool.live_when_listed) >= MIB for pool in pools)
        growing = any(now < pool.trigger.until for pool in pools)
        # Listing stops the program, so most of the allowance is kept for when memory grows.
        is_affordable = self._stack_allowance.fullness() > (0 if growing else 0.6)
        if self._recording_since is None or now < self._list_at or not (changed and is_affordable):
            return 0
        seconds = self._list_sites()
        self._stack_allowance.spend(seconds)
        self._list_at = now + seconds * (50 if growing else 400)
        return self._listing_seconds

    def _list_sites(self) -> float:
        """Lists each pool's live blocks by site. Returns the seconds that a listing takes."""
        began = thread_time()
        for framework in self._frameworks:
            pools = [pool for pool in self.pools.values() if pool.framework is framework]
            self._listing_thread = get_ident()
            try:
                held = framework.sites() if pools and framework.has_sites else {}
            except Exception as error:
                self._give_up_sites(framework, error)
                continue
            finally:
                self._listing_thread = 0
            for pool in pools if held else ():
                pool.live_when_listed = pool.counters.live
                pool.sites.add(held.get(pool.device, Counter()))
        # The quicker of the last two, since one listing can be slow by chance.
        before, self._listing_seconds = self._listing_seconds, thread_time() - began
        return min(before, self._listing_seconds)

    def _publish(self) -> None:
        for pool in self.pools.values():
            pool.read_limit()
        self._write()
        self._published_at = monotonic()
        for pool in self.pools.values():
            pool.lowest, pool.new_allocations = None, 0

    def _write(self) -> None:
        failure = self._failure and {**self._failure, "errors": self._errors}
        self._file.write(
            {
                "time": monotonic(),
                "ending": self._ending,
                "recording": self._recording_since is not None and bool(self.pools),
                "pools": [pool.describe() for pool in self.pools.values()][:32],
                "failure": failure,
                "notes": self._notes,
                "cell_lines": self._cell_lines() if self.eager else [],
                **self._walking.findings,
            }
        )

    def _cell_lines(self) -> list[dict[str, Any]]:
        sites = [self._failure["site"]] if self._failure and self._failure["site"] else []
        sites += [site for pool in self.pools.values() for site in pool.sites.top]
        lines = dict.fromkeys(frame[:2] for site in sites[:6] for frame in site["stack"])
        return list(islice(filter(None, starmap(cell_line, lines)), 10))

    def error_raised(self) -> None:
        self._errors += 1

    def allocation_failed(
        self, framework: Framework, device: int | None, size: int | None, free: int | None
    ) -> None:
        """Runs on the failing thread, before the error unwinds the stack and frees anything."""
        if self._ending == "running" and self._lock.acquire(timeout=2):
            try:
                with collection_disabled():  # garbage may be the very cause
                    stack = tuple(stack_of(sys._getframe()))
                    self._examine_failure(framework, device, size, free, stack)
            finally:
                self._lock.release()

    def _examine_failure(
        self,
        framework: Framework,
        device: int | None,
        size: int | None,
        free: int | None,
        stack: Stack,
    ) -> None:
        for each in framework.devices() if device is None else [device]:
            self._read_pool(framework, each, even_empty=True)
        pools = [
            pool
            for pool in self.pools.values()
            if pool.framework is framework and device in (None, pool.device)
        ]
        self._note_failure(pools, size, free, stack if users_site(stack) else stack_of_backward())
        self._add_contents(None)
        now = monotonic()
        if self._recording_since is not None and now >= self._list_on_failure_at:
            self._list_on_failure_at = now + 100 * self._list_sites()
        if isinstance(framework, Cupy) and device is not None:
            self._count_allocations_from(now, framework, device)
        self._write()

    def _add_contents(self, trace: TracebackType | None) -> None:
        if self._failure and self._failed_pool:
            pools = self.pools.values()
            self._failure["contents"] = self._walking.contents(pools, self._failed_pool, trace)

    def _count_allocations_from(self, now: float, cupy: Cupy, device: int) -> None:
        """Turns CuPy's hook on, since only its count shows that the program has carried on."""
        self._recording_since = self._recording_since or now
        self._switch_stacks(cupy)
        self._read_pool(cupy, device)
        for pool in self.pools.values():
            pool.trigger.until = max(pool.trigger.until, now + 3 * self.pace.publish_seconds)

    def _note_failure(
        self, pools: list[Pool], size: int | None, free: int | None, stack: Stack
    ) -> None:
        now, last, site = monotonic(), self._failure, users_site(stack)
        pool = self._failed_pool = max(pools, key=lambda each: each.counters.live, default=None)
        recoveries = last["recoveries"] if last else 0
        if pool:
            pool.failures += 1
            pool.read_limit()
        # cuDNN fails several times within one operation; that is no recovery yet.
        if not last or now > self._failing_since + 1:
            recoveries += bool(last and pool and pool.allocated_at > self._failing_since)
            self._failing_since = now
        self._failure = {
            **({**pool.facts(), "live_bytes": pool.live_when_refused()} if pool else {}),
            "time": now,
            "requested_bytes": size,
            "free_bytes": free,
            "site": site and describe_site(site, stack),
            "waited_seconds": now - pool.allocated_at if pool else 0,
            "worked_seconds": None,
            "recoveries": recoveries,
        }

    def _finish(self) -> None:
        """Writes the last record and stops the thread, which could otherwise abort the shutdown."""
        if self._ending == "running" and self._lock.acquire(timeout=5):
            try:
                error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
                # Test runners and shells also set last_value, for errors that they handled.
                trace = getattr(sys, "last_traceback", None)
                if trace is None or trace.tb_frame.f_back:
                    error = None
                self._ending = "error" if error else "exited"
                self._sample(look_for_pools=bool(self.thread))
                text = out_of_memory_text(error)
                if text and (self.pools or CUDA.started()):
                    self._ending = "out_of_memory"
                    last = self._failure or {}
                    described = last.get("site") or last.get("requested_bytes")
                    if not described or (last["worked_seconds"] or 0) > 1:
                        stack = tuple(traceback_sites(trace))[::-1]
                        pools = list(self.pools.values())
                        self._note_failure(pools, requested_bytes(text), None, stack)
                        self._errors = max(self._errors, 1)
                        self._add_contents(trace)
                elif not error:
                    self._walking.walk_at_exit(self.pools.values())
                self._write()
            finally:
                self._lock.release()
            if self._thread:
                self._thread.stop(timeout=1)
