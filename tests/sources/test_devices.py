import time

import pytest

from tests.support import standin
from tests.support.standin import MIB, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN_ERROR, Device


def test_memory_adds_up_and_the_reserve_is_not_used(driver, serve, puppet):
    driver.devices[0].uncharged_mib = 100
    driver.charge(puppet().pid, 1000)
    scrape = serve().scrape()
    kinds = ("total", "used", "free", "reserved", "unattributed")
    sizes = [scrape.value(f"device_memory_{kind}_bytes", gpu=0) / MIB for kind in kinds]
    assert sizes == [81920, 1100, 81920 - 1100 - 512, 512, 100]
    assert scrape.value("device_utilization_ratio", gpu=0) == 0.42
    assert scrape.value("device_power_watts", gpu=0) == 123.5
    assert scrape.labels("device_info", gpu=1)["pci_address"] == "00000000:02:00.0"


def test_memory_is_read_at_scrape_time(driver, serve, puppet):
    exporter, pid = serve(), puppet().pid
    exporter.scrape()  # or the next could share the reading that the exporter takes as it starts
    for mib in (100, 200, 50):
        driver.charge(pid, mib)
        assert exporter.scrape().value("process_memory_used_bytes", pid=pid) == mib * MIB


def test_the_three_lists_are_merged_not_added(driver, serve, puppet):
    both, graphics, client = (puppet().pid for _ in range(3))
    driver.charge(both, 300, lists="CG")
    driver.charge(graphics, 40, lists="G")
    driver.charge(client, 744, lists="CM")
    scrape = serve().scrape()
    used = {int(s.labels["pid"]): s.value / MIB for s in scrape.find("process_memory_used_bytes")}
    assert used == {both: 300, graphics: 40, client: 744}
    assert scrape.value("process_active_seconds_total", pid=both) == 0
    assert scrape.value("process_active_seconds_total", pid=client) is None


def test_a_process_on_two_gpus_has_its_host_memory_once(driver, serve, puppet):
    pid = puppet().pid
    driver.charge(pid, 100)
    driver.charge(pid, 200, device=1)
    scrape = serve().scrape()
    assert len(scrape.find("process_memory_used_bytes", pid=pid)) == 2
    assert len(scrape.find("process_host_memory_bytes", pid=pid)) == 1


def test_mig_instances_are_devices_and_follow_a_reconfiguration(driver, serve, puppet):
    pid = puppet().pid
    driver.devices += [Device(0, f"MIG-{n}", instance=n, total_mib=40000) for n in (1, 2)]
    driver.charge(pid, 700, device=3, percent=50)
    exporter = serve()

    def totals(scrape):
        return {s.labels["gpu_uuid"] for s in scrape.find("device_memory_total_bytes", gpu=0)}

    scrape = exporter.scrape()
    assert totals(scrape) == {"MIG-1", "MIG-2"}
    assert scrape.owner(pid)["gpu_uuid"] == "MIG-2"
    assert scrape.labels("device_info", gpu_uuid="MIG-2")["parent_uuid"] == "GPU-standin-0"
    assert not scrape.find("process_active_seconds_total")
    driver.raise_xid(31, instance=2)
    assert exporter.scrape().labels("device_xid_errors_total")["gpu_uuid"] == "MIG-2"

    driver.devices[2:] = [Device(0, "MIG-3", instance=1)]  # it reuses the first one's handle
    driver.save()
    scrape = exporter.scrape()
    assert totals(scrape) == {"MIG-3"}
    assert all(sample.value == 1 for sample in scrape.find("device_up"))
    del driver.devices[2]
    driver.save()
    assert totals(exporter.scrape()) == {"GPU-standin-0"}


def test_a_unified_memory_board_serves_processes_without_device_memory(driver, serve, puppet):
    driver.fault("GetMemoryInfo", "error", NOT_SUPPORTED)
    driver.charge(pid := puppet().pid, 500)
    scrape = serve().scrape()
    assert "gpumem_device_memory" not in scrape.text
    assert scrape.value("process_memory_used_bytes", pid=pid) == 500 * MIB


def test_under_wsl_unknown_sizes_are_absent_not_zero(driver, serve, puppet):
    driver.devices[0].uncharged_mib = 4000
    driver.fault("Utilization", "error", NOT_SUPPORTED)
    driver.charge(pid := puppet().pid, None)
    scrape = serve().scrape()
    assert scrape.value("device_memory_used_bytes", gpu=0) == 4000 * MIB
    assert scrape.value("process_stopped", pid=pid) == 0
    for name in ("process_memory_used_bytes", "process_active_seconds_total"):
        assert not scrape.find(name)
    assert not scrape.find("device_memory_unattributed_bytes", gpu=0)


def test_a_broken_sensor_hides_only_itself(driver, serve):
    driver.fault("GetPowerUsage", "error", UNKNOWN_ERROR)
    scrape = serve().scrape()
    assert not scrape.find("device_power_watts")
    assert scrape.value("device_up", gpu=0) == 1


def test_a_refused_process_list_is_a_failure_not_an_empty_gpu(driver, serve):
    driver.fault("ComputeRunningProcesses", "error", NO_PERMISSION, gpu=0)
    scrape = serve().scrape()
    assert scrape.value("source_success", source="driver_processes") == 0
    assert [s.labels["gpu"] for s in scrape.find("device_memory_unattributed_bytes")] == ["1"]


@pytest.mark.long
@pytest.mark.parametrize("variant", ["EARLY_R535", "OLD_DRIVER", "UNKNOWN_LAYOUT"])
def test_other_record_layouts_give_right_values_or_a_refusal(
    variant, driver, serve, puppet, tmp_path
):
    sizes = {puppet().pid: mib for mib in (100, 2000, 30000)}
    for pid, mib in sizes.items():
        driver.charge(pid, mib)
    library = standin.build(tmp_path / variant, variant)
    exporter = serve(env={"LD_LIBRARY_PATH": str(library.parent)})
    scrape = exporter.scrape()
    used = {int(s.labels["pid"]): s.value / MIB for s in scrape.find("process_memory_used_bytes")}
    if variant == "UNKNOWN_LAYOUT":
        assert used == {}
        assert "layout that we do not know" in exporter.log()
    else:
        assert used == sizes
    assert bool(scrape.find("device_memory_reserved_bytes")) == (variant != "OLD_DRIVER")


def test_xids_are_counted_with_their_time(driver, serve):
    exporter = serve()
    assert not exporter.scrape().find("device_xid_errors_total")
    before = time.time()
    for xid in (31, 31, 79):
        driver.raise_xid(xid, gpu=1)
    scrape = exporter.scrape()
    counts = {s.labels["xid"]: s.value for s in scrape.find("device_xid_errors_total", gpu=1)}
    assert counts == {"31": 2, "79": 1}
    assert before <= scrape.value("device_xid_last_timestamp_seconds", xid=31) <= time.time()
