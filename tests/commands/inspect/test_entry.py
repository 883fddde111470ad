"""Entering real processes: where they wait, what they notice, and what stays behind."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path

import pytest

from gpumem_exporter.commands.inspect import entry, ptrace, trampoline
from gpumem_exporter.commands.inspect.interpreter import find_interpreter
from gpumem_exporter.commands.inspect.target import InspectedProcess
from gpumem_exporter.model.errors import UsageError
from tests.support.tools import eventually, running

SECONDS = 4
# Each waits for SECONDS, and gives True only if nothing interrupted it.
WAITS = {
    "sleep": "time.sleep(SECONDS) is None",
    "lock": "not threading.Event().wait(SECONDS)",
    "select": "select.select([], [], [], SECONDS) == ([], [], [])",
    "epoll": "select.epoll().poll(SECONDS) == []",
    "asyncio": "asyncio.run(asyncio.sleep(SECONDS, True))",
    "poll in C": "libc.poll(None, 0, SECONDS * 1000) == 0",
    "nanosleep in C": "libc.usleep(SECONDS * 10**6) == 0",
}
STATE = "gc.get_threshold(), gc.set_threshold, sys.getswitchinterval(), sys.meta_path[:], dir()"


@contextmanager
def program(code, python=sys.executable):
    """It prints a line when it is ready, and must print nothing to standard error."""
    start = "import asyncio, ctypes, gc, math, os, select, signal, sys, threading, time\n"
    start += f"libc, SECONDS = ctypes.CDLL(None, use_errno=True), {SECONDS}\n"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with running([python, "-c", start + textwrap.dedent(code)], text=True, **pipes) as process:
        assert process.stdout.readline(), process.stderr.read()
        yield process


def finish(process, line=""):
    output, errors = process.communicate(line, timeout=60)
    assert (process.returncode, errors) == (0, "")
    return output.strip()


@contextmanager
def visit(process, timeout=30):
    with (
        closing(InspectedProcess(process.pid)) as target,
        entry.visiting(target, find_interpreter(target), timeout) as reader,
    ):
        yield reader.read()


def enter(process, timeout=30):
    with visit(process, timeout) as record:
        assert (record.walks.count > 0, record.notes) == (True, ())


def belongings(process):
    return [sorted(os.listdir(f"/proc/{process.pid}/{each}")) for each in ("task", "fd")]


def check_wait(wait, python=sys.executable):
    code = f"""
        began = time.monotonic()
        print(flush=True)
        print({WAITS[wait]}, time.monotonic() - began, flush=True)
        input()
    """
    with program(code, python) as process:
        time.sleep(SECONDS / 2)
        enter(process)
        result, seconds = finish(process, "\n").split()
    assert result == "True"
    assert SECONDS <= float(seconds) < SECONDS * 1.45  # a wait that began anew would take 1.5


@pytest.mark.long
@pytest.mark.parametrize("wait", WAITS)
def test_the_only_thread_waits_on_for_the_time_that_was_left(wait):
    check_wait(wait)


@pytest.mark.parametrize(
    "wait", ["libc.read(0, buffer, 1)", "libc.epoll_wait(poller.fileno(), buffer, 1, -1)"]
)
def test_an_endless_wait_in_c_is_not_interrupted_and_keeps_errno(wait):
    code = f"""
        buffer, poller = ctypes.create_string_buffer(12), select.epoll()
        poller.register(0, select.EPOLLIN)
        ctypes.set_errno(77)
        print(flush=True)
        print({wait}, ctypes.get_errno())
    """
    with program(code) as process:
        enter(process)
        assert finish(process, "\n") == "1 77"


def test_a_thread_that_only_computes_keeps_its_registers():
    code = """
        done = []
        signal.signal(signal.SIGTERM, lambda *_: done.append(1))
        def total():
            return sum(n * 1.5 / 7 + n**0.5 for n in range(2000))
        right = total()
        print(flush=True)
        while not done:
            assert total() == right
    """
    with program(code) as process:
        for _ in range(5):
            enter(process)
        process.terminate()
        finish(process)


def test_it_leaves_no_thread_file_or_setting_behind():
    code = f"""
        before = None
        for gen0 in 900, 1100:
            gc.set_threshold(gen0)
            before = {STATE}
            input("\\n")
            assert before == ({STATE}), before
    """
    with program(code) as process:
        before = belongings(process)
        enter(process)
        eventually(lambda: belongings(process) == before)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline()
        enter(process)
        eventually(lambda: belongings(process) == before)
        finish(process, "\n")


def die_in_child(process, owner, name, at_call):
    """Inspect from a fork that gets SIGKILL before that call. Return whether it came so far."""
    if not (child := os.fork()):
        calls, original = count(), getattr(owner, name)

        def deadly(*arguments):
            if next(calls) == at_call:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        try:
            setattr(owner, name, deadly)
            enter(process, timeout=8)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:This process")
def test_sigkill_at_each_step_harms_nothing_and_leaves_nothing():
    code = f"""
        before = None
        before = {STATE}
        print(flush=True)
        assert libc.poll(ctypes.byref(ctypes.c_uint64(1 << 32)), 1, 600_000) == 1  # its input
        assert before == ({STATE})
    """
    with program(code) as process:
        before = belongings(process)
        steps = [
            *((ptrace, "_ptrace", call) for call in (1, 2, 3, 4, 30, 200)),
            (ptrace.StoppedThread, "set_registers", 1),
            (ptrace, "suppress", 0),  # the thread is on its way, but not yet let go
            (entry, "_await_mailbox", 0),
            (os, "pwrite", 1),  # the letter is not whole
            (entry.RecordReader, "read", 0),
            (entry.RecordReader, "close", 0),  # in the middle of the visit
        ]
        for step in steps:
            assert die_in_child(process, *step), step
        eventually(lambda: belongings(process) == before)
        enter(process)
        eventually(lambda: belongings(process) == before)
        finish(process, "\n")


def test_it_gives_up_on_native_code_that_keeps_the_gil_and_the_program_goes_on():
    code = """
        buffer, read = ctypes.create_string_buffer(1), ctypes.PyDLL(None).read
        print(flush=True)
        print(read(0, buffer, 1), flush=True)
        input()
    """
    with program(code) as process:
        eventually(lambda: Path(f"/proc/{process.pid}/syscall").read_text().startswith("0 "))
        with pytest.raises(UsageError, match=r"gave up .* keeping the GIL"):
            enter(process, timeout=1.5)
        assert finish(process, "\n\n") == "1"


def test_a_thread_that_waits_for_a_lock_of_glibcs_is_not_borrowed():
    code = """
        mutex = ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        print(flush=True)
        libc.pthread_mutex_lock(mutex)
    """
    with program(code) as process:
        eventually(lambda: Path(f"/proc/{process.pid}/syscall").read_text().startswith("202 "))
        with pytest.raises(UsageError, match="no thread came to a safe point"):
            enter(process, timeout=0.6)


def test_a_program_can_fork_and_exit_during_a_visit():
    code = f"""
        before = None
        before = {STATE}
        input("\\n")
        if not os.fork():
            links = [os.path.realpath(f"/proc/self/fd/{{n}}") for n in range(20)]
            os._exit(before[:2] + before[3:4] != ({STATE})[:2] + (sys.meta_path,)
                     or "gpumem" in str(links))
        print(os.wait()[1])
    """
    quiet = "import warnings; warnings.simplefilter('ignore')\n"  # of a fork among threads
    with program(quiet + textwrap.dedent(code)) as process, visit(process):
        assert finish(process, "\n") == "0"


def test_a_second_visitor_is_refused():
    with program("input('\\n')") as process, ExitStack() as visits:
        visits.enter_context(visit(process))
        with pytest.raises(UsageError, match="another `inspect`"):
            enter(process)


def test_a_programs_file_with_a_standard_name_is_not_run(tmp_path):
    (tmp_path / "json.py").write_text("print('ran')")
    with program(f"sys.path.insert(0, {str(tmp_path)!r}); input('\\n')") as process:
        with pytest.raises(UsageError, match=r"json\.py hides the standard module"):
            enter(process)
        assert finish(process, "\n") == ""


def test_the_trampolines_bytes_are_its_assembly(tmp_path):
    source = [".intel_syntax noprefix", *re.findall(r"\| (.*)", trampoline.LISTING)]
    source += [f"{name}: .quad {n}" for n, name in enumerate(trampoline.FUNCTIONS)]
    text = "\n".join([*source, ".balign 8, 0", ""])
    subprocess.run(["as", "-o", "code.o"], input=text.encode(), cwd=tmp_path, check=True)
    subprocess.run(["objcopy", "-Obinary", "-j.text", "code.o", "code"], cwd=tmp_path, check=True)
    addresses = {name: n for n, name in enumerate(trampoline.FUNCTIONS)}
    assert (tmp_path / "code").read_bytes() == trampoline.code(addresses)
