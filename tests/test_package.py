"""Installed outside the checkout. pip fetches the dependencies, and apt-get the stack's servers,
as they do for a user."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.exporter import COMMAND, environment, serving
from tests.support.native import PROGRAMS, Toolchain, marked_line
from tests.support.stack_command import get, stack_command, url
from tests.support.tools import ROOT

_NO_CHECKOUT = {"PYTHONPATH": ""}


def call(*command, cwd, env=None):
    env = environment(_NO_CHECKOUT | (env or {}))
    return subprocess.check_output(command, cwd=cwd, env=env, text=True)


@pytest.fixture(scope="module", params=["wheel", "git"])
def program(request, tmp_path_factory):
    """From the working tree, committed to a copy that is gone by the time the program runs."""
    copy, home = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp(request.param)
    unwanted = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=unwanted, symlinks=True, dirs_exist_ok=True)
    shutil.copy(ROOT / ".gitignore", copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        call("git", *step, cwd=copy)
    target = f"git+{copy.as_uri()}"
    if request.param == "wheel":  # built from the source distribution, so that is tested too
        call(sys.executable, "-m", "build", "--outdir", home, cwd=copy)
        [target] = home.glob("*.whl")
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=home)
    call(sys.executable, "-m", "pip", "--python", "venv", "install", target, cwd=home)
    shutil.rmtree(copy)
    return home / "venv/bin/gpumem-exporter"


@pytest.mark.long
def test_the_installed_exporter_serves_metrics_and_its_page(program, driver, puppet, tmp_path):
    driver.charge(pid := puppet().pid, 100)
    with serving(tmp_path, env=driver.environment | _NO_CHECKOUT, command=[program]) as exporter:
        assert exporter.scrape().owner(pid)
        assert f"kill {pid}" in exporter.get("/")


@pytest.mark.long
def test_the_installed_package_writes_out_its_assets(program, tmp_path):
    written = call(program, "assets", ".", cwd=tmp_path).split()
    shipped = [
        *ROOT.glob("alerts/*.rules.yaml"),
        *ROOT.glob("alerts/alertmanager/*"),
        *ROOT.glob("dashboards/*.json"),
    ]
    assert {name: (tmp_path / name).read_bytes() for name in written} == {
        str(file.relative_to(ROOT)): file.read_bytes() for file in shipped
    }
    (tmp_path / written[0]).write_text("edited")
    with pytest.raises(subprocess.CalledProcessError):
        call(program, "assets", ".", cwd=tmp_path)
    assert (tmp_path / written[0]).read_text() == "edited"


@pytest.mark.long
def test_run_puts_its_probe_in_a_program_and_writes_its_page(program, driver, tmp_path):
    code = "import sys; print(sys.modules['gpumem_probe'].__file__)"
    probe = call(
        program, "run", "--", sys.executable, "-c", code, cwd=tmp_path, env=driver.environment
    )
    assert probe.startswith(str(program.parents[1]))
    call(program, "run", "--example", "--json=run.json", "--html=run.html", cwd=tmp_path)
    leaking = json.loads((tmp_path / "run.json").read_text())["processes"][0]
    assert leaking["verdict"] == "leak"
    assert f":{leaking['sites'][0]['line']}" in (tmp_path / "run.html").read_text()


@pytest.mark.long
def test_run_traces_a_native_program(program, tmp_path):
    solver = Toolchain(tmp_path).compile("solver.c")
    call(program, "run", "--json=run.json", "--", "sh", "-c", f"{solver} huge 5; :", cwd=tmp_path)
    [process] = json.loads((tmp_path / "run.json").read_text())["processes"]
    line = marked_line(PROGRAMS / "solver.c", "HUGE")
    assert f"solver.c:{line}" in process["caught_out_of_memory"]["why"]


@pytest.mark.long
def test_without_a_compiler_the_wheel_has_all_but_the_tracer(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path]
    call(*build, cwd=ROOT, env={"CC": str(tmp_path / "missing")})
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    command = [sys.executable, "-m", "gpumem_exporter", "run", "--json=run.json", "--", "true"]
    call(*command, cwd=tmp_path)
    assert "needs a C compiler" in " ".join(
        json.loads((tmp_path / "run.json").read_text())["notes"]
    )


@pytest.mark.long
def test_inspect_enters_a_program_of_another_environment(program, driver, puppet, tmp_path):
    driver.charge((child := puppet()).pid, 100)
    child.do("globals().update(kept=[bytes(2**26)]) or exec('def use(): kept', globals())")
    flags = (str(child.pid), "--seconds=0", "--timeout=60")
    assert "kept, a list" in call(program, "inspect", *flags, cwd=tmp_path, env=driver.environment)


@pytest.mark.long
def test_backtest_finds_a_leak_in_a_log(program, tmp_path):
    rows = [f"{1e9 + 60 * n:.0f}, GPU-0, 7, {2000 + 500 * n}, 81920\n" for n in range(150)]
    header = "timestamp, gpu_uuid, pid, used_gpu_memory [MiB], memory.total [MiB]\n"
    (tmp_path / "log.csv").write_text(header + "".join(rows))
    [alert] = json.loads(call(program, "backtest", "log.csv", "--json", cwd=tmp_path))["alerts"]
    assert (alert["alertname"], alert["pid"]) == ("GPUMemoryLeak", 7)


@pytest.mark.long
def test_the_stack_fetches_its_servers_and_pages_and_report_reads_it(program, tmp_path):
    # The system's own programs, less any Prometheus that it has.
    (tmp_path / "bin").mkdir()
    for name in os.listdir("/usr/bin"):
        if not re.search("prometheus|alertmanager|amtool", name):
            (tmp_path / "bin" / name).symlink_to(f"/usr/bin/{name}")
    env = _NO_CHECKOUT | {"PATH": str(tmp_path / "bin")}
    with stack_command(tmp_path, "--demo", env=env, command=[program]) as stack:
        assert f"Fetching Prometheus into {tmp_path}/cache" in stack.told()
        page = stack.notification("PID 11001")
        assert "SIMULATED" in page
        assert 'id="gpumemoryleak"' in get(re.search(r"Runbook +(\S+)#", page)[1])
        for page in (ROOT / "docs").glob("*.md"):  # each needs its pictures to be in the package
            assert "<h1>" in get(url(stack.ports.runbooks, page.name))

        flags = (f"--prometheus={url(stack.ports.prometheus)}", "--html=report.html")
        report = call(program, "report", *flags, "--at=now", "--node=simulated-node", cwd=tmp_path)
    for text in (report, (tmp_path / "report.html").read_text()):
        assert "SIMULATED" in text
        assert "11001" in text


def test_only_the_worker_loads_the_drivers_binding():
    code = "import sys, gpumem_exporter.commands.serve; print('pynvml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_as_a_module_it_imports_nothing_from_the_working_directory(tmp_path):
    for name in ("heapq", "ctypes", "fcntl", "json", "signal"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w').close()")
    command = [*COMMAND, "run", "--", "sleep", "1"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "imported").exists()
