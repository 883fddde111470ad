"""`gpumem-exporter check`: one line and an exit status, within a deadline whatever hangs."""

import queue
import threading
import time
from argparse import Namespace

from gpumem_exporter.commands.node import Node, without_grace
from gpumem_exporter.config import load_config
from gpumem_exporter.model import Snapshot
from gpumem_exporter.text import printable
from gpumem_exporter.tracking.merge import same_node, with_history
from gpumem_exporter.views.leftovers import Finding, Outcome, Scope, cannot_tell, find_leftovers

_POLL_SECONDS = 0.5


def run(options: Namespace) -> int:
    config = without_grace(load_config(options.config_file))
    node = Node(options, config, answer_seconds=2 * options.timeout)
    scope = Scope(options.gpus, options.ended_job, options.jobs_only)
    give_up_at = time.monotonic() + options.wait
    while True:
        finding = _look(node, scope, options.timeout)
        if finding.outcome != Outcome.LEFTOVERS or time.monotonic() >= give_up_at:
            break
        time.sleep(min(_POLL_SECONDS, max(0, give_up_at - time.monotonic())))
    node.close(patience=0.05)
    print(printable(finding.reason))
    return finding.outcome


def _look(node: Node, scope: Scope, timeout: float) -> Finding:
    answer: queue.SimpleQueue[Finding] = queue.SimpleQueue()

    def look() -> None:
        try:
            answer.put(_judge(node.look_twice(), scope, timeout / 6))
        except Exception as error:  # the caller needs one line and a status, whatever happened
            answer.put(cannot_tell(repr(error)))

    threading.Thread(target=look, daemon=True).start()
    try:
        return answer.get(timeout=timeout)
    except queue.Empty:
        return cannot_tell(
            f"no answer from the driver or /proc within {timeout:g} s. If the node is healthy, "
            "turn on persistence mode or raise --timeout."
        )


def _judge(snapshot: Snapshot, scope: Scope, patience: float) -> Finding:
    finding = find_leftovers(snapshot, scope)
    jobless = any(not process.owner.job_id for process in snapshot.processes.values())
    if finding.outcome != Outcome.CLEAN or not jobless:
        return finding
    # A process that wiped its environment can be traced to its job only by one who saw it there.
    from gpumem_exporter.commands.remote import ask_exporter

    served, _ = ask_exporter(None, patience)
    if served and same_node(snapshot, served):
        return find_leftovers(with_history(snapshot, served), scope)
    return finding
