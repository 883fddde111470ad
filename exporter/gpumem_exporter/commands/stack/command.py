"""`gpumem-exporter stack`: runs the exporter, Prometheus and Alertmanager until it is stopped."""

import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from gpumem_exporter.analysis.verdicts.wording import SIMULATED_NOTICE
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing import stack_login
from gpumem_exporter.plumbing.flags import DEFAULT_PORT
from gpumem_exporter.plumbing.threads import start_thread

from . import configs, flags, programs, refusals, site
from . import folder as files
from .children import KeepsDyingError, ServerProcess
from .configs import Plan
from .console import Console, Notification
from .endpoints import Endpoint, Endpoints
from .watchdog import Watchdog

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_EXPORTER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def run(options: Namespace) -> int:
    webhooks = flags.hide_webhooks(options.webhook)
    refusals.check_flags(options)
    os.umask(0o077)  # the servers inherit it
    _stop_on_signals()
    console = Console()
    try:
        with ExitStack() as cleanup:
            try:
                stack = _Stack(options, webhooks, console, cleanup)
            except OSError as error:
                raise UsageError(f"{error.filename or 'the stack'}: {error.strerror}") from error
            stack.supervise()
    except KeyboardInterrupt:
        return 0
    except KeepsDyingError as error:
        console.tell_now(f"gpumem-exporter: {error}. The stack has stopped: no GPU is watched now.")
        return 1


def _stop_on_signals() -> None:
    def stop(*_: object) -> NoReturn:
        for number in _STOP_SIGNALS:  # a second Ctrl-C must not interrupt the cleanup
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in _STOP_SIGNALS:
        if not (number == signal.SIGHUP and under_nohup):
            signal.signal(number, stop)
    for number in _EXPORTER_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost


