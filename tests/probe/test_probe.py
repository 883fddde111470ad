"""The probe inside real programs: it must never be the reason for anything that they do."""

import os
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from gpumem_exporter.sources.probe.reader import open_record
from tests.support.exporter import environment
from tests.support.probed import PROBE_FOLDER, with_probe
from tests.support.tools import eventually


def python(code, env=None, flags=()):
    command = [sys.executable, "-Werror", *flags, "-c", textwrap.dedent(code)]
    env = environment(with_probe() if env is None else env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_program_with_no_framework_gets_no_thread_and_its_own_path():
    code = "import os, sys; print(len(os.listdir('/proc/self/task')), sys.path)"
    threads, path = python(code).split(maxsplit=1)
    assert threads == "1"
    assert str(PROBE_FOLDER) not in path


def test_an_existing_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs'); MARK = 1")
    code = "import sitecustomize, sys; print(sitecustomize.MARK, 'gpumem_probe' in sys.modules)"
    assert python(code, with_probe("", tmp_path)) == "theirs\n1 True\n"


@pytest.mark.parametrize(
    ("env", "imported", "records"),
    [
        ({}, "gpumem_exporter.probe.on", 1),
        (with_probe(), "gpumem_exporter.probe.on", 1),
        (with_probe(" Off"), "os", 0),
        (with_probe("0"), "gpumem_exporter.probe.on", 0),
    ],
)
def test_it_is_on_once_or_not_at_all(env, imported, records):
    files = python(f"import os, {imported}; os.system(f'ls -l /proc/{{os.getpid()}}/fd')", env)
    assert files.count("gpumem-probe") == records


@pytest.mark.long
def test_a_daemons_new_files_are_never_written_to(tmp_path):
    python(f"""
        import os, time
        from counted_pool import CountedPool
        os.closerange(3, 100)
        files = [open("{tmp_path}/log", "a") for _ in range(5)]
        CountedPool().allocate(1)
        time.sleep(1.5)
        for file in files: file.close()
    """)
    assert (tmp_path / "log").read_bytes() == b""


@pytest.mark.parametrize(
    ("package", "note"),
    [
        ("__version__ = '9.0'", "paddle: unknown version 9.0"),
        ("", "paddle: module 'paddle' has no"),
    ],
)
def test_it_goes_quiet_on_a_framework_that_it_does_not_know(package, note, puppet, tmp_path):
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle/__init__.py").write_text(f"{package}\nimport paddle.device")
    (tmp_path / "paddle/device.py").touch()
    child = puppet(env=with_probe("run", tmp_path), stderr=subprocess.STDOUT)
    child.do("__import__('paddle').__name__")
    with closing(open_record(child.pid)) as reader:
        assert eventually(lambda: reader.read().notes)[0].startswith(note)
        assert reader.read().pools == ()
    assert child.do("1 + 1") == 2


@pytest.mark.long
def test_on_a_cluster_stacks_are_recorded_only_while_live_bytes_grow(puppet):
    child = puppet(env=with_probe())
    child.do(
        "exec('from counted_pool import *; pool = CountedPool(); pool.allocate(500)', globals())"
    )
    with closing(open_record(child.pid)) as reader:
        began = eventually(lambda: reader.read().pools and reader.read().time)
        eventually(lambda: child.do("pool.recording") or reader.read().time > began + 3)
        assert not child.do("pool.recording")

        def leak():
            child.do("pool.allocate(4)")
            return [site for site in reader.read().pools[0].sites if site.growing]

        assert eventually(leak)[0].file == "<string>"
        eventually(lambda: not reader.read().recording)
        assert reader.read().pools[0].sites[0].growth_bytes > 0


@pytest.mark.parametrize(
    ("code", "ending", "failed"),
    [
        ("pass", "exited", False),
        ("1 / 0", "error", False),
        ("raise MemoryError", "error", False),
        ("pool.allocate(20)", "out_of_memory", True),
        ("raise RuntimeError('CUDA error: out of memory')", "out_of_memory", True),
        ("try: pool.allocate(20)\nexcept RuntimeError: raise ValueError", "out_of_memory", True),
        ("try: pool.allocate(20)\nexcept RuntimeError: sys.exit(1)", "exited", True),
    ],
)
def test_how_the_program_ended(code, ending, failed, puppet):
    child = puppet(env=with_probe(), stderr=subprocess.DEVNULL)
    child.do(
        "exec('from counted_pool import *; pool = CountedPool(9); pool.allocate(1)', globals())"
    )
    with closing(open_record(child.pid)) as reader:
        child.process.communicate(f"exec({code!r})\n")
        assert (reader.read().ending, bool(reader.read().failure)) == (ending, failed)


def test_a_fork_amid_sampling_leaves_the_child_free_to_exit():
    python(
        """
        import os, sys, time, warnings
        from counted_pool import CountedPool
        warnings.simplefilter("ignore")
        CountedPool().allocate(1)
        for _ in range(20):
            time.sleep(0.013)
            if not (child := os.fork()):
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        """,
        with_probe("run"),
    )


def test_a_worker_forked_before_the_first_sample_does_not_claim_its_parents_pool():
    code = """
        import os, warnings
        from counted_pool import CountedPool, probe
        warnings.simplefilter("ignore")
        with probe._lock:  # keeps the probe's thread from sampling
            CountedPool().allocate(1)
            child = os.fork()
        if child:
            os.wait()
        probe._step()
        print("parent" if child else "child", len(probe.pools))
    """
    assert python(code, with_probe("run")) == "child 0\nparent 1\n"


def test_its_thread_takes_no_signal_that_the_program_waits_for():
    code = """
        import os, signal, time
        from counted_pool import CountedPool
        CountedPool()
        time.sleep(0.5)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigwait({signal.SIGTERM}))
    """
    assert python(code) == "15\n"


def test_it_imports_only_the_standard_library():
    code = "import sys, gpumem_probe; print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(python(code, {"PYTHONPATH": os.fspath(PROBE_FOLDER)}, ["-S"]).split())
    assert imported - sys.stdlib_module_names == {"__main__", "gpumem_probe"}


def test_a_failure_has_its_stack_its_contents_and_a_count_of_errors(puppet):
    child = puppet(env=with_probe("run"))
    code = """
from counted_pool import CountedPool
pool = CountedPool(9)
pool.allocate(5)
def serve():
    try: pool.allocate(20)
    except RuntimeError: pass
for _ in range(3): serve()
"""
    child.do(f"exec({code!r}, globals())")
    with closing(open_record(child.pid)) as reader:
        failure = reader.read().failure
    assert failure.errors == 3
    assert [frame.function for frame in failure.site.stack[:3]] == ["allocate", "serve", "<module>"]
    assert failure.contents.breakdown["unknown"] == 5 * 2**20


@pytest.mark.long
def test_a_worker_forked_after_the_gpu_was_used_names_what_keeps_its_host_memory():
    code = """
        import os, time
        from counted_pool import CountedPool, probe
        CountedPool().allocate(1)
        cache = {}
        def growing():
            retainers = probe._walking.findings.get("retainers", ())
            return [each["path"] for each in retainers if each["trend"] == "accumulating"]
        if not os.fork():
            while not growing() and len(cache) < 300:
                cache[len(cache)] = bytearray(2**20)
                time.sleep(0.1)
            print(*growing(), len(probe.pools), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code, with_probe("run")) == "cache[*] 0\n"
