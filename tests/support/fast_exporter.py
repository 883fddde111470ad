"""The exporter, with the clocks of its findings running fast, to go with a fast `stack`.

python tests/support/fast_exporter.py SPEED FLAGS...
"""

import sys
from functools import partialmethod

from gpumem_exporter.analysis.activity import ActivityHistory
from gpumem_exporter.analysis.findings.follow import Findings
from gpumem_exporter.cli import main
from gpumem_exporter.node.monitor import Monitor


def command(speed):
    return [sys.executable, __file__, str(speed)]


def speed_up(speed):
    record, update = ActivityHistory.record, Findings.update

    def record_fast(self, pid, used, activity, now, *more):
        activity = activity and {each: seconds * speed for each, seconds in activity.items()}
        return record(self, pid, used, activity, now * speed, *more)

    ActivityHistory.record = record_fast
    Findings.update = lambda self, snapshot, keys, now: update(self, snapshot, keys, now * speed)
    Monitor.__init__ = partialmethod(Monitor.__init__, speed=speed)


if __name__ == "__main__":
    speed_up(float(sys.argv.pop(1)))
    sys.exit(main())
