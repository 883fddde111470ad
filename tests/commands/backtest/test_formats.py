"""Each named log format, on a made-up leak that fills a GPU at minute 120."""

import json
from datetime import UTC, datetime

import pytest

from gpumem_exporter.commands.backtest.replay import replay
from gpumem_exporter.commands.backtest.thresholds import load_thresholds
from gpumem_exporter.model.errors import UsageError
from tests.commands.backtest.test_logs import MIB, START, holders, read_in

SMI = """{t:%a %b %e %T %Y}
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 550.54.15              Driver Version: 550.54.15      CUDA Version: 12.4     |
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|=========================================+========================+======================|
|   0  Example GPU                    On  |   00000000:17:00.0 Off |                  Off |
|100%   31C    P8             18W /  300W |      46MiB /  24564MiB |      0%      Default |
|                                         |                        |                  N/A |
+-----------------------------------------+------------------------+----------------------+
|   1  Example GPU                    On  |   00000000:B6:00.0 Off |                  Off |
| N/A   54C    P0             90W /  300W |   {used}MiB /  {card}MiB |   90%      Default |
+-----------------------------------------+------------------------+----------------------+

{mig}| Processes:                                                                              |
|  GPU   GI   CI        PID   Type   Process name                              GPU Memory |
|=========================================================================================|
|    1   {instance}      4242    C+G   ...my env/bin/python                     {used}MiB |
+-----------------------------------------------------------------------------------------+"""
MIG = """| MIG devices:                                                                            |
|  1    9   0   0  |          {used}MiB / 24564MiB    | 14      0 |  1   0    0    0    0 |
|                  |                 0MiB / 16383MiB  |           |                       |
"""
CRON = """{t:%a %b %e %T UTC %Y}
utilization.gpu [%], memory.total [MiB], memory.used [MiB]
0 %, 24564 MiB, 23900 MiB
60 %, 24564 MiB, {used} MiB"""
GPUSTAT = """node-a    {t:%a %b %e %T %Y}  550.54.15
[0] Example GPU | 30°C,   0 % |     0 / 24564 MB |
[1] Example GPU | 61°C,  90 % | {used:5} / 24564 MB | ann({used}M)"""
DMON_HEADER = """#Date      Time      gpu   sm  mem    fb  bar1
#YYYYMMDD  HH:MM:SS  Idx    %    %    MB    MB
"""
WANDB_COLUMN = "run - system/gpu.1.memoryAllocated"
TOTAL = "--total 24564"


def leak(poll, header=""):
    times = [datetime.fromtimestamp(START + 60 * minute, UTC) for minute in range(121)]
    used = [3000 + 178 * minute for minute in range(121)]
    return header + "".join(
        poll.format(t=t, used=mib, bytes=mib * MIB, percent=mib / 245.64, seconds=60 * n) + "\n"
        for n, (t, mib) in enumerate(zip(times, used, strict=True))
    )


def smi(instance, card=24564, mig=""):
    text = SMI.replace("{instance}", instance).replace("{card}", str(card))
    return leak(text.replace("{mig}", mig))


PROCESS = {"gpu": "1", "pid": "4242", "command": "...my env/bin/python"}
LEAKS = {
    "nvidia-smi": (smi("N/A  N/A"), "", PROCESS),
    "nvidia-smi before MIG existed": (smi(""), "", PROCESS),
    "nvidia-smi under MIG": (smi("9    0", 81920, MIG), "", PROCESS | {"mig_instance": "9"}),
    "cron": (leak(CRON), "", {"gpu": "1"}),
    "cron, with a needless interval": (leak(CRON), "--interval 1m", {"gpu": "1"}),
    "gpustat": (leak(GPUSTAT), "", {"gpu": "1", "instance": "node-a"}),
    "dmon": (leak(DMON_HEADER + " {t:%Y%m%d   %T}  1  90  40  {used}  5"), TOTAL, {"gpu": "1"}),
    "dmon with no time": (
        leak("    1  {used}  5", "# gpu    fb  bar1\n# Idx    MB    MB\n"),
        f"{TOTAL} --interval 1m",
        {"gpu": "1"},
    ),
    "pmon": (
        leak(" {t:%Y%m%d %T}  1  42  C  {used}  py", "#Date Time  gpu  pid  type  fb  command\n"),
        TOTAL,
        {"gpu": "1", "pid": "42", "command": "py"},
    ),
    "W&B in bytes": (
        leak(
            '"{seconds}.2","{bytes}","0"',
            f'"Relative Time (Process)","{WANDB_COLUMN}Bytes","{WANDB_COLUMN}Bytes__MIN"\n',
        ),
        TOTAL,
        {"gpu": "1", "run": "run"},
    ),
    "W&B in percent": (
        leak("{seconds},{percent:.3f}", f"_runtime,{WANDB_COLUMN}\n"),
        TOTAL,
        {"gpu": "1", "run": "run"},
    ),
    "seconds between spaces": (
        leak("{seconds:8.1f}   90.0  {used:9}  24564", "Time     GPU%   Mem Used   Mem Total\n"),
        "",
        {},
    ),
    "time lines with no header": (
        leak("{t:%T}\n{used}, 1, 24564, 90"),
        "--columns memory.used,_,memory.total,_ --start 2026-02-03",
        {},
    ),
    "a hole where the header was": (
        "\0" * 5000 + leak("{t:%Y/%m/%d %T}.000, 0, {used} MiB, 24564 MiB"),
        "--columns timestamp,_,memory.used,memory.total",
        {},
    ),
    "holes of any length before rows": (
        leak("0, {used}", "index, memory.used\n").replace("\n0, 1", "\n\0\0\0000, 1"),
        f"{TOTAL} --interval 1m",
        {"gpu": "0"},
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_the_leak_raises_one_page_for_its_holder(tmp_path, name):
    content, flags, labels = LEAKS[name]
    moments, summary = read_in(tmp_path, content, flags=flags)
    [page] = replay(moments, load_thresholds(None, []))
    assert (page.severity, dict(page.labels)) == ("critical", labels)
    assert 55 <= (page.starts_at - moments[0].time) / 60 <= 75
    assert summary.skipped == 0
    assert max(max(holders(m).values()) for m in moments) == pytest.approx(24360, abs=1)


@pytest.mark.parametrize(
    ("content", "flags", "advice"),
    [
        (leak("  1  90  40", "# gpu    sm   mem\n"), TOTAL, "dmon -s m -o DT"),
        (leak("{seconds},{bytes}", f"Step,{WANDB_COLUMN}Bytes\n"), TOTAL, "Relative Time"),
        (LEAKS["W&B in bytes"][0], "", "--total"),
        (LEAKS["dmon"][0], "", "--total"),
        (json.dumps([{"gpu": 0, "memory": {"used": 5}}] * 9, indent=1), "", "log this instead"),
        (leak("Timestamp : {t:%c}\nFB Memory Usage\n  Used : {used} MiB"), "", "log this instead"),
    ],
    ids=["dmon's load", "W&B by step", "W&B's size", "dmon's size", "JSON", "nvidia-smi -q"],
)
def test_a_log_that_lacks_something_is_refused_with_advice(tmp_path, content, flags, advice):
    with pytest.raises(UsageError, match=advice):
        read_in(tmp_path, content, flags=flags)
