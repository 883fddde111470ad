"""Copies of the probe, and what happens when it can't start."""

import shutil
import subprocess
import sys
from pathlib import Path

from gpumem_exporter.probe.install import ERRORS_VARIABLE, STARTUP_FOLDER, copy_to
from gpumem_exporter.sources.probe.parse import parse_record

COUNT = "import sys; print(sum(type(hook).__name__ == 'Probe' for hook in sys.meta_path))"


def python(code, folder, **variables):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_copy_hides_none_of_the_modules_in_its_folder(tmp_path):
    copy_to(tmp_path / "lib")
    for name in ("mine", "signal", "json", "re"):
        (tmp_path / f"lib/{name}.py").write_text("print(__name__)")
    code = f"import mine, signal, json, re; {COUNT}"
    assert python(code, tmp_path, PYTHONPATH="lib") == ["mine", "signal", "json", "re", "1"]


def test_the_one_file_works_beside_a_program_that_has_imported_its_own_json(tmp_path):
    shutil.copy(copy_to(tmp_path / "copy")[0], tmp_path)
    (tmp_path / "json.py").write_text("print('mine')")
    assert python(f"import json, gpumem_probe, json; {COUNT}", tmp_path) == ["mine", "1"]


def test_a_copy_and_the_installed_probe_start_only_one(tmp_path):
    copy_to(tmp_path / "copy")
    assert python(COUNT, tmp_path, PYTHONPATH=f"{STARTUP_FOLDER}:copy") == ["1"]


def test_the_reason_for_not_starting_is_written_for_run(tmp_path):
    copy_to(tmp_path)
    (errors := tmp_path / "errors").touch()
    code = f"import os, sys; sys.modules['ctypes'] = None; import gpumem_probe; {COUNT}"
    probes, pid = python(f"{code}; print(os.getpid())", tmp_path, **{ERRORS_VARIABLE: errors})
    assert probes == "0"
    assert errors.read_text().startswith(f"{pid} ModuleNotFoundError: import of ctypes")


def test_the_record_of_a_probe_copied_by_the_last_release_is_read_whole():
    """That probe wrote it over a simulated pool, which leaked until it ran out of memory."""
    record = parse_record(Path(__file__).with_name("released_record.json").read_bytes())
    [pool] = record.pools
    assert (record.ending, pool.limit_bytes, pool.failures) == ("out_of_memory", 400 * 2**20, 1)
    assert (pool.sites[0].file, pool.sites[0].line, pool.sites[0].growing) == ("<string>", 5, True)
    assert pool.samples[-1][1] == pool.live_bytes == 400 * 2**20
    assert record.failure.requested_bytes == 8 * 2**20
    assert record.failure.site.function == "allocate"
