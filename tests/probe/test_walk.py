"""What walks name in ordinary programs. A bytearray stands in for a tensor."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support.exporter import environment
from tests.support.tools import ROOT

MIB = 2**20
PRELUDE = """
import asyncio, collections, functools, json, sys, threading, time, types
from tests.support.walked import retainers, walk
def block(mib=1): return bytearray(mib * 2**20)
class Box:
    def __init__(self, **fields): vars(self).update(fields)
"""


def run(code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout


def found(setup, step, then="", search=False):
    """The retainers, best first, after six steps with a walk before the first and after each."""
    walk = f"walk({search})"
    steps = f"{walk}\nfor step in range(6):\n{textwrap.indent(step, '    ')}\n    {walk}"
    return json.loads(run(f"{setup}\n{steps}\n{then}\nprint(json.dumps(retainers()))"))


@pytest.mark.parametrize(
    ("setup", "step", "path", "reason"),
    [
        ("meter = Box(history=[])", "meter.history.append(block())", "meter.history[*]", ""),
        ("by_user = {}", "by_user[step] = Box(keys=block())", "by_user[*]", ""),
        ("logs = {'a': [], 'b': []}", "logs['a'].append(block())", "logs[*][*]", ""),
        ("class Data: cache = {}", "Data.cache[step] = block()", "Data.cache[*]", ""),
        (
            "class Slots: __slots__ = ('kept',)\nit = Slots(); it.kept = set()",
            "it.kept.add(Box(data=block()))",
            "it.kept[*]",
            "",
        ),
        (
            "def make():\n    seen = []\n    return lambda item: seen.append(item)\nlog = make()",
            "log(block())",
            "log.<closure>.seen[*]",
            "",
        ),
        ("def log(item, seen=[]): seen.append(item)", "log(block())", "log.__defaults__[*][*]", ""),
        ("last = None", "last = Box(before=last, data=block()); last.before", "last.before", ""),
        (
            "class Page:\n    @functools.cache\n    def score(self): self.data = block()",
            "Page().score()",
            "Page.score[*]",
            "cache",
        ),
        (
            "errors = []\ndef handle(): data = block(); 1 / 0",
            "try: handle()\nexcept Exception as error: errors.append(error)",
            "errors[*]",
            "traceback",
        ),
        (
            "_ih, _oh = [], {}; Out = _oh",
            "_ = _oh[step] = globals()[f'_{step}'] = block()",
            "Out[*]",
            "notebook_output",
        ),
    ],
)
def test_a_leak_is_named_by_its_outermost_container(setup, step, path, reason):
    first = next(iter(found(setup, step).values()))
    assert first["path"].startswith(path)
    assert (first["reason"], first["trend"]) == (reason or "reference", "accumulating")
    assert 4 * MIB <= first["growth_bytes"] <= 6 * MIB


@pytest.mark.parametrize(
    ("setup", "step", "then", "trend"),
    [
        ("kept = []", "kept.append(block())", "walk(); walk()", "accumulating"),
        ("", "kept = block(step + 1)", "", "enlarging"),
        ("", "kept = [block() for _ in range(step + 1)]", "", "enlarging"),
        ("kept = collections.deque(maxlen=99)", "kept.append(block())", "", "bounded"),
        (
            "kept = []",
            "kept.append(block())",
            "time.sleep(1)\nfor _ in range(4): kept.append(block()); del kept[0]; walk()",
            "bounded",
        ),
        ("kept = []", "kept.append(block())", "del kept; walk()", "released"),
        (
            "kept = []",
            "kept.append(block())",
            "kept.clear()\nfor _ in range(5): kept.append(block()); walk()",
            "released",
        ),
        ("", "kept = block(1 + step % 2)", "", "steady"),
        ("kept = block(9)", "pass", "", "steady"),
    ],
)
def test_trends(setup, step, then, trend):
    [retainer] = found(setup, step, then).values()
    assert retainer["trend"] == trend


def test_a_leak_outranks_a_larger_model_that_loaded_before_it():
    setup = "layers, kept = [], []\nfor _ in range(3): layers.append(block(4)); walk()"
    step = "time.sleep(0.1); kept.append(block())"
    assert list(found(setup, step))[:2] == ["kept[*]", "layers[*]"]


def test_a_leak_inside_a_large_owner_is_named_there():
    setup = "walk(); model = Box(weights=block(50), cache=[]); model.weights"
    assert next(iter(found(setup, "model.cache.append(block())"))) == "model.cache[*]"


def test_garbage_is_found_and_left_alone():
    step = "cycle = Box(data=block()); cycle.me = cycle; del cycle"
    then = "import gc; assert gc.collect() >= 6"
    garbage = found("", step, then, search=True)["<Box>"]
    assert (garbage["reason"], garbage["count"], garbage["bytes"]) == ("garbage", 6, 6 * MIB)


def test_an_object_that_only_native_code_holds_is_not_garbage():
    step = "ctypes.pythonapi.Py_IncRef(ctypes.py_object(Box(data=block())))"
    assert found("import ctypes", step, search=True)["<Box>"]["reason"] == "native"


def test_a_librarys_global_is_found_by_the_search():
    step = "json.decoder.__dict__.setdefault('seen', []).append(block(20))"
    retainer = found("", step, search=True)["json.decoder.seen[*]"]
    assert (retainer["trend"], retainer["in_library"]) == ("accumulating", True)


def test_of_containers_with_no_bytes_only_those_of_a_librarys_objects_are_named():
    setup = "import yaml; results, losses = {}, []"
    [retainer] = found(setup, "results[step] = (yaml.Mark(*'abcdef'), 1); losses += [0.5]").values()
    facts = [retainer[key] for key in ("path", "reason", "memory", "item", "growth_count")]
    assert facts == ["results[*]", "opaque", "unknown", "Mark", 6]


def test_a_large_container_is_sampled_and_what_its_items_share_is_counted_once():
    setup = "shared = block(9); rows = [(bytearray(5000), shared) for _ in range(20_000)]"
    rows = found(setup + "; del shared", "pass")["rows[*]"]
    assert (rows["count"], rows["estimated"]) == (20_000, True)
    assert rows["bytes"] == pytest.approx(20_000 * 5000 + 9 * MIB, rel=0.05)


def test_no_name_that_came_from_data_is_published():
    step = """\