class _Stack:
    """The running servers. Making one starts them, and `cleanup` stops them."""

    def __init__(
        self, options: Namespace, webhooks: Sequence[str], console: Console, cleanup: ExitStack
    ) -> None:
        self._console, self._cleanup = console, cleanup
        self._children: list[ServerProcess] = []
        if options.demo:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpumem-demo-")))
        else:
            folder = options.folder or files.default_folder()
            cleanup.enter_context(files.claimed(folder, console.tell_now))
        refusals.check_ports(options.port, options.running_exporter)
        files.add_missing_files(folder, with_thresholds=not options.demo)
        choices = files.read_choices(folder)
        endpoints = Endpoints.starting_at(options.port, files.read_password(folder))
        node = "simulated-node" if options.demo else socket.gethostname()
        starts_exporter = not options.running_exporter
        self._plan = Plan(folder, endpoints, node, options.demo, starts_exporter, webhooks)
        self._watchdog = Watchdog(self._plan, console.tell)
        site.start(endpoints.site, self._notify)
        stack_login.offer(endpoints.prometheus.port, endpoints.prometheus.password)

        prometheus = programs.find(programs.PROMETHEUS, console.tell_now)
        alertmanager = programs.find(programs.ALERTMANAGER, console.tell_now)
        configs.write(self._plan, choices)
        configs.write_amtool(folder, endpoints.alertmanager, programs.amtool(alertmanager))
        self._alertmanager = self._start(
            "Alertmanager",
            endpoints.alertmanager,
            programs.runnable_alertmanager(alertmanager.path, folder, programs.cache_folder()),
            *configs.alertmanager_flags(endpoints.alertmanager, alertmanager.version),
        )
        if starts_exporter:
            command = _exporter_command(options, endpoints.exporter, folder)
            exporter = self._start("The exporter", endpoints.exporter, *command)
            for number in _EXPORTER_SIGNALS:
                signal.signal(number, lambda received, _: exporter.send_signal(received))
        self._wait_until_ready()
        # Prometheus starts last and stops first, so that it records no outage at either time.
        self._start(
            "Prometheus",
            endpoints.prometheus,
            prometheus.path,
            *configs.prometheus_flags(endpoints.prometheus, prometheus.version, choices.retention),
        )
        self._wait_until_ready()
        stopping = threading.Event()
        start_thread("watchdog", partial(self._watchdog.run, self._alertmanager, stopping))
        cleanup.callback(stopping.set)
        self._welcome(choices, prometheus, alertmanager)

    def supervise(self) -> NoReturn:
        """Print, and restart servers that die. If that can't go on, notify the receivers."""
        try:
            while True:
                self._console.flush(wait_seconds=1)
                for child in self._children:
                    child.restart_if_dead()
        except (KeepsDyingError, UsageError) as error:
            with suppress(UsageError):
                if self._alertmanager.how_it_ended():
                    self._alertmanager.start()
                self._watchdog.announce_stop(str(error))
                self._console.flush()
            raise

    def _notify(self, notification: Notification) -> None:
        self._console.notify(notification)
        self._watchdog.observe(notification)

    def _start(self, name: str, endpoint: Endpoint, *command: str | Path) -> ServerProcess:
        child = ServerProcess(name, command, endpoint, self._plan.folder, self._console.tell)
        self._cleanup.callback(child.stop)
        self._children.append(child)
        return child

    def _wait_until_ready(self) -> None:
        """There is no time limit: after a crash, Prometheus can take minutes to read its log."""
        user_files = {"Prometheus": files.THRESHOLDS, "Alertmanager": files.RECEIVERS}
        for child in self._children:
            while not child.is_ready():
                ending = child.how_it_ended()
                self._console.flush(wait_seconds=0.2)
                if ending:
                    message = f"{child.name} {ending} as it started, and says why above."
                    if name := user_files.get(child.name):
                        message += f" Of your files, it reads {self._plan.folder / name}."
                    raise UsageError(message)

    def _welcome(
        self, choices: files.Choices, prometheus: programs.Program, alertmanager: programs.Program
    ) -> None:
        """Say where everything is, and what to expect."""
        endpoints, folder = self._plan.endpoints, self._plan.folder
        rows = {
            "Node page": endpoints.exporter.url(),
            "Runbooks": endpoints.site.url("runbooks.md"),
            # Called APIs, since Debian's builds have no web pages.
            "Prometheus": f"http://{endpoints.prometheus.address}  "
            f"({prometheus.version_text()}; an API, for your `report`)",
            "Alertmanager": f"http://{endpoints.alertmanager.address}  "
            f"({alertmanager.version_text()}; an API, for your `amtool`)",
        }
        if endpoints.exporter.port != DEFAULT_PORT:  # `who` finds only that port by itself
            rows["Holders"] = f"gpumem-exporter who --url {endpoints.exporter.address}"
        notes = []
        if self._plan.simulated:
            notes += [SIMULATED_NOTICE, "Its first page comes within a minute, and tickets later."]
        else:
            rows["Folder"] = f"{folder}  (metrics are kept for {choices.retention.days} days)"
            amtool = shlex.quote(str(folder / configs.AMTOOL))
            rows["To silence"] = f"{amtool} silence add pid=PID -d 8h -c WHY"
            if b"\ngpumem_up 0" in (endpoints.exporter.request("metrics") or b""):
                notes.append(
                    "No GPU can be read now: the node page says why. With none, use --demo."
                )
        sent = " and sent to your webhook" if self._plan.webhooks else ""
        for line in (
            "The stack is up.",
            *(f"  {label:<14}{text}" for label, text in rows.items()),
            *notes,
            f"Notifications are printed here{sent}. Ctrl-C stops it all.",
            "",
        ):
            self._console.tell(line)


def _exporter_command(options: Namespace, endpoint: Endpoint, folder: Path) -> list[str]:
    # -P keeps Python from importing modules from the working folder, which is the stack's.
    command = [sys.executable, "-P", "-m", "gpumem_exporter", "--log.level=warn"]
    command.append(f"--web.listen-address={endpoint.address}")
    if options.demo:
        return [*command, "demo"]
    if options.allocations:
        command.append("--allocations")
    paths = {
        "--config.file": options.config_file or folder / files.EXPORTER_CONFIG,
        "--state.file": folder / files.STATE,
        "--path.passwd": options.path_passwd,
        "--path.cgroupfs": options.path_cgroupfs,
    }
    return command + [f"{flag}={path.absolute()}" for flag, path in paths.items() if path]
