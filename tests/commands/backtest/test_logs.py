"""Logs as people save them give the same Moments as a clean one. All samples are made up."""

import gzip
import math
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_exporter.cli import build_parser
from gpumem_exporter.commands.backtest.logs.reader import Logs
from gpumem_exporter.commands.backtest.summary import Summary
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.times import find_zone, flag_time

MIB = 2**20
START = datetime(2026, 2, 3, 11, 58, tzinfo=UTC).timestamp()
HEADER = "timestamp, memory.used [MiB], memory.total [MiB]\n"
APPS = "timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]\n"
CLEAN = [(START + 60 * n, 1500 + n, 24000) for n in range(6)]


def smi(time, zone=UTC):
    return datetime.fromtimestamp(time, zone).strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]


def log(row="{t}, {used} MiB, {total} MiB", header=HEADER, spell=smi, rows=CLEAN):
    if isinstance(spell, str):
        pattern = spell
        spell = lambda time: datetime.fromtimestamp(time, UTC).strftime(pattern)  # noqa: E731
    return header + "".join(row.format(t=spell(t), used=u, total=n) + "\n" for t, u, n in rows)


def read_in(folder, *contents, flags=""):
    paths = []
    for number, content in enumerate(contents):
        name, content = content if isinstance(content, tuple) else (f"{number}.csv", content)
        paths.append(folder / name)
        paths[-1].write_bytes(content if isinstance(content, bytes) else content.encode())
    arguments = ["backtest", *map(str, paths), "--timezone=UTC", *flags.split()]
    options, summary = build_parser().parse_args(arguments), Summary()
    zone = find_zone(options.timezone)
    start = options.start and flag_time("--start", options.start, 0, zone)
    return list(Logs(options, zone, start, summary).moments(0, math.inf)), summary


@pytest.fixture
def read(tmp_path):
    return lambda *contents, flags="": read_in(tmp_path, *contents, flags=flags)


def sizes(moments):
    return [(m.time, sum(m.held_bytes.values()) / MIB, m.total_bytes / MIB) for m in moments]


def holders(moment):
    return {dict(owner).get("pid"): size / MIB for owner, size in moment.held_bytes.items()}


