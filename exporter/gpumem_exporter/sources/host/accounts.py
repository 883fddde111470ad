"""User names, from a directory service that may be slow or down."""

import pwd
import time
from collections.abc import Callable, Collection
from pathlib import Path

from .blocking import TimeLimitedReader

_KEEP_SECONDS = 60

Lookup = Callable[[int], str]


def system_lookup(uid: int) -> str:
    """Return a user's name from the system's accounts, or "" if there is none."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return ""


def file_lookup(passwd: Path) -> Lookup:
    """Return a lookup in a passwd file. A container needs the host's file, not its own."""

    def lookup(uid: int) -> str:
        for line in passwd.read_text(errors="replace").splitlines():
            fields = line.split(":")
            if fields[2:3] == [str(uid)]:
                return fields[0]
        return ""

    return lookup


class Accounts:
    """A cache of user names, which never waits long for a lookup."""

    def __init__(self, lookup: Lookup = system_lookup) -> None:
        self._lookup = lookup
        self._look_up = TimeLimitedReader(self._fetch, timeout=0.1, max_stuck=4)
        self._names: dict[int, tuple[float, str]] = {}
        self._error = ""
        self.seconds = 0.0

    def names(self, uids: Collection[int]) -> dict[int, str]:
        """Return the names that are known so far. One that comes late is in the next answer."""
        began = time.monotonic()
        for uid, (fetched, _) in self._names.copy().items():
            if began - fetched > _KEEP_SECONDS:
                del self._names[uid]
        self._look_up([uid for uid in uids if uid not in self._names])
        self.seconds = time.monotonic() - began
        return {uid: self._names[uid][1] for uid in uids if uid in self._names}

    def problem(self) -> str:
        if self._look_up.stuck():
            return "looking up user names is slow; `user` is the uid until the answer comes"
        return self._error

    def _fetch(self, uid: int) -> None:
        try:
            name, self._error = self._lookup(uid), ""
        except OSError as error:
            name, self._error = "", f"can't read the accounts, so `user` is the uid: {error}"
        self._names[uid] = (time.monotonic(), name)
