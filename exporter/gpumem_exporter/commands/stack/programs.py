"""Finds Prometheus and Alertmanager: on the PATH, else in the user's cache, else by fetching."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpumem_exporter.model.errors import UsageError

from .fetch import FetchError, fetch

Version = tuple[int, int]


class Wanted(NamedTuple):
    """A server that the stack needs."""

    title: str
    names: tuple[str, ...]  # the first is Debian's, for the program and for its package
    companions: tuple[str, ...]  # other programs to take from its package
    oldest: Version  # the oldest version that can read our rules or routes


class Program(NamedTuple):
    path: Path
    version: Version | None  # a build from source may not know its own

    def version_text(self) -> str:
        return "version {}.{}".format(*self.version) if self.version else "version unknown"


PROMETHEUS = Wanted("Prometheus", ("prometheus",), (), (2, 29))
ALERTMANAGER = Wanted(
    "Alertmanager", ("prometheus-alertmanager", "alertmanager"), ("amtool",), (0, 22)
)

# By the ID or ID_LIKE of /etc/os-release.
_INSTALL_COMMANDS = {
    "debian": "apt-get install prometheus prometheus-alertmanager",
    "rhel": "dnf install /usr/bin/prometheus /usr/bin/alertmanager  # from EPEL",
    "fedora": "dnf install /usr/bin/prometheus /usr/bin/alertmanager",
    "suse": "zypper install golang-github-prometheus-{prometheus,alertmanager}",
    "arch": "pacman -S prometheus alertmanager",
    "alpine": "apk add prometheus alertmanager",
}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_DEBIAN_TEMPLATES = b"/usr/share/prometheus/alertmanager"


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "gpumem-exporter").absolute()


def find(wanted: Wanted, tell: Callable[[str], None]) -> Program:
    cache = cache_folder()
    paths = [shutil.which(name, path=at) for at in (None, cache / "bin") for name in wanted.names]
    for path in dict.fromkeys(filter(None, paths)):
        try:
            return _examine(Path(path).absolute(), wanted)
        except ValueError as problem:
            tell(f"Not using {problem}.")
    package = wanted.names[0]
    if shutil.which("apt-get"):
        tell(f"Fetching {wanted.title} into {cache}")
    try:
        fetch(cache, package, [package, *wanted.companions])
        return _examine(cache / "bin" / package, wanted)
    except (FetchError, ValueError) as problem:
        raise UsageError(
            f"no usable {wanted.title} is on the PATH, and {problem}\n{_how_to_get(cache)}"
        ) from problem


def amtool(alertmanager: Program) -> str:
    """Return the amtool on the PATH, or else the one beside Alertmanager."""
    found = shutil.which("amtool") or shutil.which("amtool", path=alertmanager.path.parent)
    return os.path.abspath(found) if found else "amtool"


def _examine(path: Path, wanted: Wanted) -> Program:
    """Ask a program for its version. Raise ValueError if it can't be used."""
    try:
        done = subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=60,
        )
    except OSError as error:
        raise ValueError(f"{path}, which can't be run: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise ValueError(f"{path}, which does not answer --version") from error
    said = done.stdout + done.stderr
    if done.returncode:
        raise ValueError(f"{path}, which fails: {said.strip()[:200]}")
    if not (found := re.search(r", version v?(\d+)\.(\d+)", said)):
        return Program(path, None)
    if (version := (int(found[1]), int(found[2]))) < wanted.oldest:
        oldest = "{}.{}".format(*wanted.oldest)
        raise ValueError(f"{path}, which is {found[1]}.{found[2]}: {oldest} or later is needed")
    return Program(path, version)


def _how_to_get(cache: Path) -> str:
    machine = platform.machine()
    lines = [
        f"Without root: take the linux-{_ARCHITECTURES.get(machine, machine)} archives of "
        "Prometheus and Alertmanager from https://prometheus.io/download/, and put prometheus, "
        f"alertmanager and amtool on the PATH or in {cache / 'bin'}."
    ]
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    family = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    if known := [_INSTALL_COMMANDS[name] for name in family if name in _INSTALL_COMMANDS]:
        lines.append(f"With root: sudo {known[0]}")
    return "\n".join(lines)


def runnable_alertmanager(program: Path, working_folder: Path, copies: Path) -> Path:
    """Return an Alertmanager that can start, which for an unpacked Debian package is a copy.

    Debian's build stops unless its default templates are in /usr/share, and no flag or variable
    moves them. Only root can put them there, or mount them there on systems that restrict user
    namespaces. So the copy has that path replaced by one in its working folder.
    """
    program = program.resolve()
    templates = program.parent.parent / "share/prometheus/alertmanager"
    if not templates.is_dir() or bytes(templates) == _DEBIAN_TEMPLATES:
        return program
    link = working_folder / "alertmanager-templates"
    link.unlink(missing_ok=True)
    link.symlink_to(templates)
    same_length = link.name.encode().ljust(len(_DEBIAN_TEMPLATES), b"/")
    copies.mkdir(parents=True, exist_ok=True)
    draft = copies / f".alertmanager-{os.getpid()}"  # another stack may be running the last copy
    try:
        draft.write_bytes(program.read_bytes().replace(_DEBIAN_TEMPLATES, same_length))
        draft.chmod(0o755)
        return draft.replace(copies / "alertmanager")
    finally:
        draft.unlink(missing_ok=True)
