"""Score the detector and the shipped thresholds on leaking and healthy GPUs."""

import argparse
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.leakbench import cases, harder, ordinary, unseen
from gpumem_exporter.commands.backtest.records import Labels, Moment
from gpumem_exporter.commands.backtest.replay import replay
from gpumem_exporter.commands.backtest.thresholds import load_thresholds

LEAD_MINUTES = 10
SUITES: dict[str, Callable[[random.Random], Iterable[cases.Case]]] = {
    "main": lambda r: [
        *cases.generated(r),
        *cases.recorded(r, Path(__file__).with_name("recorded.json")),
    ],
    "harder": lambda r: cases.generated(r, harder.LEAKS, harder.HEALTHY),
    "unseen": lambda r: cases.generated(r, unseen.LEAKS, unseen.HEALTHY, each=12),
    "ordinary": lambda r: cases.generated(r, ordinary.LEAKS, ordinary.HEALTHY, each=12),
}


class Score(NamedTuple):
    leaks: int
    caught: int
    lead_minutes: float
    healthy: int
    paged: int
    alerted: int
    wrong: Counter[str]


def _moments(case: cases.Case) -> Iterator[Moment]:
    for minute in range(max(map(len, case.processes))):
        held: dict[Labels, int] = {
            (("pid", str(pid)),): size
            for pid, curve in enumerate(case.processes, 1)
            # In the driver's pages of 2 MiB.
            if minute < len(curve) and (size := int(curve[minute] * case.card_mib / 2) << 21)
        }
        yield Moment(60 * minute, "gpu", (), case.card_mib << 20, None, held)


def score(suite: str, seed: int) -> Score:
    todo, thresholds = list(SUITES[suite](random.Random(seed))), load_thresholds(None, ())
    leads: list[float] = []
    wrong: Counter[str] = Counter()
    paged = alerted = 0
    for case in todo:
        alerts = [
            alert for alert in replay(_moments(case), thresholds) if "Leak" in alert.alertname
        ]
        pages = [alert for alert in alerts if alert.severity == "critical"]
        if case.leak:
            lead = len(case.processes[0]) - 1 - pages[0].starts_at / 60 if pages else 0
            if lead >= LEAD_MINUTES and {page.labels for page in pages} == {(("pid", "1"),)}:
                leads.append(lead)
            else:
                wrong[f"missed {case.family}"] += 1
        elif alerts:
            alerted, paged = alerted + 1, paged + bool(pages)
            wrong[f"false {'page' if pages else 'warning'} {case.family}"] += 1
    leaks, lead = sum(case.leak for case in todo), statistics.median(leads or [0])
    return Score(leaks, len(leads), lead, len(todo) - leaks, paged, alerted, wrong)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="main")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    found = score(options.suite, options.seed)
    for what, count in sorted(found.wrong.items()):
        print(f"  {what}: {count}")
    print(
        f"caught {found.caught} of {found.leaks}, median lead {found.lead_minutes:.0f} min;",
        f"of {found.healthy} healthy, {found.paged} paged and {found.alerted} alerted",
    )


if __name__ == "__main__":
    main()
