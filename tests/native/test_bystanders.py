"""`run` preloads the tracer into every program, so those with no CUDA must not notice it.

tests/native/install installs the compilers and the old glibc that the long tests need.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from gpumem_exporter.probe.native import build, preload
from tests.native.test_ledger import EXPECTED, at_each_pause
from tests.support.exporter import run
from tests.support.native import PRELOAD, PROGRAMS, Toolchain
from tests.support.tools import ROOT

TRACED, _ = preload.variables({})
OLD_GLIBC = ROOT / ".tools/glibc-2.17"


def outcome(command, variables, **options):
    variables = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, **options)
    return done.returncode, done.stdout, done.stderr


def compiled(folder, *command):
    subprocess.run([*command, "-w", "-o", folder / "program", PROGRAMS / "no_cuda.c"], check=True)
    return folder / "program"


@pytest.mark.parametrize(
    "compiler",
    [
        "cc",
        "cc -static -DSTATIC",
        "cc -fsanitize=address",
        "cc -fsanitize=address -DOWN_OPTIONS",
        "cc -fsanitize=address -static-libasan",
        pytest.param("cc -m32", marks=pytest.mark.long),
        pytest.param("musl-gcc", marks=pytest.mark.long),
    ],
)
def test_a_program_without_cuda_does_the_same(tmp_path, compiler):
    program = compiled(tmp_path, *compiler.split())
    alone = outcome([program], {})
    assert (alone[0], alone[2]) == (0, "")
    assert TRACED
    assert outcome([program], TRACED) == alone


def test_address_sanitizer_needs_no_option_on_a_cluster(tmp_path):
    program = compiled(tmp_path, "cc", "-fsanitize=address")
    assert outcome([program], {"LD_PRELOAD": PRELOAD}) == outcome([program], {})


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_set_uid_program_does_the_same(tmp_path):
    program = compiled(tmp_path, "cc")
    os.chown(program, 65534, 65534)
    program.chmod(0o6755)
    assert outcome([program], TRACED) == outcome([program], {})


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_container_that_lacks_the_tracer_prints_nothing(tmp_path):
    for file in ["/bin/sh", *re.findall(r"/\S+", subprocess.getoutput("ldd /bin/sh"))]:
        (tmp_path / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / file[1:])
    command = ["chroot", tmp_path, "/bin/sh", "-c", "echo $LD_PRELOAD"]
    variables = {"LD_PRELOAD": f"libc.so.6 {PRELOAD}:libc.so.6"}
    assert outcome(command, variables) == (0, "libc.so.6 libc.so.6\n", "")


def test_a_limit_on_file_sizes_does_not_kill_a_cuda_program(toolchain):
    command = ["sh", "-c", f"ulimit -f 100; exec {toolchain.compile('solver.c')} leak 1"]
    assert outcome(command, TRACED) == (0, "", "")


def test_it_needs_nothing_newer_than_glibc_2_17():
    [library] = (path for path in build.libraries() if os.uname().machine in path.name)
    versions = re.findall(r"GLIBC_([\w.]+)", subprocess.getoutput(f"objdump -p -T {library}"))
    assert max(tuple(map(int, version.split("."))) for version in versions) == (2, 17)


@pytest.mark.long
def test_it_traces_under_glibc_2_17(tmp_path):
    [root] = OLD_GLIBC.glob("*/sysroot")
    [loader] = root.glob("lib64/ld-2.17.so")
    flags = (f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", f"-L{root}/lib64")
    toolchain = Toolchain(tmp_path, *flags, "-Wl,--no-as-needed", "-ldl")
    program = toolchain.compile("every_call.c", "-DBY_LOOK_UP=0")
    command = (loader, "--library-path", f"{root}/lib64:{tmp_path}", program)
    assert at_each_pause(toolchain, *command) == EXPECTED


@pytest.mark.parametrize("variable", ["GPUMEM_NATIVE", "GPUMEM_PROBE"])
def test_it_can_be_turned_off(variable):
    assert run("run", "--", "sh", "-c", "echo $LD_PRELOAD", env={variable: "off"}).stdout == "\n"


def test_the_users_own_preloads_and_options_keep_their_effect():
    given = {"LD_PRELOAD": "libc.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    shown = run("run", "--", "sh", "-c", "echo $LD_PRELOAD $ASAN_OPTIONS", env=given).stdout
    assert shown == f"libc.so.6:{PRELOAD} verify_asan_link_order=0:detect_leaks=0\n"


@pytest.mark.parametrize(
    ("folder", "damage", "says"),
    [
        ("plain", lambda library: library.unlink(), "needs a C compiler"),
        ("plain", lambda library: library.write_text("?" * 100), "does not load"),
        ("with space", lambda library: None, "a space or a colon"),
    ],
)
def test_run_says_why_there_is_no_tracer_and_runs_the_command(tmp_path, folder, damage, says):
    package = tmp_path / folder / "gpumem_exporter"
    shutil.copytree(ROOT / "exporter/gpumem_exporter", package)
    for library in build.libraries(package / "probe/native/lib"):
        damage(library)
    command = [sys.executable, "-m", "gpumem_exporter", "run", "--", "sh", "-c", "echo $LD_PRELOAD"]
    status, output, errors = outcome(command, {"PYTHONPATH": str(package.parent)})
    assert (status, output) == (0, "\n")
    assert "Native allocations were not traced" in errors
    assert says in errors
