"""Runs addr2line and nm on the files that a trace names. symbols.py starts it as a script.

It reads one task as JSON and prints [file, line, function] frames for each address. Users choose
these files and binutils is not hardened against them, so once they are open it gives up every
privilege, and limits the tools' memory and time.
"""

import bisect
import ctypes
import json
import os
import re
import resource
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

Frames = list[tuple[str, int, str]]

_CPU_SECONDS = 30
_MAX_LINE = 2000
_NOBODY = 65534
_PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION = 38, 0x20080522
# Without DEBUGINFOD_URLS, for one, which would make the tools use the network.
_ENVIRONMENT = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}


def _mapped_files(process: str) -> set[tuple[int, str]]:
    with suppress(OSError), open(f"{process}/maps", errors="surrogateescape") as maps:
        rows = (line.rstrip("\n").split(None, 5) for line in maps)
        return {(int(row[4]), row[5]) for row in rows if len(row) == 6}
    return set()


def _open(
    process: str, path: str, seen_at: float, mapped: set[tuple[int, str]] | None
) -> int | None:
    """Return a handle on the file that the process loaded, or None if that can't be had."""
    for root in (f"{process}/root", "") if mapped is None else (f"{process}/root",):
        with suppress(OSError):
            file = os.open(f"{root}{path}", os.O_PATH)
            status = os.fstat(file)
            is_same = (
                status.st_ctime <= seen_at if mapped is None else (status.st_ino, path) in mapped
            )
            if is_same and stat.S_ISREG(status.st_mode):
                return file
            os.close(file)
    return None


def _give_up_privileges() -> None:
    with suppress(OSError):  # only root may, and not in the chart's pod
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    libc = ctypes.CDLL(None)
    header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.capset(header, no_capabilities):
        sys.exit("can't give up privileges")


def _limit_resources(memory_bytes: int) -> None:
    limits = {
        resource.RLIMIT_DATA: memory_bytes,
        resource.RLIMIT_CPU: _CPU_SECONDS,
        resource.RLIMIT_FSIZE: 0,
        resource.RLIMIT_CORE: 0,
    }
    for which, most in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(which, (most, most))


def _output(file: int, *command: str) -> Iterator[str]:
    """Yield the start of each line that a tool prints about a file."""
    with subprocess.Popen(
        [*command, f"/proc/self/fd/{file}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        pass_fds=[file],
        env=_ENVIRONMENT,
        encoding="utf-8",
        errors="replace",
    ) as tool:
        for line in tool.stdout or ():
            yield line.rstrip("\n")[:_MAX_LINE]


def _inside_a_symbol(file: int, offsets: list[int]) -> set[int]:
    """addr2line gives the nearest symbol, which in a stripped library is mostly the wrong one."""
    inside: set[int] = set()
    for table in ((), ("--dynamic",)):
        for line in _output(file, "nm", "--print-size", "--defined-only", "--no-sort", *table):
            if match := re.match(r"([0-9a-f]{16}) ([0-9a-f]{16}) ", line):
                start, size = int(match[1], 16), int(match[2], 16)
                first, end = (bisect.bisect_left(offsets, at) for at in (start, start + size))
                inside.update(offsets[first:end])
        if len(inside) == len(offsets):
            break
    return inside


def _frames(file: int, offsets: list[int]) -> dict[int, Frames]:
    found: dict[int, Frames] = {}
    frames: Frames = []
    lines = _output(file, "addr2line", *map(hex, offsets), "-a", "-f", "-i", "-C", "-e")
    for text in lines:
        if re.fullmatch(r"0x[0-9a-f]+", text):
            frames = found.setdefault(int(text, 16), [])
        else:
            function = "" if text == "??" else text
            place = re.match(r"(?!\?\?:)(.+):(\d{1,9})( \(discriminator \d+\))?$", next(lines, ""))
            path, line = (os.path.normpath(place[1]), int(place[2])) if place else ("", 0)
            frames.append((path, line, function))
    unsure = [offset for offset in offsets if not any(f[1] for f in found.get(offset, ()))]
    for offset in set(unsure) - _inside_a_symbol(file, unsure) if unsure else ():
        found.pop(offset, None)
    return found


def main() -> None:
    task = json.load(sys.stdin)
    os.nice(10)
    mapped = _mapped_files(task["process"]) if task["is_foreign"] else None
    wanted: dict[tuple[str, float], set[int]] = {}
    for path, offset, seen_at in task["addresses"]:
        wanted.setdefault((path, seen_at), set()).add(offset)
    files = {key: _open(task["process"], *key, mapped) for key in wanted}
    if task["is_foreign"]:
        _give_up_privileges()
    _limit_resources(task["memory_bytes"])
    found = {
        key: {} if file is None else _frames(file, sorted(wanted[key]))
        for key, file in files.items()
    }
    answers = [found[path, seen_at].get(offset, []) for path, offset, seen_at in task["addresses"]]
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
