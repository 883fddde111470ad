"""Unpacks a Debian package in a folder, and links its programs into the folder's bin/.

It needs no root and starts no service. scripts/fetch-tool runs it for the tests, so it imports
no dependency.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .lifetime import ending_with_us


class FetchError(Exception):
    pass


def fetch(folder: Path, package: str, programs: Sequence[str]) -> None:
    """Fetch the package, unless all the programs are there already."""
    if not _missing(folder, programs):
        return
    if not shutil.which("apt-get"):
        raise FetchError("there is no apt-get to fetch it with")
    try:
        for name in ("bin", "debs", "apt/lists/partial", "apt/cache"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if missing := _missing(folder, programs):  # another run may just have fetched them
                _unpack(folder, package, missing)
    except OSError as error:
        raise FetchError(f"{error.filename or folder}: {error.strerror}") from error


def _missing(folder: Path, programs: Sequence[str]) -> list[str]:
    return [name for name in programs if not os.access(folder / "bin" / name, os.X_OK)]


def _unpack(folder: Path, package: str, programs: Sequence[str]) -> None:
    # Use our own package lists: the system's may be stale, and only root can update them.
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}/apt/lists"]
    apt += ["-o", f"Dir::Cache={folder}/apt/cache", "-o", "APT::Sandbox::User=root"]
    debs, pattern = folder / "debs", f"{package}_*.deb"
    for leftover in debs.glob(pattern):
        leftover.unlink()
    # One broken source fails the update, but another may still have the package.
    update_problem = _problem_of([*apt, "update"], debs)
    if problem := _problem_of([*apt, "download", package], debs):
        raise FetchError("apt-get can't download it:\n" + f"{update_problem}\n{problem}".strip())
    [deb] = debs.glob(pattern)
    if problem := _problem_of(["dpkg", "-x", deb.name, "../root"], debs):
        raise FetchError(f"dpkg can't unpack it:\n{problem}")
    deb.unlink()
    for name in programs:  # last, so that a link means a whole program
        if not (folder / "root/usr/bin" / name).exists():
            raise FetchError(f"this system's package has no {name}")
        (folder / "bin" / name).unlink(missing_ok=True)
        (folder / "bin" / name).symlink_to(f"../root/usr/bin/{name}")


def _problem_of(command: Sequence[str], folder: Path) -> str:
    """Run a command. Return its error output if it fails, and "" if it succeeds."""
    done = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        preexec_fn=ending_with_us(),
    )
    return (done.stderr.strip() or f"status {done.returncode}") if done.returncode else ""


if __name__ == "__main__":
    tools, wanted, *names = sys.argv[1:]
    try:
        fetch(Path(tools).absolute(), wanted, names)
    except FetchError as failure:
        sys.exit(f"{wanted}: {failure}\nPut {' and '.join(names)} in {tools}/bin, and try again.")
