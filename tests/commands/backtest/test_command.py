"""The whole command, on a made-up leak: 100 MiB a minute until the GPU is full."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest

from tests.commands.backtest.backfill import START, backfill, prometheus
from tests.support.exporter import COMMAND, environment, run

TOTAL, BYSTANDER = 24000, 2000
LEAK = [4000 + 100 * minute for minute in range(181)]
HEADER = "timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB], memory.total [MiB]\n"


@pytest.fixture
def log(tmp_path):
    rows = (
        f"{START + 60 * minute}, GPU-a, {pid}, {name}, {mib}, {TOTAL}\n"
        for minute, leaked in enumerate(LEAK)
        for pid, name, mib in ((7, "train\x1b[2J", leaked), (8, "serve", BYSTANDER))
    )
    (tmp_path / "log.csv").write_text(HEADER + "".join(rows))
    return tmp_path / "log.csv"


def result(*arguments):
    done = run("backtest", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_an_empty_file_is_not_blamed_on_the_time(log):
    assert "in the time asked for" in run("backtest", log, "--since", "1h").stdout
    log.write_text("")
    assert "nothing to judge: no sample was read" in run("backtest", log).stdout


def pages(*arguments):
    return [alert for alert in result(*arguments)["alerts"] if alert["severity"] == "critical"]


def test_json_names_the_leaker_and_the_warning_it_gave(log):
    [page] = pages(log)
    assert (page["alertname"], page["gpu_uuid"], page["pid"]) == ("GPUMemoryLeak", "GPU-a", 7)
    assert page["ran_out_at"] == pytest.approx(START + 60 * 180, abs=480)
    assert page["lead_seconds"] == page["ran_out_at"] - page["starts_at"] > 1800


def test_text_for_people(log):
    done = run("backtest", log, "--timezone=Asia/Tokyo")
    assert (done.returncode, done.stderr) == (0, "")
    for expected in (
        "JST  PAGE    GPUMemoryLeak\n  PID 7 (train\ufffd[2J) on GPU GPU-a\n",
        "grew by 5.9 GiB an hour",
        "The memory ran out 1h",
        "would have raised 1 page",
        "362 samples",
        "2026-01-01 09:00 JST to 2026-01-01 12:00 JST",
    ):
        assert expected in done.stdout


def test_a_log_of_whole_gpus_says_why_it_names_no_process(log):
    rows = (f"{START + 60 * minute}, GPU-a, {mib}, {TOTAL}\n" for minute, mib in enumerate(LEAK))
    log.write_text("timestamp, uuid, memory.used [MiB], memory.total [MiB]\n" + "".join(rows))
    assert (
        "Memory (the history names no process for it) on GPU GPU-a" in run("backtest", log).stdout
    )


@pytest.mark.long
def test_their_thresholds_count(log):
    [usual], [late] = pages(log), pages(log, "--set=leak_page_seconds=30m")
    assert late["starts_at"] > usual["starts_at"]
    assert {each["severity"] for each in result(log, "--set=leak_pages=0")["alerts"]} == {"warning"}


def test_a_short_history_is_not_called_healthy(log):
    done = run("backtest", log, "--until", START + 600)
    assert "too short to judge" in done.stdout
    assert "No alert" not in done.stdout
    assert result(log, "--until", START + 600)["history"]["too_short"]


def test_standard_input_with_a_progress_bar_on_the_terminal(log):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    printed = subprocess.check_output(
        [*COMMAND, "backtest", "-", "--json"],
        input=log.read_bytes(),
        stderr=terminal,
        env=environment(),
    )
    shown = os.read(screen, 4096)
    os.close(screen), os.close(terminal)
    assert b"Replaying" in shown
    assert json.loads(printed)["alerts"] == result(log)["alerts"]


def test_the_columns_taken_and_each_peak_are_always_reported(log):
    history = result(log)["history"]
    assert history["formats"][0]["columns"]["used"] == "used_gpu_memory [MiB]"
    [peak] = history["peaks"]
    assert (peak["labels"], peak["used_bytes"]) == ({"gpu_uuid": "GPU-a"}, TOTAL * 2**20)
    text = run("backtest", log).stdout
    assert "used = used_gpu_memory [MiB]" in text
    assert "GPU GPU-a  23.4 GiB  23.4 GiB" in text


def test_a_full_disk_for_the_output_gets_a_message(log):
    with open("/dev/full", "w") as full:
        command = [*COMMAND, "backtest", log]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment())
    assert done.returncode == 2
    assert done.stderr == b"gpumem-exporter: can't write the result: No space left on device\n"


def test_from_dcgm_exporter_in_prometheus(tmp_path):
    labels = '{UUID="GPU-a",gpu="0",Hostname="n1",namespace="ml",pod="train-0"}'
    used = {minute: mib + BYSTANDER for minute, mib in enumerate(LEAK)}
    free = {minute: TOTAL - mib for minute, mib in used.items()}
    series = {f"DCGM_FI_DEV_FB_USED{labels}": used, f"DCGM_FI_DEV_FB_FREE{labels}": free}
    with prometheus(backfill(tmp_path, series.items())) as url:
        [page] = pages("--prometheus", url, "--since=2025-12-31", "--until=2026-01-03")
    assert (page["gpu_uuid"], page["pid"], page["labels"]["pod"]) == ("GPU-a", None, "train-0")
    assert page["lead_seconds"] > 1800


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either logs"),
        ("missing.csv", "missing.csv: No such file"),
        ("a.csv --tenant red", "--tenant is only for --prometheus"),
        ("a.csv --since 1h --until 2h", "must be earlier"),
        ("a.csv --since yesterday", "is not like 14d"),
        ("a.csv --timezone Mars", "no zone's name"),
        ("a.csv --total 80", "write it as 80GiB"),
        ("--prometheus 127.0.0.1:1 --selector east", "no list of label matchers"),
        ("--prometheus 127.0.0.1:1 --since 5y", "limit of 1,000,000 steps"),
    ],
)
def test_bad_usage(arguments, cause):
    done = run("backtest", *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_other_commands_do_not_load_its_libraries():
    script = "import sys, gpumem_exporter.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert {"dateutil", "requests", "sqlite3", "rich"}.isdisjoint(loaded.split())
