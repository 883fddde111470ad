"""The series that the dashboards read, and helpers that write PromQL."""

from dataclasses import dataclass

from .style import Word, Words

# The value of a filter that is left open.
ALL = "All"
# These labels tell holders apart. Host RAM has no gpu_uuid, and a job's workers have no pid.
HOLDER = "instance, gpu_uuid, pid, user, pod, job_id"
OWNER = "instance, user, pod, job_id"

MEMORY = "gpumem_process_memory_used_bytes"
HOST_MEMORY = "gpumem_process_host_memory_bytes"
LIVE = "gpumem_process_pool_live_bytes"
RESERVED = "gpumem_process_pool_reserved_bytes"
HELD = "gpumem_growth_held_bytes"
ALLOCATION = "gpumem_device_allocation_info"
OUTSIDE = "gpumem_process_outside_allocation"
PROCESS_INFO = "gpumem_process_info"
OWNER_INFO = "gpumem_owner_info"
UNUSED_SINCE = "gpumem_allocation_unused_since_seconds"
IS_UNUSED = 'state="unused"'
OUT_OF_MEMORY = "gpumem_out_of_memory_timestamp_seconds"
RAN_OUT_BEFORE = "gpumem_process_earlier_out_of_memory_times"
VERDICT = "holder:gpumem_verdict:code"
LEAK = "holder:gpumem_leak:held"
TIME_LEFT = "holder:gpumem_time_left_seconds:min"
PROCESS_STATE = "process:gpumem_memory_bytes:by_state"
STALLED = "process:gpumem_stalled:seen"
NODE_STATE = "instance:gpumem_memory_bytes:by_state"
WASTED_GPUS = "owner:gpumem_gpus:by_state"
# The nodes where a fault would be found. Elsewhere, having no finding is not good news.
WATCHED = "instance:gpumem_watched:info"


@dataclass(frozen=True)
class Scope:
    """Label matchers. Calling a scope selects a metric by them, and by any more that are given."""

    matchers: str = ""

    def __call__(self, metric: str, *more: str) -> str:
        matchers = ", ".join(filter(None, (self.matchers, *more)))
        return f"{metric}{{{matchers}}}" if matchers else metric

    def narrowed(self, matcher: str) -> "Scope":
        return Scope(f"{self.matchers}, {matcher}")


# For series that exist only while a finding holds, and so are few on any fleet.
ANYWHERE = Scope()


def chosen(*variables: str) -> Scope:
    """Select by dashboard variables, each of which is named after the label that it filters."""
    return Scope(", ".join(f'{name}=~"${name}"' for name in variables))


def either(*exprs: str) -> str:
    return "\nor ".join(exprs)


def joined(expr: str, label: str, sources: str, separator: str = "|") -> str:
    quoted = ", ".join(f'"{source}"' for source in sources.split(", "))
    return f'label_join({expr},\n"{label}", "{separator}", {quoted})'


def literal(**labels: str) -> str:
    """Return one series with just these labels, which `absent` takes from its selector."""
    matchers = ", ".join(f'{name}="{value}"' for name, value in labels.items())
    return f"absent(nothing{{{matchers}}})"


def constant(value: float, while_present: str) -> str:
    return f"{value} * group({while_present})"


def ranked(*exprs: str) -> str:
    """Give the series of each query that query's position. With `min`, the earliest wins."""
    return either(*(f"{position} + 0 * ({expr})" for position, expr in enumerate(exprs)))


def coded(*states: tuple[Word, str]) -> tuple[str, Words]:
    """Return the ranked queries of the states, and the word for each rank."""
    return ranked(*(when for _, when in states)), dict(enumerate(word for word, _ in states))


def in_range(selector: str) -> str:
    """Return the last value in the time range, for an instant query."""
    return f"last_over_time({selector}[$__range])"


def with_program(processes: str, info: str) -> str:
    """Add each process's `_program` label, where the series of `info` have one."""
    names = f"topk by (instance, pid) (1, {info})"
    return (
        f"{processes} * on (instance, pid) group_left (_program) {names}\n"
        f"or ignoring (_program) {processes}"
    )


def happened(timestamps: str) -> str:
    """Return the events of the time range, from a series whose value is the event's time."""
    return f"({in_range(timestamps)} > time() - $__range_s)"


def hours(selector: str, by: str = "") -> str:
    """Add up a series over time. The rules record once a minute, so each sample is a minute."""
    return f"sum{f' by ({by}) ' if by else ''}(sum_over_time({selector}[$__range])) / 60"
