"""The C library's record of each call, by each way to reach the driver, also under sanitizers."""

import platform
import re
import subprocess
import sys
from contextlib import closing

import pytest

from gpumem_exporter.probe.native import build
from gpumem_exporter.sources.native.reader import open_trace
from tests.support.native import PRELOAD, UUIDS, Toolchain, cuda_headers, outstanding
from tests.support.tools import running

MIB = 2**20
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
HANDLES = {"context": 1, "stream": 2, "graph": 1, "module": 1}
EXPECTED = {
    "allocated": {"device": 15 * MIB, "managed": 16 * MIB, "pinned": 7 * MIB},
    "freed": {},
    "arrays": {"device": (1 + 2 + 4 + 1) * MIB},
    "mapped": {"device": 6 * MIB, "pinned": 2 * MIB},
    "unmapped": {},
    "handles": {"device": 7 * MIB, **HANDLES},
    "primary reset": {"device": 6 * MIB, **HANDLES},
    "context destroyed": {"device": 5 * MIB},
    "primary released": {"device": 4 * MIB},  # stream-ordered memory outlives every context
}
ROUTES = {
    "linked": [],
    "linked_per_thread": ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"],
    "dlsym": ["-DBY_DLSYM"],
    "look_up": ["-DBY_LOOK_UP=0"],
    "look_up_per_thread": ["-DBY_LOOK_UP=2"],
}


def at_each_pause(toolchain, *command, preload=PRELOAD):
    variables = {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": str(toolchain.folder)}
    found = {}
    with running(command, env=variables, **PIPES) as program:
        for name in program.stdout:
            found[name.strip()] = outstanding(program.pid)
            program.stdin.write("\n")
        assert program.wait() == 0
    return found


@pytest.mark.parametrize("route", ROUTES)
def test_every_call_is_recorded(toolchain, route):
    program = toolchain.compile("every_call.c", *ROUTES[route], name=route)
    assert at_each_pause(toolchain, program) == EXPECTED


def test_threads_and_forks_lose_nothing_and_add_nothing(toolchain):
    program = toolchain.compile("threads_and_forks.c")
    assert at_each_pause(toolchain, program) == {"done": {"device": 6 * MIB}}


@pytest.mark.long
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sanitizers_find_nothing(tmp_path, sanitizers):
    flags = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g")
    build.build(tmp_path, flags=(*flags, "-Wall", "-Wextra", "-Werror"))
    toolchain, preload = Toolchain(tmp_path, *flags), str(tmp_path / build.PRELOAD_NAME)
    # ThreadSanitizer can't place its shadow memory under the widest address randomisation.
    fixed = ("setarch", platform.machine(), "--addr-no-randomize", "env", f"LD_PRELOAD={preload}")
    for route in ("linked", "look_up"):
        program = toolchain.compile("every_call.c", *ROUTES[route])
        assert at_each_pause(toolchain, *fixed, program, preload="") == EXPECTED
    for source in ("threads_and_forks.c", "slow_paths.c"):
        found = at_each_pause(toolchain, *fixed, toolchain.compile(source), preload="")
        assert found == {"done": {"device": 6 * MIB}}


@pytest.mark.parametrize("order", ["{first}:{second}:{ours}", "{first}:{ours}:{second}"])
def test_other_preloaded_libraries_work_and_nothing_counts_twice(toolchain, order):
    first, second = (
        toolchain.compile("interposer.c", "-shared", "-fPIC", f'-DNAME="{name}"', name=f"{name}.so")
        for name in ("first", "second")
    )
    preload = order.format(first=first, second=second, ours=PRELOAD)
    found = at_each_pause(toolchain, toolchain.compile("every_call.c"), preload=preload)
    assert found == {f"first second {name}": totals for name, totals in EXPECTED.items()}


def python_with_driver(toolchain, code):
    start = (
        "from ctypes import *\n"
        f"cuda, made = CDLL({str(toolchain.libcuda)!r}), c_void_p()\n"
        "cuda.cuDevicePrimaryCtxRetain(byref(made), 1), cuda.cuCtxSetCurrent(made)\n"
    )
    command = [sys.executable, "-c", f"{start}{code}\nprint(flush=True), input()"]
    return running(command, env={"LD_PRELOAD": PRELOAD}, **PIPES)


def test_a_deep_python_stack_keeps_both_its_ends(toolchain):
    code = (
        "def descend_with_a_long_name_that_takes_room(depth):\n"
        "    if depth: return descend_with_a_long_name_that_takes_room(depth - 1)\n"
        "    cuda.cuMemAlloc_v2(byref(made), 512)\n"
        "descend_with_a_long_name_that_takes_room(300)"
    )
    with python_with_driver(toolchain, code) as program:
        program.stdout.readline()
        with closing(open_trace(program.pid)) as reader:
            [usage] = reader.read().usages
            frames = reader.stack(usage).python
    assert usage.gpu_uuid == UUIDS[1].removeprefix("GPU-")
    assert (frames[0].line, frames[-1]) == (6, ("<string>", 7, "<module>"))


@pytest.mark.long
def test_calls_beyond_the_tables_size_are_counted_as_dropped(toolchain):
    code = "for _ in range(2**19 + 9): cuda.cuMemAlloc_v2(byref(made), 1)"
    with python_with_driver(toolchain, code) as program:
        program.stdout.readline()
        with closing(open_trace(program.pid)) as reader:
            reading = reader.read()
    assert (sum(usage.calls for usage in reading.usages), reading.dropped) == (2**19 - 1, 10)


def test_a_leak_gets_its_stack_among_many_allocations_that_get_none(toolchain):
    code = (
        "for step in range(100_000):\n"
        "    cuda.cuMemAllocAsync(byref(made), 4096, None), cuda.cuMemFreeAsync(made, None)\n"
        "    if step % 5000 == 0: cuda.cuMemAllocAsync(byref(made), 2**20, None)"
    )
    with python_with_driver(toolchain, code) as program:
        program.stdout.readline()
        with closing(open_trace(program.pid)) as reader:
            usages = reader.read().usages
    assert [(u.has_stack, u.calls) for u in usages if u.calls] == [(True, 20)]
    assert any(not usage.has_stack for usage in usages)


def test_the_table_of_calls_agrees_with_cudas_headers():
    rows = re.findall(r"ROW\((cu\w+), (\w+), (\d+),", (build.SOURCES / "calls.h").read_text())
    header, types = ((cuda_headers() / name).read_text() for name in ("cuda.h", "cudaTypedefs.h"))
    assert len(rows) > 40
    for symbol, name, since in rows:
        assert re.search(rf"\b{symbol.removesuffix('_ptsz')}\b", header), symbol
        forms = re.findall(rf"\*PFN_{name}_v(\d+)(?:_ptsz)?\)\((.*)\);", types)
        assert since in dict(forms), symbol
        assert all(parameters.count(",") < 6 for _, parameters in forms), symbol
    # Whatever a program gets today by a traced call's name must be exported too.
    symbols = {symbol for symbol, _, _ in rows}
    for name in {name for _, name, _ in rows}:
        for target in re.findall(rf"#define {name} +(\S+)", header):
            newest = f"{name}_ptsz" if "PTSZ" in target else target
            assert newest in symbols or name == "cuGetProcAddress", newest