name = "sec" + "ret" * (step + 1)
table[name] = block(); setattr(holder, name, block()); globals()[name] = block()"""
    retainers = found("table, holder = {}, types.SimpleNamespace()", step)
    assert retainers.keys() == {"table[*]", "holder.*", "globals()[*]"}
    assert "secret" not in json.dumps(retainers)


def test_a_foreign_thread_sees_the_variables_of_functions_and_of_waiting_coroutines():
    code = """
        def walk_elsewhere():
            thread = threading.Thread(target=walk); thread.start(); thread.join()
        def handle(alias):
            walk_elsewhere()
        async def serve():
            sessions = []
            for step in range(6):
                sessions.append(block())
                handle(sessions) if step % 2 else await asyncio.to_thread(walk)
        asyncio.run(serve())
        walk()
        print(json.dumps(retainers()))
    """
    [retainer] = json.loads(run(code)).values()
    facts = [retainer[key] for key in ("path", "function", "trend", "count", "ended")]
    assert facts == ["sessions[*]", "serve", "accumulating", 6, True]


def test_a_walk_that_runs_out_of_time_says_so_and_takes_nothing_for_released():
    then = """\
from tests.support import walked
walked.walker._VARIABLES_SECONDS = 0
walk()
assert walked._walker.describe()["walks"]["stopped_short"]"""
    assert found("kept = []", "kept.append(block())", then)["kept[*]"]["trend"] == "accumulating"


def test_an_object_that_the_program_dropped_during_a_walk_is_freed_on_the_main_thread():
    code = """
        from gpumem_exporter.probe.agent.pause import let_go
        class Noisy:
            def __del__(self): print(threading.current_thread().name)
        thread = threading.Thread(target=let_go, args=([Noisy()],))
        thread.start(); thread.join(); time.sleep(0.01)
        print("end")
    """
    assert run(code) == "MainThread\nend\n"


def test_beside_data_that_no_walk_can_finish_a_release_is_still_seen():
    setup = """\
from tests.support import walked
walked.walker._VARIABLES_SECONDS = 0.3
data = None
for _ in range(500_000): data = [data]
kept = []"""
    then = 'del kept; walk(); assert walked._walker.describe()["walks"]["stopped_short"]'
    assert found(setup, "kept.append(block())", then)["kept[*]"]["trend"] == "released"


def test_a_variable_that_outgrows_the_walk_is_marked_as_partly_seen():
    then = """\
for _ in range(500_000): kept[-1] = [kept[-1]]
from tests.support import walked
walked.walker._VARIABLES_SECONDS = 0.3
walk()"""
    setup, step = "kept = []", "kept.append(block())"
    assert not found(setup, step)["kept[*]"]["partly_seen"]
    assert found(setup, step, then)["kept[*]"]["partly_seen"]


def test_a_main_module_that_replaces_a_launchers_is_the_users():
    setup = """\
launcher = sys.modules["__main__"]
launcher.__file__ = "/lib/site-packages/launcher.py"
walk()
sys.modules["__main__"] = types.ModuleType("__main__")
vars(sys.modules["__main__"]).update(_ih=[], _oh={})"""
    assert next(iter(found(setup, "sys.modules['__main__']._oh[step] = block()"))) == "Out[*]"
