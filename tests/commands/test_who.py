import fcntl
import json
import os
import pty
import select
import signal
import struct
import sys
import termios

import pytest

from tests.support.exporter import COMMAND, environment, run
from tests.support.tools import eventually, running


def test_a_new_title_is_shown_and_changes_no_label(driver, serve, puppet):
    worker = puppet()
    driver.charge(worker.pid, 100)
    exporter = serve()
    before = exporter.scrape().owner(worker.pid)
    # As setproctitle does: over the arguments, whose bounds the kernel gives in stat.
    start, end = worker.do("open('/proc/self/stat').read().split()[47:49]")
    worker.do(f"ctypes.memset({start}, 0, {end} - {start}), rename(b'ray::MapWorker(embed)')")
    worker.do(f"ctypes.memmove({start}, b'ray::MapWorker(embed) --key hunter', 34)")
    eventually(lambda: "ray::MapWorker(embed)" in exporter.get("/"))
    assert exporter.scrape().owner(worker.pid) == before
    assert all("hunter" not in exporter.get(path) for path in ("/", "/metrics", "/api/v1/node"))


def test_a_kernel_is_named_after_its_notebook(driver, tmp_path):
    (tmp_path / "ipykernel_launcher.py").write_text("import time; time.sleep(60)")
    env = environment({"JPY_SESSION_NAME": "/home/me/churn model.ipynb"})
    with running([sys.executable, "-m", "ipykernel_launcher"], env=env, cwd=tmp_path) as kernel:
        driver.charge(kernel.pid, 100)
        found = json.loads(run("who", "--json", env=driver.environment).stdout)
    assert found["gpus"][0]["processes"][0]["program"] == "churn model.ipynb"


@pytest.mark.long
def test_watch_redraws_within_80_columns_and_gives_the_terminal_back(driver, puppet):
    pids = [puppet().pid for _ in range(8)]
    for pid in pids:
        driver.charge(pid, 100)
    driver.charge(pids[0], 1000)
    ours, its = pty.openpty()
    fcntl.ioctl(its, termios.TIOCSWINSZ, struct.pack("4H", 14, 80, 0, 0))
    output = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.1)[0]:
            output.extend(os.read(ours, 65536))
        return text.encode() in output

    terminal = {"TERM": "xterm", "COLUMNS": "", "LINES": "", "PYTHONUTF8": "1"}
    env = environment(driver.environment | terminal)
    with running([*COMMAND, "who", "--watch", "0.1"], env=env, stdout=its) as who:
        eventually(lambda: shows("▁▁"))
        driver.charge(pids[0], 2000)
        eventually(lambda: shows("▁█"))
        who.send_signal(signal.SIGTERM)
        eventually(lambda: shows("\x1b[?1049l"))
        assert who.wait(10) == 0
    os.close(ours)
    os.close(its)
    _, *frames, _ = output.decode().split("\x1b[2J\x1b[H")
    assert all(len(frame.split("\r\n")) <= 14 for frame in frames)
    assert max(len(line) for frame in frames for line in frame.split("\r\n")) <= 80
    assert all(text in frames[0] for text in (f"kill {pids[0]}\r", "TREND", "more lines"))


def test_watch_refuses_a_pipe():
    result = run("who", "--watch")
    assert (result.returncode, "needs a terminal" in result.stderr) == (2, True)
