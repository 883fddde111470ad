"""For programs that walk themselves. On a machine with no GPU, all their memory is the host's."""

import gc
import threading

from gpumem_exporter.probe.agent import pause, walker
from gpumem_exporter.probe.agent.arrays import HOST

# What a walk finds must not depend on how busy the machine is. A benchmark checks its speed.
walker._VARIABLES_SECONDS = walker._SEARCH_SECONDS = 30
pause._SWITCH_SECONDS = 1
gc.disable()
_walker = walker.Walker()


def walk(search=False):
    _walker.walk(None if search else {}, may_search=search)


def walk_pool(live_bytes):
    _walker.walk({HOST: live_bytes}, may_search=False)


def retainers():
    found = {}
    for retainer in _walker.describe()["retainers"]:
        found.setdefault(retainer["path"], retainer)
    return found


def contents(live_bytes):
    """As if an allocation had failed on this thread just now."""
    _walker.walk({HOST: live_bytes}, False, walker.Failure(HOST, live_bytes, threading.get_ident()))
    return _walker.contents
