"""Puts a failed native allocation into a process's record, so that it is judged like any other."""

from gpumem_exporter.model.native import Trace
from gpumem_exporter.model.probe_record import Record


def with_native_failure(record: Record | None, trace: Trace | None) -> Record | None:
    """Return the probe's record with the failure that matters, or a new record if there is none."""
    if not (trace and trace.failure):
        return record
    if not record:
        return Record(trace.time, "exited" if trace.exited else "running", failure=trace.failure)
    # A pool's call often fails and is retried. Only the probe knows whether the program noticed.
    own = record.failure if record.failure and record.failure.framework else None
    if trace.failed_in_pool or (own and own.time > trace.failure.time):
        return record
    if own and record.ending == "out_of_memory":
        return record
    # A probe with no pool to sample writes seldom, so its time may be from before the failure.
    return record._replace(failure=trace.failure, time=record.time if record.pools else trace.time)
