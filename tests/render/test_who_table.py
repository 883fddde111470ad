"""The text of `who`."""

from rich.cells import cell_len

from gpumem_exporter.model.snapshot import (
    Owner,
    Process,
    ProcessInfo,
)
from gpumem_exporter.render import who_table
from tests.support.snapshots import LEAK, holding_alone


def test_a_host_leak_names_the_limit_that_explains_its_time_left():
    owner, info = Owner(7, "python"), ProcessInfo(uid=1)
    process = Process(owner, info, host_memory_bytes=2**30, host_outlook=LEAK)
    assert "limit" not in who_table.render(holding_alone(process))
    assert "limit 32.0 GiB" in who_table.render(
        holding_alone(process._replace(host_limit_bytes=2**35))
    )


def test_wide_letters_are_aligned_and_cut_by_their_width_on_screen():
    process = Process(Owner(7, "python", user="字" * 30), ProcessInfo(1), program="train.py")
    heading, _, _, line, *_ = who_table.render(holding_alone(process), 70).splitlines()
    assert "字~" in line.replace(" ", "")
    assert cell_len(line.partition("train.py")[0]) == heading.index("PROGRAM")
    assert cell_len(line) <= 70