SAME = {
    "clean": log(),
    "no units": log("{t},{used},{total}", "timestamp,memory.used,memory.total\n"),
    "order and case": log("{total}, P0, {used}, {t}", "MEMORY.TOTAL, Pstate, Memory.Used, TIME\n"),
    "own names": log("{t},40,{used},{total}", "time,mem_util_percent,mem_used_mb,mem_total_mb\n"),
    "bytes": log(
        "{t},{used},{total}",
        "ts,used_bytes,total_bytes\n",
        rows=[(t, used * MIB, total * MIB) for t, used, total in CLEAN],
    ),
    "only free": log(
        header="timestamp, memory.free, memory.total\n", rows=[(t, n - u, n) for t, u, n in CLEAN]
    ),
    "used and free": log(
        header="timestamp, memory.used, memory.free\n", rows=[(t, u, n - u) for t, u, n in CLEAN]
    ),
    "repeated header": log(HEADER + "{t}, {used}, {total}", ""),
    "changed header": log(rows=CLEAN[:3])
    + log("{total}, {t}, {used}", "memory.total, timestamp, memory.used\n", rows=CLEAN[3:]),
    "semicolons": log("{t};{used},0;{total},00", HEADER.replace(",", ";")),
    "tabs": log("{t}\t{used}\t{total}", HEADER.replace(", ", "\t")),
    "quoted": log('"{t}","{used:,} MiB","{total:,}"', '"timestamp","memory.used","memory.total"\n'),
    "padded": log("{t},{used},{total},,", "timestamp,memory.used,memory.total,,\n") + ",,,,\n",
    "CRLF and blank lines": log().replace("\n", "\r\n\r\n"),
    "no last newline": log().rstrip(),
    "BOM": log().encode("utf-8-sig"),
    "UTF-16": log().replace("\n", "\r\n").encode("utf-16"),
    "gzip": ("gpu.log.1.gz", gzip.compress(log().encode())),
    "epoch": log(spell=int),
    "epoch ms": log(spell=lambda time: int(time * 1000)),
    "epoch ns": log(spell=lambda time: int(time) * 10**9),
    "spreadsheet days": log(spell=lambda time: 25569 + time / 86400),
    "ISO": log(spell="%Y-%m-%dT%H:%M:%SZ"),
    "offset": log(spell=lambda t: datetime.fromtimestamp(t, ZoneInfo("Asia/Kolkata")).isoformat()),
    "date command": log(spell="%a %b %e %H:%M:%S UTC %Y"),
    "twelve hours": log(spell="%d %b %Y %I:%M:%S %p"),
    "dots": log(spell="%d.%m.%Y %H:%M"),
    "digits only": log(spell="%Y%m%d_%H%M%S"),
    "date column": log(header="date, time, memory.used, memory.total\n", spell="%F, %T"),
    "spaces": log("{t}  {used} MiB   {total} MiB", "Time    Mem Used   Mem Total\n", "%F %T"),
    "date lines": log("{t}\nmemory.used, memory.total\n{used}, {total}", "", "%a %b %e %T UTC %Y"),
    "epoch lines": log("{t}\n{used}, {total}", "memory.used, memory.total\n", int),
    "hole at the start": "\0" * (2**15 - 20) + log(),
    "holes before rows": log("\0\0{t}, {used}, {total}"),
    "host RAM first": log(
        "{t},9.6,64,{used},{total}", "Time,Mem_Used(GB),Mem_Total(GB),GPU_Mem_Used,GPU_Mem_Total\n"
    ),
    "newest first": log(rows=CLEAN[::-1]),
    "concatenated": log(rows=CLEAN[3:]) + log(rows=CLEAN[:3]),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_read_like_a_clean_log(read, form):
    moments, summary = read(SAME[form])
    assert sizes(moments) == CLEAN
    assert (summary.rows, summary.skipped, summary.notes()) == (6, 0, [])


SKIPPED = {
    "title": ("GPU memory\n" + log(), "line 1: GPU memory"),
    "title over spaces": (
        "GPU memory\n" + log("{t} {used} {total}", "time used total\n", int),
        "line 1: GPU memory",
    ),
    "error line": (log() + "Unable to determine the device handle for GPU0\n", "line 8: Unable"),
    "not available": (log() + f"{smi(START + 900)}, [N/A], 24000 MiB\n", "[N/A]"),
    "cut in a number": (log() + f"{smi(START + 900)}, 1500 MiB, 240", "cut short"),
    "cut in the time": (log() + "2026/02/03 12:1\n", "columns"),
    "negative": (log() + f"{smi(START + 900)}, -5, 24000\n", "no possible size"),
    "twice": (log(rows=[*CLEAN, CLEAN[2]]), "repeat the time"),
}


@pytest.mark.parametrize("form", SKIPPED)
def test_skipped_lines_are_counted_and_said(read, form):
    content, said = SKIPPED[form]
    moments, summary = read(content)
    assert sizes(moments) == CLEAN
    assert (summary.rows, summary.skipped) == (6, 1)
    assert said in summary.notes()[0]


AMBIGUOUS = {
    "no header": (log("{t}, 7, {used}, {total}", ""), "--columns timestamp,_,used,total"),
    "short header": (log("x, {t}, {used}, {total}"), "--columns _,time,memory.used,memory.total"),
    "long header": (log(header=f"index, {HEADER}"), "--columns time,memory.used,memory.total"),
    "unknown names": (log(header="a,b,c\n"), "--columns time,memory.used,memory.total"),
    "no time": (
        log("{used}, {total}", "memory.used, memory.total\n"),
        "--interval 1m --start 2026-02-03T11:58",
    ),
    "date lines with no header": (
        log("{t}\n{used}, 1, {total}, 90", ""),
        "--columns memory.used,_,memory.total,_",
    ),
    "seconds since the start": (
        log(spell=lambda time: time - START, header=""),
        "--columns time,memory.used,memory.total --start 2026-02-03T11:58",
    ),
    "no date": (log(spell="%T"), "--start 2026-02-03"),
    "no year": (log(spell="%b %e %T"), "--start 2026-01-01"),
    "day first": (log(spell="%d/%m/%Y %T"), "--date-order dmy"),
    "month first": (log(spell="%m/%d/%y %T"), "--date-order mdy"),
    "no total": (log("{t}, {used}", "timestamp, memory.used\n"), "--total 24000MiB"),
    "thousands": (log("{t};{used:,};{total}", HEADER.replace(",", ";")), "--decimal-mark point"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_the_flag_that_the_message_names_settles_it(read, form):
    content, flags = AMBIGUOUS[form]
    with pytest.raises(UsageError, match=flags.split()[0]):
        read(content)
    assert sizes(read(content, flags=flags)[0]) == CLEAN


def test_a_later_date_tells_the_order_of_an_earlier_one(read):
    rows = [(START + 86400 * day, 1500, 24000) for day in range(12)]
    for spelling in ("%d/%m/%Y %T", "%m/%d/%Y %T"):
        assert sizes(read(log(spell=spelling, rows=rows))[0]) == rows


def test_times_of_day_go_on_past_midnight(read):
    rows = [(START + 3600 * hour, 1500, 24000) for hour in range(50)]
    assert sizes(read(log(spell="%T", rows=rows), flags="--start 2026-02-03")[0]) == rows


def test_the_hour_that_comes_twice_stays_two_hours(read):
    paris, night = ZoneInfo("Europe/Paris"), datetime(2025, 10, 25, 23, tzinfo=UTC).timestamp()
    rows = [(night + 300 * n, 1500 + n, 24000) for n in range(60)]
    content = log(spell=lambda time: smi(time, paris), rows=rows)
    moments, summary = read(content, flags="--timezone Europe/Paris")
    assert (sizes(moments), summary.notes()) == (rows, [])
    assert "--timezone" in read(content)[1].notes()[0]


def test_shuffled_or_overlapping_rows_at_night_are_not_taken_for_summer_time(read):
    night = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
    rows = [(night + 60 * n, 1500 + n, 24000) for n in range(241)]
    for order in (random.Random(1).sample(rows, len(rows)), rows[:120] + rows[62:]):
        assert sizes(read(log(rows=order))[0]) == rows


def test_times_of_day_that_go_backwards_are_refused(read):
    with pytest.raises(UsageError, match="go backwards"):
        read(log(spell="%T", rows=CLEAN[::-1]), flags="--start 2026-02-03")


def test_elapsed_seconds_with_thousands_marks_are_read_or_refused(read):
    rows = [(600 * n, 1500, 24000) for n in range(4)]
    header = "time;used;total\n"
    assert sizes(read(log("{t:,.1f};{used};{total}", header, float, rows))[0]) == rows
    with pytest.raises(UsageError, match="1,200 may have a thousands mark"):
        read(log("{t:,};{used};{total}", header, int, rows))


def test_elapsed_milliseconds_are_not_seconds(read):
    content = log(header="time_ms,used,total\n", spell=lambda time: int(time - START) * 1000)
    assert sizes(read(content, flags="--start 2026-02-03T11:58")[0]) == CLEAN


@pytest.mark.parametrize(
    "header",
    ["time,mem_used_gb,total_gb,cpu\n", "time,vram_used_gb,vram_total_gb,gpu_used_gb\n"],
    ids=["may be host RAM", "two candidates"],
)
def test_a_doubtful_column_is_refused_with_flags_that_work(read, header):
    content = log("{t},{used},{total},1", header, rows=[(START, 2, 24)])
    with pytest.raises(UsageError, match="--columns") as error:
        read(content, flags="--total 24GiB")
    advice = str(error.value).rpartition(": ")[2]
    assert sizes(read(content, flags=f"--total 24GiB {advice}")[0]) == [(START, 2048, 24576)]


def test_a_cut_gzip_file_gives_the_rows_before_the_cut(read):
    rows = [(START + 60 * n, 1500 + n, 24000) for n in range(200)]
    moments, summary = read(("gpu.gz", gzip.compress(log(rows=rows).encode())[:-30]))
    assert 190 < len(moments) < 200
    assert (sizes(moments), summary.partial) == (rows[: len(moments)], True)


def test_rotated_files_in_any_order_and_with_one_header(read):
    parts = [log(rows=CLEAN[:2]), log(header="", rows=CLEAN[2:4]), log(header="", rows=CLEAN[4:])]
    moments, _ = read(parts[2], "", parts[0], parts[1])
    assert sizes(moments) == CLEAN
    assert {moment.memory for moment in moments} == {()}


def test_logs_of_two_machines_are_kept_apart(read):
    other = [(time + 1, 9000, total) for time, _, total in CLEAN]
    moments, _ = read(
        *(
            (f"{node}.log.{part}", log(rows=rows[3 * part : 3 * part + 3]))
            for node, rows in (("east", CLEAN), ("west", other))
            for part in (1, 0)
        )
    )
    for name, rows in (("east.log.0", CLEAN), ("west.log.0", other)):
        assert sizes(m for m in moments if dict(m.memory)["log"].endswith(name)) == rows


def unindexed(polls):
    return log(
        rows=[
            (START + 5 * n + 0.004 * gpu, used, 24000)
            for n, poll in enumerate(polls)
            for gpu, used in enumerate(poll)
        ]
    )


def by_gpu(moments):
    found = {}
    for moment in moments:
        found.setdefault(dict(moment.memory).get("gpu"), []).append(holders(moment)[None])
    return found


def test_gpus_with_no_index_are_told_by_their_place_in_a_poll(read):
    moments, summary = read(unindexed([(1, 2, 3)] * 9 + [(1, "[N/A]", 3), (1, 3), (1, 2, 3)]))
    assert by_gpu(moments) == {"0": [1] * 11, "1": [2] * 10, "2": [3] * 11}
    assert summary.skipped == 3


def test_a_log_that_names_the_node_and_not_the_gpu(read):
    row = "{t}, a, 1, 99\n{t}, a, 2, 99\n{t}, b, 3, 99\n{t}, b, 4, 99"
    moments, _ = read(log(row, "timestamp, host, memory.used, memory.total\n"))
    found = {(*dict(m.memory).values(), holders(m)[None]) for m in moments}
    assert found == {("0", "a", 1), ("1", "a", 2), ("0", "b", 3), ("1", "b", 4)}


def test_uneven_polls_need_the_number_of_gpus(read):
    content = unindexed([(1, 2), (1,), (2, 1, 2), (1, 2, 1, 2), (1, 2), (1, 2)])
    with pytest.raises(UsageError, match="--gpus"):
        read(content)
    assert by_gpu(read(content, flags="--gpus 2")[0]) == {"0": [1] * 7, "1": [2] * 7}


def apps(*polls, header=APPS):
    return header + "".join(
        f"{smi(START + 60 * n + 0.003 * place)}, {row} MiB\n"
        for n, poll in enumerate(polls)
        for place, row in enumerate(poll)
    )


def test_a_poll_of_processes_is_one_moment_for_each_gpu(read):
    first = ['GPU-a, 7, "x, y, 10', "GPU-b, 7, train, 20", "GPU-a, 8, a,b, c, 30"]
    second = ["GPU-a, 8, renamed, 31", "GPU-a, 9, [Not Found], 40"]
    moments, summary = read(apps(first[1:], second, first[:1]), flags="--total 80GiB")
    assert [(dict(m.memory)["gpu_uuid"], holders(m)) for m in moments] == [
        ("GPU-b", {"7": 20}),
        ("GPU-a", {"8": 30}),
        ("GPU-a", {"8": 31, "9": 40}),
        ("GPU-a", {"7": 10}),
    ]
    assert list(moments[2].held_bytes) == [(("command", "a,b, c"), ("pid", "8")), (("pid", "9"),)]
    assert summary.skipped == 0


def test_a_gpu_that_is_no_longer_listed_has_been_emptied(read):
    polls = [["GPU-a, 7, x, 10", "GPU-b, 8, x, 10"]] * 2 + [["GPU-b, 8, x, 10"]] * 10
    moments, _ = read(apps(*polls), flags="--total 80GiB")
    assert [(m.time - START, holders(m)) for m in moments[1:3]] == [(60, {"7": 10}), (120, {})]
    assert holders(moments[-1]) == {"8": 10}


def test_processes_take_the_total_from_a_log_of_their_gpu(read):
    processes = apps(*[["GPU-a, 7, x, 1000"]] * 6)
    gpus = log(
        "{t}, 3, GPU-a, 1500, 22000, {total}\n{t}, 4, GPU-b, 5, 900, 999",
        "timestamp, index, uuid, memory.used, memory.free, memory.total\n",
        spell=lambda time: smi(time - 20),
    )
    with pytest.raises(UsageError, match="--total"):
        read(processes)
    moments = [m for m in read(processes, gpus)[0] if "7" in holders(m)]
    assert len(moments) == 6
    for moment in moments:
        assert moment.memory == (("gpu", "3"), ("gpu_uuid", "GPU-a"))
        assert holders(moment) == {"7": 1000, None: 500}
        assert (moment.total_bytes, moment.free_bytes) == (24000 * MIB, 22000 * MIB)


def test_processes_on_gpus_that_no_column_names(read):
    content = apps(*[["7, 20000", "8, 21000"]] * 2, header="timestamp, pid, used_gpu_memory\n")
    with pytest.raises(UsageError, match="--gpu-per-process"):
        read(content, flags="--total 24000")
    moments, _ = read(content, flags="--total 24000 --gpu-per-process")
    assert [holders(moment) for moment in moments] == [{"7": 20000}] * 2 + [{"8": 21000}] * 2


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (log("{t}, [N/A], {total}"), "", r"no line can be used.*\[N/A\]"),
        (log("{t}, {used}", "timestamp, memory.used\n"), "--total 1GiB", "Check --total"),
        (log(), "--columns time,used", "--columns names 2, but its rows have 3"),
        (("gpu.gz", log()), "", "gpu.gz: Not a gzipped file"),
        (random.Random(1).randbytes(10**5), "", "0.csv: "),
    ],
    ids=["unknown", "total", "columns", "gzip", "noise"],
)
def test_refusals_name_the_cause(read, content, flags, cause):
    with pytest.raises(UsageError, match=cause) as error:
        read(content, flags=flags)
    assert str(error.value).isprintable()


@pytest.mark.long
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from([log(), apps(["GPU-a, 7, x, 10"], ["GPU-a, 7, x, 11"])]), st.data())
def test_a_damaged_log_is_read_or_refused(tmp_path_factory, content, data):
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        noise = data.draw(st.text(',;"\n\t\0 :/.-+e09²[', max_size=5))
        content = content[:at] + noise + content[at + data.draw(st.integers(0, 30)) :]
    try:
        moments, _ = read_in(tmp_path_factory.getbasetemp(), content, flags="--total 80GiB")
    except UsageError:
        return
    for memory in {moment.memory for moment in moments}:
        times = [moment.time for moment in moments if moment.memory == memory]
        assert times == sorted(set(times))
