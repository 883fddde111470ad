"""Ordinary programs do the same alone and under `run`: output, files and exit status.

To add one, put a file in programs/ that imports `workload` and prints what must not change. It
runs in an empty folder. tests/differential/run installs conda-forge's Pythons and runs them all.
"""

import subprocess
import sys
from pathlib import Path

import coverage
import pytest

from tests.support.exporter import COMMAND, environment
from tests.support.native import Toolchain
from tests.support.probed import POOL_FOLDER
from tests.support.tools import ROOT

HERE = Path(__file__).parent
PROGRAMS = sorted(HERE.glob("programs/*.py"))
PYTHONS = {
    "own": sys.executable,
    "conda3.9": ROOT / ".tools/conda/3.9/bin/python",
    "conda3.14": ROOT / ".tools/conda/3.14/bin/python",
}
# Keeps the program's standard error apart from the account that `run` prints.
ERRORS_TO_FILE = ["sh", "-c", 'exec "$@" 2>stderr', "sh"]


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("cuda")).libcuda


def outcome(command, folder, variables):
    folder.mkdir()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=120)
    files = {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}
    return {"status": done.returncode, "output": done.stdout.decode(), "files": files}


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_does_the_same_under_run(program, python, libcuda, tmp_path):
    libraries, proof = tmp_path / "libraries", tmp_path / "proof"
    libraries.mkdir()
    (libraries / "coverage").symlink_to(Path(coverage.__file__).parent)
    variables = environment({"PROOF_OF_PROBE": str(proof), "STANDIN_LIBCUDA": str(libcuda)})
    variables["PYTHONPATH"] += f":{HERE / 'helpers'}:{POOL_FOLDER}:{libraries}"
    command = [*ERRORS_TO_FILE, PYTHONS[python], "-B", program]

    alone = outcome(command, tmp_path / "alone", variables)
    assert not proof.exists()
    if program.stem != "exit_by_uncaught_error":
        assert alone["files"]["stderr"] == ""
    assert outcome([*COMMAND, "run", "--", *command], tmp_path / "probed", variables) == alone
    assert proof.exists()
