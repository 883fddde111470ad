"""Made-up nodes and jobs, as the series that the exporter would have served. Times are minutes."""

import json
from collections import defaultdict

from tests.commands.backtest.backfill import START

GIB = 2**30
CARD = 80 * GIB
SCRAPES_A_MINUTE = 2


def unix(minute):
    return START + 60 * minute + 17.1


def _at(value, minute):
    return value(minute) if callable(value) else value


class Past:
    def __init__(self):
        self._series = defaultdict(dict)

    def add(self, metric, labels, values):
        pairs = sorted((name, str(value)) for name, value in labels.items() if value is not None)
        text = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)
        self._series[f"{metric}{{{text}}}"].update(values)

    def series(self):
        return sorted((name, dict(sorted(values.items()))) for name, values in self._series.items())


class Node:
    """A node that is not scraped during `gaps`. Without `peaks`, it lacks the peak gauges."""

    def __init__(self, past, name, until=300, gpus=2, gaps=(), peaks=True, since=0, **options):
        self._past, self._has_peaks, self.name = past, peaks, name
        self.labels = {"node": name, "instance": f"{name}:19835", "job": "gpumem-exporter"}
        self.labels["cluster"] = options.get("cluster")
        steps = range(since * SCRAPES_A_MINUTE, until * SCRAPES_A_MINUTE + 1)
        minutes = (step / SCRAPES_A_MINUTE for step in steps)
        self._scrapes = [minute for minute in minutes if not any(a < minute < b for a, b in gaps)]
        self.gauge("up", 1)
        if options.get("findings", True):
            self.gauge("findings_version", 1)
        self.gauge("simulated", int(options.get("simulated", False)))
        if options.get("allocations", True):
            self.gauge("source_success", options.get("allocations_read", 1), source="allocations")
        for gpu in range(gpus):
            model = options.get("model", "NVIDIA H100 80GB HBM3")
            self.gauge("device_info", 1, gpu=gpu, model=model, parent_uuid=options.get("parent"))
            self.gauge("device_memory_total_bytes", options.get("card", CARD), gpu=gpu)
            self.gauge("device_blind", int(gpu in options.get("blind", ())), gpu=gpu)

    def _with_device(self, labels):
        uuid = (
            f"GPU-{self.labels['cluster']}-{self.name}-{labels['gpu']}" if "gpu" in labels else None
        )
        return self.labels | {"gpu_uuid": uuid} | labels

    def gauge(self, metric, value, during=(0, 1e9), **labels):
        values = {
            minute: _at(value, minute)
            for minute in self._scrapes
            if during[0] < minute <= during[1]
        }
        self._past.add(f"gpumem_{metric}", self._with_device(labels), values)

    def rule(self, metric, value, during=(0, 1e9), **labels):
        minutes = (
            minute
            for minute in self._scrapes
            if during[0] < minute <= during[1] and minute % 1 == 0
        )
        self._past.add(metric, self._with_device(labels), dict.fromkeys(minutes, value))

    def give(self, owner, gpus, during, share=1, **extra):
        """`extra` are labels that only the start time has."""
        self.gauge("allocation_start_time_seconds", unix(during[0]), during, **owner | extra)
        for gpu in gpus:
            self.gauge("device_allocation_info", 1, during, gpu=gpu, **owner)
            self.gauge("device_allocation_gpus", share, during, gpu=gpu, **owner)

    def run(self, owner, pid, gpu, during, gib, spike=None, busy=0.9, info=None):
        """`spike` is a minute and a size that no scrape saw. `busy` None is unknown."""
        who = {k: v for k, v in owner.items() if k not in ("account", "partition")} | {"pid": pid}
        start, where = during[0], who | {"gpu": gpu}

        def used(minute):
            return int(_at(gib, minute) * GIB)

        def peak(minute):
            is_recent = spike and spike[0] <= minute <= spike[0] + 2
            return max(used(minute), spike[1] * GIB if is_recent else 0)

        self.gauge("process_memory_used_bytes", used, during, **where)
        self.gauge("process_start_time_seconds", unix(start), during, **where)
        self.gauge("process_host_memory_bytes", 4 * GIB, during, **who)
        self.gauge("process_info", 1, during, pid=pid, **info or {})
        if self._has_peaks:
            self.gauge("process_memory_peak_bytes", peak, during, **where)
        if busy is not None:
            seconds = busy if callable(busy) else lambda minute: (minute - start) * 60 * busy
            self.gauge("process_active_seconds_total", seconds, during, **where)
        return where

    def waste(self, owner, gpus, during, state="unused"):
        """The node's findings on GPUs that it gave out, and what the rules record of them."""
        for gpu in gpus:
            self.gauge("waste_gpus", 1, during, gpu=gpu, state=state, **owner)
            since = unix(during[0])
            self.gauge(
                "allocation_unused_since_seconds", since, during, gpu=gpu, state=state, **owner
            )
        self.rule("owner:gpumem_gpus:by_state", len(gpus), during, state=state, **owner)

    def out_of_memory(self, labels, minute, **more):
        more = {"cause": "unknown", "certain": "true"} | more
        self.gauge("out_of_memory_timestamp_seconds", unix(minute), (minute, 1e9), **labels | more)

    def xid(self, gpu, number, *minutes):
        def latest(now):
            return unix(max(minute for minute in minutes if minute <= now))

        during = (minutes[0], 1e9)
        self.gauge("device_xid_last_timestamp_seconds", latest, during, gpu=gpu, xid=number)
