"""The reader against records that real processes hold, honest or not."""

import fcntl
import json
import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.inspect import BoolType, FloatType, IntType, StructType, type_info

from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.sources.probe import parse
from gpumem_exporter.sources.probe.parse import MAX_POOLS, MAX_SITES, parse_record
from gpumem_exporter.sources.probe.reader import SLOT_BYTES, open_record
from tests.support.exporter import WITHOUT_CAPABILITIES, environment
from tests.support.probed import slot, with_probe
from tests.support.tools import eventually, running

POOL = {"framework": "torch", "device": 0, "live_bytes": 5}
GOOD = {"time": 1.5, "ending": "running", "pools": [POOL]}


@pytest.fixture
def forge():
    """Makes a record's file in this very process."""
    files = []

    def make(pid=None, size=2 * SLOT_BYTES, seals=fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK):
        files.append(os.memfd_create(f"gpumem-probe:{pid or os.getpid()}", os.MFD_ALLOW_SEALING))
        os.ftruncate(files[-1], size)
        fcntl.fcntl(files[-1], fcntl.F_ADD_SEALS, seals)
        os.pwrite(files[-1], slot(GOOD), 0)
        return files[-1]

    yield make
    for file in files:
        os.close(file)


def test_the_last_write_outlives_a_kill(puppet):
    child = puppet(env=with_probe())
    with closing(open_record(child.pid)) as reader:
        child.do("__import__('counted_pool').CountedPool(100).allocate(7)")
        eventually(lambda: reader.read().pools)
        child.kill()
        [pool] = reader.read().pools
        assert (pool.live_bytes, pool.limit_bytes) == (7 * 2**20, 100 * 2**20)
        assert reader.read() is reader.read()
    assert open_record(child.pid) is None


def test_no_probe_is_told_from_no_permission(puppet):
    assert open_record(puppet().pid) is None
    hidden = puppet(env=with_probe())
    hidden.do("libc.prctl(4, 0)")  # not dumpable, as another user's process is not
    code = (
        f"from gpumem_exporter.sources.probe.reader import open_record; open_record({hidden.pid})"
    )
    command = [*WITHOUT_CAPABILITIES, sys.executable, "-c", code]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert "PermissionError" in done.stderr


def test_a_child_does_not_speak_with_its_parents_record(puppet):
    parent = puppet(env=with_probe())
    unhooked = parent.do("libc.fork() or libc.pause()")  # Python's fork handlers do not run
    assert open_record(unhooked) is None
    with (
        closing(open_record(parent.pid)) as first,
        closing(open_record(parent.do("fork()"))) as its,
    ):
        assert not first.same_file(its)


def test_a_pid_that_differs_in_a_container():
    program = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    command = ["unshare", "-Urpf", "--kill-child", sys.executable, "-c", program]
    with running(command, env=environment(with_probe()), stdout=subprocess.PIPE) as outer:
        assert outer.stdout.readline() == b"1\n"
        [inner] = psutil.Process(outer.pid).children()
        with closing(open_record(inner.pid)) as reader:
            assert reader.read().ending == "running"
        outer.kill()


def test_a_fifo_in_disguise_is_never_opened(tmp_path):
    """With a root of its own, a process can give any file the very name of a record."""
    program = f"""
import ctypes, os, time
libc, name = ctypes.CDLL(None), f"memfd:gpumem-probe:{{os.getpid()}}"
assert libc.mount(b"none", b"{tmp_path}", b"tmpfs", 0, None) == 0
os.chdir("{tmp_path}"); os.mkfifo(name); file = os.open(name, os.O_PATH); os.unlink(name)
assert libc.umount2(b"{tmp_path}", 2) == 0
print(os.readlink(f"/proc/self/fd/{{file}}"), flush=True); time.sleep(60)
"""
    with running(
        ["unshare", "-Urm", sys.executable, "-c", program], stdout=subprocess.PIPE
    ) as liar:
        assert liar.stdout.readline().decode() == f"/memfd:gpumem-probe:{liar.pid} (deleted)\n"
        assert open_record(liar.pid) is None


