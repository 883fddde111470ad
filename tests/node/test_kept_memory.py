"""Memory that is in use, charged to no process, and nobody's fault."""

import json

import pytest

from tests.support import standin
from tests.support.standin import MIB

FUNCTION_NOT_FOUND = 13


def first_gpu(exporter):
    exporter.scrape()
    return json.loads(exporter.get("/api/v1/node"))["gpus"][0]


@pytest.mark.parametrize(
    ("model", "numa_node", "has_the_call", "coherent"),
    [
        ("Stand-in", 2, True, True),
        ("Stand-in GH200 480GB", -1, False, True),
        ("Stand-in GB200", -1, True, False),  # set up so that the driver manages the memory
        ("Stand-in H200", -1, False, False),
    ],
)
def test_pages_that_the_os_keeps_are_not_unattributed(
    model, numa_node, has_the_call, coherent, driver, serve, puppet
):
    device = driver.devices[0]
    device.model, device.numa_node, device.uncharged_mib = model, numa_node, 30000
    if not has_the_call:
        driver.fault("GetNumaNodeId", "error", FUNCTION_NOT_FOUND)
    driver.charge(pid := puppet().pid, 4000)
    exporter = serve()
    assert first_gpu(exporter)["unexplained"] is not coherent
    scrape = exporter.scrape()
    unattributed = scrape.value("device_memory_unattributed_bytes", gpu=0)
    assert unattributed == (None if coherent else 30000 * MIB)
    assert scrape.value("process_memory_used_bytes", pid=pid) == 4000 * MIB


def test_an_old_drivers_reserve_is_explained(serve, tmp_path):
    old = standin.Driver(tmp_path / "old", standin.build(tmp_path, "OLD_DRIVER"), gpus=1)
    old.devices[0].reserved_mib = 850
    old.save()
    exporter = serve(env=old.environment)
    assert not first_gpu(exporter)["unexplained"]
    old.devices[0].uncharged_mib = 2000
    old.save()
    assert first_gpu(exporter)["unexplained"]
