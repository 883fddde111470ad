"""`gpumem-exporter run`: run a command, then give an account of its GPU memory."""

import os
import time
from argparse import Namespace
from pathlib import Path

from gpumem_exporter.analysis.account.history import RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.analysis.account.records import Account
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.node.command_processes import (
    RUN_VARIABLE,
    collecting_probe_errors,
)
from gpumem_exporter.node.command_watcher import Watcher
from gpumem_exporter.probe import install
from gpumem_exporter.probe.native import preload
from gpumem_exporter.render.account import output

from .child import Child, end_like
from .example import simulate

_FAILED, _LEAKED = 2, 3


def run(options: Namespace) -> int:
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if sum(map(bool, (command, options.example, options.copy_probe))) != 1:
        raise UsageError("run needs one of: -- COMMAND, --example, --copy-probe DIR")
    if options.copy_probe:
        return _copy_probe(options.copy_probe)
    if not all(name.strip() for name in options.expect_growth):
        raise UsageError("--expect-growth needs a name, such as meter.history")
    output.check_files(options.json, options.html)
    if options.example:
        return _conclude(options, simulate(), status=0)
    history, folder = RunHistory(time.monotonic()), os.readlink("/proc/self/cwd")
    environment = _environment()
    tracer, history.tracer_problem = preload.variables(environment)
    with collecting_probe_errors(history.probe_errors) as error_variables:
        try:
            child = Child(command, environment | tracer | error_variables)
        except OSError as error:
            output.say(f"can't run {command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        watcher = Watcher(child.pid, history)
        status, ended_at = child.wait(), time.monotonic()
        watcher.stop()
    account = judge(history, command, status, ended_at, options.expect_growth)
    return _conclude(options, account._replace(folder=folder), status)


def _conclude(options: Namespace, account: Account, status: int) -> int:
    """Write the account, and return our exit status. The command's own failure comes first."""
    written = output.write(account, options.json, options.html, stream=2)
    if status:
        return end_like(status)
    if options.fail_on_leak and account.leaked:
        return _LEAKED
    if options.fail_on_leak and account.inconclusive:
        output.say(f"--fail-on-leak can't rule out a leak: {account.inconclusive}.")
        return _FAILED
    return 0 if written else _FAILED


def _environment() -> dict[str, str]:
    """Return the command's environment: the one that we were given, with the probe turned on."""
    # Not os.environ, to which Python adds LC_CTYPE in the C locale.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    given = {name: value for name, _, value in (e.partition("=") for e in entries) if name}
    path = os.pathsep.join(filter(None, (str(install.STARTUP_FOLDER), given.get("PYTHONPATH"))))
    mode = given["GPUMEM_PROBE"] if install.is_off(given) else "run"
    return given | {
        "PYTHONPATH": path,
        "GPUMEM_PROBE": mode,
        # The preloaded tracer puts this back on a PYTHONPATH that a script has replaced.
        "GPUMEM_PROBE_FOLDER": str(install.STARTUP_FOLDER),
        RUN_VARIABLE: str(os.getpid()),
    }


def _copy_probe(folder: Path) -> int:
    try:
        probe, tracer = install.copy_to(folder), preload.copy_to(folder / "native")
    except OSError as error:
        raise UsageError(printable(f"--copy-probe: {error}")) from error
    print(*probe, *tracer, sep="\n")
    if not tracer:
        output.say(f"only the Python probe was copied: {preload.NOT_BUILT}.")
    return 0