@pytest.mark.parametrize("fault", [{"pid": 1}, {"size": 2**40}, {"size": 4096}, {"seals": 0}])
def test_a_file_that_is_not_a_record_is_not_held(fault, forge):
    forge(**fault)
    before = os.listdir("/proc/self/fd")
    assert open_record(os.getpid()) is None
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    "newer",
    [
        slot(GOOD | {"time": 2}, 2)[:-9],
        slot(GOOD | {"time": 2}, 2, version=2),
        slot(b"[" * 60_000, 2),
        slot(b'{"time": ' + b"9" * 60_000 + b"}", 2),
        slot(b"\xff\xfe", 2),
        slot(GOOD | {"time": float("nan")}, 2),
        slot(GOOD | {"time": 2, "pools": [POOL | {"live_bytes": -1}]}, 2),
        slot(GOOD | {"time": 2, "pools": [POOL | {"framework": "<script>"}]}, 2),
        slot(GOOD | {"time": 2, "pools": [POOL, POOL]}, 2),
        slot(GOOD, 2)[:16] + b"\xff" * 8,
    ],
    ids=range(10),
)
def test_a_bad_write_leaves_the_last_good_record(newer, forge):
    file = forge()
    with closing(open_record(os.getpid())) as reader:
        assert reader.read().time == 1.5
        os.pwrite(file, newer, SLOT_BYTES)
        assert reader.read().time == 1.5
        os.pwrite(file, slot(GOOD | {"time": 3}, 3), 0)
        assert reader.read().time == 3


def test_lists_and_texts_are_cut_short():
    site = {"file": "x" * 9000 + "\ud800.py", "line": 1}
    pools = [POOL | {"device": device, "sites": [site] * 50} for device in range(100)]
    record = parse_record(json.dumps(GOOD | {"pools": pools}).encode())
    assert (len(record.pools), len(record.pools[0].sites)) == (MAX_POOLS, MAX_SITES)
    assert record.pools[0].sites[0].file.encode() == b"x" * 508 + b"?.py"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=6,
)


@given(st.sampled_from([*GOOD, *POOL, "failure", "notes", "sites", "samples", "gpu_uuid"]), JSON)
def test_any_value_gives_a_typed_record_or_none(key, value):
    record = parse_record(json.dumps(GOOD | {"pools": [POOL | {key: value}], key: value}).encode())
    for pool in record.pools if record else ():
        assert (type(pool.live_bytes), type(pool.gpu_uuid)) == (int, str)


def test_retainers_are_bounded_and_unknown_words_get_plain_ones():
    retainer = {"path": "x" * 999, "reason": "new", "trend": "new", "history": [[1, 2, 3]] * 99}
    failure = {"time": 1, "contents": {"time": 1, "breakdown": {"optimizer": 7, "<b>": 1}}}
    body = {**GOOD, "retainers": [retainer] * 99, "failure": failure}
    record = parse_record(json.dumps(body).encode())
    first, breakdown = record.retainers[0], record.failure.contents.breakdown
    assert (len(record.retainers), len(first.path), len(first.history)) == (16, 200, 64)
    assert (first.reason, first.trend) == ("reference", "steady")
    assert (sum(breakdown.values()), breakdown["optimizer"]) == (7, 7)
    assert parse_record(json.dumps({**GOOD, "retainers": [{"path": 1}]}).encode()) is None


def test_no_field_of_the_model_escapes_the_limits():
    """The reader takes its fields from the model, so a new text or list must be given a limit."""

    def unlimited(struct):
        for field in struct.fields:
            options = getattr(field.type, "types", [field.type])
            inner = getattr(options[0], "item_type", options[0])
            is_limited = field.name in parse._CLEANERS or field.name in parse._FIELD_TYPES
            if not (is_limited or isinstance(options[0], (IntType, FloatType, BoolType))):
                yield field.name
            if isinstance(inner, StructType):
                yield from unlimited(inner)

    assert list(unlimited(type_info(parse._schema(Record)))) == []


def test_a_probe_cannot_speak_for_the_native_tracer():
    failure = {"time": 1, "total_bytes": 9, "site": {"file": "a.py", "line": 1, "native": "<b>"}}
    failure = parse_record(json.dumps(GOOD | {"failure": failure}).encode()).failure
    assert (failure.total_bytes, failure.site.native) == (None, "")
