"""The exporter, on a real process that a copy of the tracer was preloaded into."""

import fcntl
import json
import os
import random
import subprocess
import sys
import time

import pytest

from gpumem_exporter.model.native import Address
from gpumem_exporter.node.native_traces import TracedProcess
from gpumem_exporter.sources.native.reader import TRACE_BYTES, open_trace
from gpumem_exporter.sources.native.symbols import OTHERS_PROGRAM, OWN_PROGRAM, Symbolizer
from tests.support.exporter import run
from tests.support.native import PROGRAMS, UUIDS, marked_line
from tests.support.tools import eventually, running

SOLVER = PROGRAMS / "solver.c"


@pytest.fixture
def start_solver(toolchain, driver, tmp_path):
    assert run("run", "--copy-probe", tmp_path / "probe").returncode == 0
    variables = {"LD_PRELOAD": f"{tmp_path}/probe/native/libgpumem-${{PLATFORM}}.so"}
    driver.devices[0].uuid, driver.devices[0].total_mib = UUIDS[0], 10240
    driver.save()
    return lambda *words: running([toolchain.compile("solver.c"), *words], env=variables)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["leak", "streams"])
def test_the_page_names_the_native_site_and_no_folder(start_solver, driver, serve, mode):
    site = f"solver.c:{marked_line(SOLVER, mode.upper())}"
    exporter = serve(config="growth: {step_seconds: 0.25}")
    with start_solver(mode, "2000") as solver:
        began = time.monotonic()

        def is_named(scrape):
            driver.charge(solver.pid, 700 + 240 * (time.monotonic() - began))
            return f"Where: {site}." in scrape.text

        scrape = exporter.until(is_named, timeout=35)
        assert scrape.labels("process_site_growth_bytes", pid=solver.pid)["site"] == site
        served = [scrape.text, exporter.get("/"), exporter.get("/api/v1/node")]
    assert all("solver.c" in text and str(PROGRAMS) not in text for text in served)


@pytest.mark.long
def test_a_failure_on_an_empty_card_is_a_certain_exit(start_solver, driver, serve):
    exporter = serve()
    with start_solver("huge_later", "100") as solver:
        driver.charge(solver.pid, 700)
        exporter.until(lambda scrape: scrape.owner(solver.pid))
        assert solver.wait() == 1
    driver.free(solver.pid)
    exporter.until(lambda s: s.find("out_of_memory_total", cause="large_request", certain="true"))


def test_the_exporter_names_only_files_that_the_process_has_mapped(toolchain):
    library = toolchain.compile("library.c", "-shared", "-fPIC", name="libunmapped.so")
    offset = int(subprocess.getoutput(f"nm {library} | grep fit_model").split()[0], 16)
    address = Address(str(library), offset, time.time())

    def name(trust, pid, wanted=address):
        request = Symbolizer(trust).ask(pid, [wanted])
        request.done.wait()
        return [frame.function for frame in request.names[wanted]]

    assert name(OWN_PROGRAM, os.getpid()) == ["fit_model"]
    assert name(OWN_PROGRAM, os.getpid(), address._replace(seen_at=1)) == []  # rebuilt since
    assert name(OTHERS_PROGRAM, os.getpid()) == []
    code = f"import ctypes; ctypes.CDLL({str(library)!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running([sys.executable, "-c", code], **pipes) as program:
        program.stdout.readline()
        assert name(OTHERS_PROGRAM, program.pid) == ["fit_model"]


@pytest.mark.parametrize("seed", range(3))
def test_a_trace_of_nonsense_gives_bounded_text(seed):
    noise, used = random.Random(seed), 4096
    file = os.memfd_create(f"gpumem-trace:{os.getpid()}", os.MFD_ALLOW_SEALING)
    os.ftruncate(file, TRACE_BYTES)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
    # Small numbers and letters, so that much of it passes the reader's checks.
    letters = b"\0\0\0\0\0\0\1\2/a7\\U\xff\n"
    body = bytes(noise.choices(letters, k=2**20))
    os.pwrite(file, body * (TRACE_BYTES // len(body)), 0)
    os.pwrite(file, b"GPUN\1\0\0\0" + used.to_bytes(4, "little"), 0)
    reader = open_trace(os.getpid())
    os.close(file)
    traced = TracedProcess(os.getpid(), reader, Symbolizer(OTHERS_PROGRAM))
    trace = eventually(lambda: traced.update(has_probe=False))
    reader.close()
    assert trace.outstanding
    assert len(json.dumps(trace, ensure_ascii=False).encode()) < 100_000
