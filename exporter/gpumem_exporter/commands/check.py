"""`gpumem-exporter check`: one line and an exit status, within a deadline whatever hangs."""

import queue
import time
from argparse import Namespace

from gpumem_exporter.analysis.merge import same_node, with_history
from gpumem_exporter.analysis.verdicts.leftovers import (
    CheckResult,
    CheckScope,
    Outcome,
    Witnesses,
    cannot_tell,
    find_leftovers,
)
from gpumem_exporter.config import Config, load_config
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.jobs import ControllerAnswer
from gpumem_exporter.model.snapshot import Process, Snapshot
from gpumem_exporter.model.text import printable
from gpumem_exporter.node.wiring import Node, without_grace
from gpumem_exporter.plumbing.threads import try_start_thread
from gpumem_exporter.sources.host.procfs import is_exiting, is_traced
from gpumem_exporter.sources.slurm.conf import SlurmConf
from gpumem_exporter.sources.slurm.controller import Controller
from gpumem_exporter.sources.slurm.numbering import gpu_name

_POLL_SECONDS = 0.5
_SECOND_LOOK_SECONDS = 0.05
_SETTLE_SECONDS = 3  # for memory that no live process keeps: the driver may still be freeing it


def run(options: Namespace) -> int:
    try:
        result = _check(options)
    except UsageError:
        raise
    except Exception as error:  # the caller needs one line and a status, whatever happened
        result = cannot_tell(repr(error))
    print(printable(result.reason), flush=True)
    return result.outcome


def _check(options: Namespace) -> CheckResult:
    config = without_grace(load_config(options.config_file))
    node = Node(options, config, answer_seconds=2 * options.timeout)
    try:
        return _watch(_Checker(node, config, options), options.wait)
    finally:
        node.close(patience=0.05)


def _watch(checker: "_Checker", wait: float) -> CheckResult:
    """Check repeatedly. A leftover counts only if it lasts through the second half of the wait."""
    wait_until = time.monotonic() + wait
    results = checker.check_once()
    now = time.monotonic()
    give_up_at = max(wait_until, now + max(wait / 2, _SETTLE_SECONDS))
    first_seen: dict[object, float] = {}
    while True:
        leftovers = [each for each in results if each.outcome == Outcome.LEFTOVERS]
        first_seen = {_subject(each): first_seen.get(_subject(each), now) for each in leftovers}
        lasting = [
            each for each in leftovers if now - first_seen[_subject(each)] > _must_last(each, wait)
        ]
        is_waiting = now < wait_until
        if lasting and not is_waiting:
            more = f" (and {len(lasting) - 1} more)" if lasting[1:] else ""
            return lasting[0]._replace(reason=lasting[0].reason + more)
        if not leftovers and not (is_waiting and any(each.may_pass for each in results)):
            return results[0]
        if now > give_up_at:
            return cannot_tell(f"seen too briefly to count: {leftovers[0].reason}")
        time.sleep(min(_POLL_SECONDS, max(_SECOND_LOOK_SECONDS, wait_until - now)))
        results, now = checker.check_once(), time.monotonic()


def _must_last(leftover: CheckResult, wait: float) -> float:
    """Return for how many seconds a leftover must be seen before it counts."""
    return max(wait / 2, _SETTLE_SECONDS) if leftover.may_pass else wait / 2


def _subject(result: CheckResult) -> object:
    """Return what identifies a leftover from one check to the next."""
    return result.card, result.process and result.process.owner.pid


class _Checker:
    """Samples the node and looks for leftovers, on a thread that is abandoned if it hangs."""

    def __init__(self, node: Node, config: Config, options: Namespace) -> None:
        self._node, self._options, self._timeout = node, options, options.timeout
        self._controller = Controller(options.timeout / 3)
        steps = node.tracker.slurm_steps
        self._slurm_conf = SlurmConf(config.allocations, steps, options.timeout / 6)

    def check_once(self) -> list[CheckResult]:
        answer: queue.SimpleQueue[list[CheckResult]] = queue.SimpleQueue()

        def look() -> None:
            try:
                answer.put(self._examine(self._node.look_twice()))
            except Exception as error:
                answer.put([cannot_tell(repr(error))])

        if not try_start_thread("check", look):
            return [cannot_tell("no thread can be started: the limit on tasks is reached")]
        try:
            return answer.get(timeout=self._timeout)
        except queue.Empty:
            why = f"no answer from the driver or /proc within {self._timeout:g} s."
            advice = "If the node is healthy, turn on persistence mode or raise --timeout."
            return [cannot_tell(f"{why} {advice}")]

    def _examine(self, snapshot: Snapshot) -> list[CheckResult]:
        served = self._ask_exporter(snapshot)
        if served:
            merged = with_history(snapshot, served)
            # The exporter may have seen a process leave its job, so its view is merged in, unless
            # we have verified ourselves that every process is in a running job.
            all_run = all(process.job_running for process in snapshot.processes.values())
            snapshot = merged._replace(processes=snapshot.processes) if all_run else merged
        has_slurm = any(each.name == "slurm" and not each.problem for each in snapshot.sources)
        scope = self._scope(snapshot)
        in_question = filter(None, (each.process for each in find_leftovers(snapshot, scope)))
        witnesses = {
            process.owner.pid: Witnesses(
                self._controller.ask(process) if has_slurm else ControllerAnswer(),
                exiting=_is_exiting(process, served),
                traced=is_traced(process.owner.pid),
            )
            for process in in_question
        }
        return find_leftovers(snapshot, scope, witnesses)

    def _scope(self, snapshot: Snapshot) -> CheckScope:
        options = self._options
        order = options.gpus
        if not order and any(name.isdecimal() for name in options.slurm_gpus):
            self._slurm_conf.refresh()
            order = self._slurm_conf.gpu_order(snapshot.devices)
        names = [gpu_name(order, name) if name.isdecimal() else name for name in options.slurm_gpus]
        return CheckScope(options.gpus, options.ended_job, options.jobs_only, names)

    def _ask_exporter(self, snapshot: Snapshot) -> Snapshot | None:
        """Fetch the running exporter's snapshot, for what only it remembers."""
        from gpumem_exporter.web.remote import ask_exporter

        served, _ = ask_exporter(None, self._timeout / 6)
        return served if served and same_node(snapshot, served) else None


def _is_exiting(process: Process, served: Snapshot | None) -> bool:
    """Return whether every process that keeps this one's memory is on its way out."""
    pid = process.owner.pid
    known = served.processes.get(pid) if served else None
    if known and known.is_certain_orphan:
        return False  # it has outlasted the exporter's grace time, so it is stuck
    keepers = list(process.keeper_pids)
    if process.orphan_reason != "owner_dead":
        keepers.append(pid)
    return bool(keepers) and all(map(is_exiting, keepers))
