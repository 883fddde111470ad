"""Records all that `run` sees of a command, and plays it back to be judged again.

    python -m tests.support.recording FILE ARGUMENTS...

is `gpumem-exporter ARGUMENTS...`, and also writes the recording to FILE.
"""

import json
import lzma
import sys
from pathlib import Path

import msgspec

from gpumem_exporter import cli
from gpumem_exporter.analysis.account.history import DeviceSample, HostSample, RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.analysis.oom.causes import Neighbour
from gpumem_exporter.commands.run import command as run
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.native import Trace
from gpumem_exporter.model.pools import Frame
from gpumem_exporter.model.source_code import Excerpt
from gpumem_exporter.render.account import json_output as run_json
from gpumem_exporter.sources.probe.parse import parse_record


def plain(value):
    if isinstance(value, Frame):  # as the probe writes it
        return plain([value.file or "", value.line or 0, value.function or ""])
    if hasattr(value, "_asdict"):
        return {key: plain(item) for key, item in value._asdict().items()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return value.replace(f"{Path.cwd()}/", "").replace(sys.prefix, "/venv")
    return round(value, 3) if isinstance(value, float) else value


class RecordingHistory(RunHistory):
    def __init__(self, started_at):
        super().__init__(started_at)
        self.events, self.commands, self.sampled_until = [], {}, {}
        self.traced_until = {}

    def started(self, pid, command, parent=None):
        if self.commands.get(pid) != command:
            self.commands[pid] = command
            self.events.append(["started", pid, command, parent])
        return super().started(pid, command, parent)

    def add_host_sample(self, sample):
        super().add_host_sample(sample)
        resident, private = (
            {pid: held >> 20 << 20 for pid, held in by_pid.items()}  # whole MiB compress better
            for by_pid in (sample.resident, sample.private)
        )
        self.events.append(["host", sample._replace(resident=resident, private=private)])

    def ended(self, pid, now):
        super().ended(pid, now)
        self.events.append(["ended", pid, now])

    def add_samples(self, samples):
        super().add_samples(samples)
        for sample in samples:  # with only the largest of the neighbours, to keep the file small
            largest = sorted(sample.holders, key=lambda holder: holder.used_bytes)[-1:]
            holders = [h for h in sample.holders if h.pid in self.commands or h in largest]
            self.events.append(["look", sample._replace(holders=holders)])

    def add_trace(self, pid, trace):
        super().add_trace(pid, trace)
        if trace.time >= self.traced_until.get(pid, 0) + 0.3:
            self.traced_until[pid] = trace.time
            # As lists, which msgspec turns back into named tuples. Records have the failures.
            lists = json.loads(json.dumps(trace._replace(failure=None)))
            self.events.append(["trace", pid, lists])

    def add_record(self, pid, record):
        super().add_record(pid, record)
        since = self.sampled_until.get(pid, 0) - 0.01
        self.sampled_until[pid] = record.time
        pools = [
            pool._replace(samples=[s for s in pool.samples if s[0] > since] or pool.samples[-1:])
            for pool in record.pools
        ]
        self.events.append(["record", pid, record._replace(pools=pools)])


def without_old_histories(events):
    """Only a process's last record needs the history of its retainers."""
    last = {event[1]: event for event in events if event[0] == "record"}
    for event in events:
        if event[0] == "record" and event is not last[event[1]]:
            retainers = [each._replace(history=()) for each in event[2].retainers]
            event = [*event[:2], event[2]._replace(retainers=[] if event[2].pools else retainers)]
        yield event


def record(file, arguments):
    def judge_and_save(history, command, status, now, expected):
        account = judge(history, command, status, now, expected)
        sources = [
            [name, line, excerpt.lines.get(line)]
            for process in history.processes
            for (name, line), excerpt in process.excerpts.items()
            if excerpt.cell is None
        ]
        recording = [
            history.started_at,
            list(without_old_histories(history.events)),
            command,
            status,
            now,
            sources,
        ]
        Path(file).write_bytes(lzma.compress(json.dumps(plain(recording)).encode()))
        return account

    run.RunHistory, run.judge = RecordingHistory, judge_and_save
    return cli.main(arguments)


def play(file, expected=()):
    """Return the recorded history, and today's account of it."""
    started_at, events, command, status, now, sources = json.loads(
        lzma.decompress(file.read_bytes())
    )
    history = RunHistory(started_at)
    for kind, *fields in events:
        if kind == "look":
            [sample] = fields
            holders = tuple(Neighbour(**holder) for holder in sample["holders"])
            history.add_samples(
                [
                    DeviceSample(
                        sample["time"], Card(**sample["card"]), Memory(**sample["memory"]), holders
                    )
                ]
            )
        elif kind == "host":
            sample = HostSample(**fields[0])
            resident, private = ({int(pid): n for pid, n in by.items()} for by in sample[1:3])
            history.add_host_sample(sample._replace(resident=resident, private=private))
        elif kind == "trace":
            history.add_trace(fields[0], msgspec.convert(fields[1], Trace))
        elif kind == "record":
            history.add_record(fields[0], parse_record(json.dumps(fields[1])))
        else:
            getattr(history, kind)(*fields)
    for process in history.processes:
        process.excerpts |= {
            (name, line): Excerpt({line: text or ""}) for name, line, text in sources
        }
    return history, judge(history, command, status, now, expected)


def replay(file):
    """What `run --json` would write today."""
    return json.loads(run_json.render(play(file)[1]))


if __name__ == "__main__":
    sys.exit(record(sys.argv[1], sys.argv[2:]))
