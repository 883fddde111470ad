import sys
import time

import workload  # noqa: F401

events = []


def trace(frame, event, _):
    events.append((frame.f_code.co_name, event))
    return trace


def work():
    time.sleep(0.3)


sys.settrace(trace)
work()
sys.settrace(None)
print(events)
