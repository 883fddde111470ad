"""The stack's folder: keeps it private, and writes and reads the files that the user may edit."""

import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing import yamlfile
from gpumem_exporter.plumbing.packaged import ASSETS

from .endpoints import new_password

THRESHOLDS = "settings.rules.yaml"
RECEIVERS = "receivers.yaml"
EXPORTER_CONFIG = "exporter.yaml"
RETENTION = "retention.yaml"
PASSWORD = "prometheus.password"
STATE = "state.json"
GENERATED = "generated"
PROMETHEUS_DATA, ALERTMANAGER_DATA = "prometheus", "alertmanager"
_LOCK = "stack.lock"
_ENTRIES = (
    *(THRESHOLDS, RECEIVERS, EXPORTER_CONFIG, RETENTION, PASSWORD),
    *(STATE, GENERATED, PROMETHEUS_DATA, ALERTMANAGER_DATA, _LOCK),
)


class Retention(msgspec.Struct, frozen=True):
    days: Annotated[int, msgspec.Meta(ge=2, le=36500)] = 90
    gibibytes: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 20


class Choices(NamedTuple):
    """What the user's files say."""

    has_rules: bool  # THRESHOLDS is not empty
    receivers: dict[str, dict[str, Any]]  # by name
    alertmanager_global: dict[str, Any]
    retention: Retention


_RECEIVER_NAMES = ("gpumem-page", "gpumem-ticket")
_FIRST_CONTENTS = {
    EXPORTER_CONFIG: """\
# The exporter's settings: see configuration.md in the manual. For example:
#
# allocations:
#   enabled: true
""",
    RECEIVERS: """\
# Where notifications go, besides the terminal, in Alertmanager's own format. `gpumem-exporter
# assets DIR` writes examples for PagerDuty and email. Name other files by their whole path.
receivers:
  - name: gpumem-page
    # slack_configs:
    #   - api_url: https://hooks.slack.com/services/...
    #     send_resolved: true
    #     mrkdwn_in: [pretext]
    #     title: '{{ template "gpumem.slack.title" . }}'
    #     fallback: '{{ template "gpumem.slack.title" . }}'
    #     text: '{{ template "gpumem.slack.text" . }}'
  - name: gpumem-ticket
    # webhook_configs:
    #   - url: https://tickets.example.org/gpus
""",
    RETENTION: f"""\
# Prometheus deletes the oldest metrics when either limit is reached.
days: {Retention().days}
gibibytes: {Retention().gibibytes}
""",
}


def default_folder() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "gpumem-exporter", "stack").absolute()


@contextmanager
def claimed(folder: Path, tell: Callable[[str], None]) -> Iterator[None]:
    """Make the folder private, and lock it. The kernel frees the lock however this process ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_private(folder, tell)
    with (folder / _LOCK).open("a+") as lock:
        lock.seek(0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another stack (PID {lock.read().strip() or 'unknown'}) is using {folder}. "
                "Stop it, or choose another --folder and --port."
            ) from None
        lock.truncate()
        print(os.getpid(), file=lock, flush=True)
        yield


def _make_private(folder: Path, tell: Callable[[str], None]) -> None:
    """Keep other users from reading or replacing the stack's files.

    The folder may hold other things, as `--folder .` does, so it stays as readable as it was.
    """
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        raise UsageError(
            f"{folder} is shared or belongs to another user, who could replace the stack's files. "
            "Choose a --folder of your own."
        )
    if status.st_mode & 0o022:
        folder.chmod(stat.S_IMODE(status.st_mode) & ~0o022)
        tell(f"Other users could write to {folder}. Now only you can.")
    for entry in (folder / name for name in _ENTRIES if os.path.lexists(folder / name)):
        status = entry.stat()  # of a link's target
        if strangers := {entry.lstat().st_uid, status.st_uid} - {0, os.geteuid()}:
            raise UsageError(
                f"{entry} belongs to another user, uid {strangers.pop()}, who could change it. "
                "Replace it with a copy of your own."
            )
        if status.st_uid == os.geteuid() and status.st_mode & 0o077:
            entry.chmod(status.st_mode & 0o700)


def add_missing_files(folder: Path, with_thresholds: bool) -> None:
    """Write each of the user's files, unless it is there.

    The demo goes without thresholds: the defaults in generated/ apply, and are evaluated sooner.
    """
    shipped = (ASSETS / "alerts" / THRESHOLDS).read_text(encoding="utf-8")
    contents = {THRESHOLDS: shipped if with_thresholds else "groups: []\n", **_FIRST_CONTENTS}
    for name, text in (contents | {PASSWORD: new_password() + "\n"}).items():
        if not os.path.lexists(folder / name):
            draft = folder / f".{name}.new"  # so that a full disk leaves no half-written file
            draft.unlink(missing_ok=True)
            draft.write_text(text, encoding="utf-8")
            draft.replace(folder / name)


def read_password(folder: Path) -> str:
    password = (folder / PASSWORD).read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[!-~]{16,72}", password):  # bcrypt takes no more than 72
        raise UsageError(
            f"{folder / PASSWORD}: expected 16 to 72 ASCII characters, with no spaces. "
            "Delete the file to get a new password."
        )
    return password


def read_choices(folder: Path) -> Choices:
    routing = yamlfile.load(folder / RECEIVERS).section(["receivers", "global"])
    return Choices(
        has_rules=_has_rules(folder / THRESHOLDS),
        receivers=_receivers(routing["receivers"]),
        alertmanager_global=routing["global"].plain() or {},
        retention=yamlfile.load(folder / RETENTION).convert(Retention),
    )


def _has_rules(file: Path) -> bool:
    """Only the shape of the rules is checked: Prometheus checks the rest."""
    groups = yamlfile.load(file).section(["groups"])["groups"].items()
    for group in groups:
        if not all(rule.entries() for rule in group["rules"].items()):
            group["rules"].fail("a rule is empty")
    return any(group["rules"].items() for group in groups)


def _receivers(listed: yamlfile.Value) -> dict[str, dict[str, Any]]:
    receivers = {}
    for receiver in listed.items():
        name = receiver["name"].text()
        if name not in _RECEIVER_NAMES or name in receivers:
            receiver.fail(f"the names must be {' and '.join(_RECEIVER_NAMES)}, once each")
        receiver["webhook_configs"].items()  # fails unless it is a list, which ours will join
        receivers[name] = receiver.plain()
    return receivers
