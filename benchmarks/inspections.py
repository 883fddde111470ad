"""Inspects busy programs again and again, and counts crashes and hangs.

    python -m benchmarks.inspections .tools/conda/*/bin/python
    python -m benchmarks.inspections --cuda --jobs 8 python3

An inspection here enters, loads the probe, walks once and leaves. After every tenth, one more is
killed at a random moment. Each program is replaced after 25, so that first entries are tried too.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from gpumem_exporter.commands.inspect.entry import visiting
from gpumem_exporter.commands.inspect.interpreter import Interpreter, find_interpreter
from gpumem_exporter.commands.inspect.target import InspectedProcess
from gpumem_exporter.model.errors import UsageError

PROGRAM = Path(__file__).with_name("busy_program.py")
PATIENCE_SECONDS = 60
FAILURES = ("crashes", "hangs", "gave up", "left something")


def inspect(target: InspectedProcess, interpreter: Interpreter) -> None:
    with visiting(target, interpreter, PATIENCE_SECONDS) as reader:
        record = reader.read()
        if not (record and record.walks.count) or record.notes:
            raise UsageError(f"it made no clean walk: {record and record.notes}")


def inspect_and_die(target: InspectedProcess, interpreter: Interpreter, seconds: float) -> None:
    if not (child := os.fork()):
        try:
            inspect(target, interpreter)
        finally:
            os._exit(0)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def has_visitor(target: InspectedProcess) -> bool:
    try:
        names = [target.read(f"task/{thread}/comm") for thread in target.threads()]
    except OSError:  # one of its threads has just ended
        return has_visitor(target)
    return "gpumem-probe\n" in names


def one_program(python: str, kind: str, count: int, seed: int) -> tuple[Counter[str], list[float]]:
    """Return what happened, and the seconds that each inspection took."""
    tally, times, chance = Counter[str](), [], random.Random(seed)
    # Python 3.12 warns of the program's own forks among its own threads.
    command = [python, "-W", "ignore:This process", str(PROGRAM), kind]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as program,
        closing(InspectedProcess(program.pid)) as target,
    ):
        try:
            assert program.stdout
            program.stdout.readline()
            interpreter = find_interpreter(target)
            for number in range(count):
                if (seed * count + number) % 10 == 5:
                    inspect_and_die(target, interpreter, 0.003 * 100 ** chance.random())
                    tally["killed"] += 1
                began = time.monotonic()
                try:
                    inspect(target, interpreter)
                    tally["inspections"] += 1
                    times.append(time.monotonic() - began)
                except UsageError as error:
                    tally["gave up"] += 1
                    print(python, kind, error, file=sys.stderr)
            deadline = time.monotonic() + 10
            while has_visitor(target) and time.monotonic() < deadline:
                time.sleep(0.05)
            tally["left something"] += has_visitor(target)
            program.terminate()
            program.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            tally["hangs"] += 1
            program.send_signal(signal.SIGABRT)  # which prints its stacks
            program.wait(5)
        except OSError as error:
            tally["gave up"] += 1
            print(python, kind, repr(error), file=sys.stderr)
        finally:
            status = program.poll()
            program.kill()
        errors.seek(0)
        if (text := errors.read()) or status:
            tally["crashes"] += not tally["hangs"]
            print(python, kind, f"ended with {status}:", text, file=sys.stderr)
    return tally, times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    parser.add_argument("--inspections", type=int, default=1000, help="for each Python")
    parser.add_argument("--each", type=int, default=25, help="inspections of one program")
    parser.add_argument("--jobs", type=int, default=4, help="programs at a time")
    parser.add_argument("--cuda", action="store_true", help="the programs also train on a GPU")
    options, failed = parser.parse_args(), False
    seeds = range(-(-options.inspections // options.each))
    kinds = ["cuda" if options.cuda else "alone" if n % 20 == 1 else "threads" for n in seeds]
    with ProcessPoolExecutor(options.jobs) as pool:
        for python in options.pythons:
            started = [pool.submit(one_program, python, kinds[n], options.each, n) for n in seeds]
            results = [each.result() for each in started]
            tally = sum((counts for counts, _ in results), Counter[str]())
            times = [seconds for _, each in results for seconds in each] or [0]
            print(
                subprocess.check_output([python, "-V"], text=True).strip(),
                *(f"{name}: {tally[name]}" for name in ("inspections", "killed", *FAILURES)),
                f"median {statistics.median(times):.2f} s, longest {max(times):.1f} s",
                sep="; ",
                flush=True,
            )
            failed |= any(tally[name] for name in FAILURES)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
