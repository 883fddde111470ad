"""conda-forge's Pythons, which lack names that Debian's has, such as os.memfd_create."""

import json
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from gpumem_exporter.sources.native.reader import open_trace
from tests.commands.backtest.backfill import prometheus
from tests.commands.run.test_watching import run_program
from tests.support.exporter import environment, serving
from tests.support.native import PRELOAD, PROGRAMS, Toolchain, marked_line
from tests.support.probed import POOL_FOLDER, with_probe
from tests.support.tools import HTTP, ROOT, eventually, running

pytestmark = pytest.mark.long
NO_CHECKOUT = {"PYTHONPATH": ""}
LEAK = """
    import time
    from counted_pool import CountedPool
    pool = CountedPool()
    time.sleep(0.3)
    for _ in range(240):
        pool.allocate(8)  # leaks
        time.sleep(0.05)
"""


def conda_python(version):
    return ROOT / ".tools/conda" / version / "bin/python"


@pytest.fixture(scope="module", params=["3.11", "3.14"])
def installed(request, tmp_path_factory):
    """The `bin` folder of a virtual environment of a conda Python, with the package installed."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([conda_python(request.param), "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", ROOT], check=True)
    return folder / "bin"


@pytest.fixture
def command(installed, driver, tmp_path):
    def run(*arguments, status=0, env=None):
        done = subprocess.run(
            [installed / "gpumem-exporter", *map(str, arguments)],
            env=environment(driver.environment | NO_CHECKOUT | (env or {})),
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, "Warning" in done.stderr) == (status, False), done.stderr
        return done.stdout

    return run


def test_every_module_imports(installed):
    source = """
        import importlib, pkgutil, gpumem_exporter
        for module in pkgutil.walk_packages(gpumem_exporter.__path__, "gpumem_exporter."):
            if not module.name.startswith("gpumem_exporter.probe.startup."):  # it would start
                print(importlib.import_module(module.name).__file__)
    """
    arguments = [installed / "python", "-I", "-c", textwrap.dedent(source)]
    files = subprocess.check_output(arguments, text=True).splitlines()
    assert len(files) > 50
    assert all(file.startswith(str(installed.parent)) for file in files)


def test_the_exporter_reads_a_probe_and_who_asks_the_exporter(installed, command, driver, tmp_path):
    source = "from counted_pool import CountedPool; CountedPool().allocate(300); input()"
    program = [conda_python("3.9"), "-c", source]
    exporter_command = [installed / "gpumem-exporter"]
    with (
        running(program, env=with_probe(), stdin=subprocess.PIPE) as job,
        serving(tmp_path, env=driver.environment | NO_CHECKOUT, command=exporter_command) as node,
    ):
        driver.charge(job.pid, 900)
        node.until(lambda seen: seen.value("process_pool_live_bytes", pid=job.pid) == 300 * 2**20)
        assert str(job.pid) in node.get("/")
        assert f"kill {job.pid}" in command("who", "--url", node.url)


def test_who_and_check_read_the_driver(command, driver, puppet):
    command("check", "--timeout=30")
    driver.charge(pid := puppet(env={"SLURM_JOB_ID": "41"}).pid, 900)
    assert str(pid) in command("who")
    assert str(pid) in command("check", "--timeout=30", "--ended-job=41", status=1)


def test_run_finds_a_leak_and_writes_its_page(installed, command, tmp_path):
    (tmp_path / "leak.py").write_text(textwrap.dedent(LEAK))
    flags = ("--fail-on-leak", "--html=run.html")
    env = {"PYTHONPATH": str(POOL_FOLDER)}
    command("run", *flags, "--", installed / "python", "leak.py", status=3, env=env)
    assert "# leaks</mark>" in (tmp_path / "run.html").read_text()


def test_backtest_finds_a_leak(command, tmp_path):
    rows = [f"{10**9 + 60 * n}, GPU-0, 7, {2000 + 500 * n}, 81920\n" for n in range(150)]
    header = "timestamp, gpu_uuid, pid, used_gpu_memory [MiB], memory.total [MiB]\n"
    (tmp_path / "log.csv").write_text(header + "".join(rows))
    [alert] = json.loads(command("backtest", "log.csv", "--json"))["alerts"]
    assert (alert["alertname"], alert["pid"]) == ("GPUMemoryLeak", 7)


def test_report_reads_the_demo_from_prometheus(installed, command, tmp_path):
    exporter_command = [installed / "gpumem-exporter"]
    with serving(tmp_path, "demo", env=NO_CHECKOUT, command=exporter_command) as demo:
        targets = [{"targets": [f"127.0.0.1:{demo.port}"]}]
        scrape = {"job_name": "gpus", "scrape_interval": "1s", "static_configs": targets}
        with prometheus(tmp_path, config=json.dumps({"scrape_configs": [scrape]})) as url:
            eventually(lambda: b"value" in HTTP.open(f"{url}/api/v1/query?query=up").read(), 90)
            text = command("report", "--prometheus", url, "--at=now", "--node=127.0.0.1")
    assert ("SIMULATED" in text, "11001" in text) == (True, True)


def test_assets_are_written(command, tmp_path):
    written = command("assets", ".").split()
    assert written
    assert all((tmp_path / name).read_bytes() == (ROOT / name).read_bytes() for name in written)


@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_a_leak_in_a_program_that_conda_runs_gets_its_line(version, tmp_path):
    done, account = run_program(tmp_path, LEAK, "--fail-on-leak", python=conda_python(version))
    [process] = account["processes"]
    assert (done.returncode, process["verdict"]) == (3, "leak")
    assert process["sites"][0]["source"].endswith("# leaks")


@pytest.mark.parametrize("version", ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_tracer_reads_each_pythons_stack(version, tmp_path):
    """Each version lays out its frames in its own way."""
    script, library = (
        PROGRAMS / "caller.py",
        Toolchain(tmp_path).compile("library.c", "-shared", "-fPIC"),
    )
    with (
        running(
            [conda_python(version), script, library, "600"], env={"LD_PRELOAD": PRELOAD}
        ) as program,
        closing(eventually(lambda: open_trace(program.pid))) as reader,
    ):
        [usage] = eventually(lambda: (reading := reader.read()) and reading.usages)
        frames = [frame for frame in reader.stack(usage).python if frame.file != "<shim>"]
    assert frames == [
        (str(script), marked_line(script), "entraîner"),
        (str(script), marked_line(script, "CALLER"), "<module>"),
    ]
