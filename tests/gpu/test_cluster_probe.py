"""The probe as a cluster turns it on, by PYTHONPATH alone, read as the exporter reads it."""

import linecache
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from gpumem_exporter.sources.probe.reader import open_record
from tests.gpu.zoo.cases import FOLDER
from tests.support.exporter import environment
from tests.support.probed import with_probe
from tests.support.tools import eventually, running

LEAKS = {
    ("with_torch.py", "kept_outputs"): "kept_outputs",
    ("with_jax.py", "fills_its_pool"): "jax_loop",
    ("with_cupy.py", "kept_frames"): "cupy_solver",
}
HEALTHY = ("torch_healthy.py", "longer_inputs")


@pytest.fixture(scope="module")
def readers():
    with ExitStack() as stack:

        def start(file, name):
            command = [sys.executable, FOLDER / file, name]
            process = stack.enter_context(running(command, env=environment(with_probe())))
            return stack.enter_context(closing(eventually(lambda: open_record(process.pid))))

        yield {program: start(*program) for program in (*LEAKS, HEALTHY)}


@pytest.mark.parametrize("program", LEAKS, ids=" ".join)
def test_the_line_and_the_gpu_are_named(program, readers):
    def named():
        record = readers[program].read()
        return (
            [pool for pool in record.pools if pool.sites and pool.sites[0].growing]
            if record
            else []
        )

    [pool] = eventually(named, 90)
    site = pool.sites[0]
    assert linecache.getline(site.file, site.line).endswith(f"# leaks: {LEAKS[program]}\n")
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    assert any(map(pool.is_on, subprocess.check_output(query, text=True).split()))


def test_flat_live_bytes_get_no_stacks(readers):
    eventually(lambda: readers[HEALTHY].read().ending == "exited", 90)
    record = readers[HEALTHY].read()
    assert (record.recording, any(site.growing for site in record.pools[0].sites)) == (False, False)
