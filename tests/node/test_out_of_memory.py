"""Real processes that die, with and without a real probe, under the real exporter."""

import json
import os
import subprocess
import time

import pytest

from tests.support.exporter import WITHOUT_CAPABILITIES, run
from tests.support.probed import with_probe
from tests.support.tools import eventually

MIB = 2**20
ALL_BUT_A_LITTLE = 81000


@pytest.fixture
def probed(puppet, driver):
    def start(limit_mib=1000):
        child = puppet(env=with_probe(), stderr=subprocess.DEVNULL)
        code = f"from counted_pool import *; pool = CountedPool({limit_mib}); pool.allocate(900)"
        child.do(f"exec({code!r}, globals())")
        driver.charge(child.pid, 1500)
        return child

    return start


def end(driver, child, code="pass"):
    child.process.communicate(f"exec({code!r})\n")
    driver.free(child.pid)


def death_of(exporter, pid):
    scrape = exporter.until(lambda scrape: scrape.find("out_of_memory_timestamp_seconds", pid=pid))
    return scrape.labels("out_of_memory_timestamp_seconds", pid=pid)


@pytest.mark.long
def test_a_probe_gives_pools_and_a_certain_death_that_outlives_the_exporter(driver, serve, probed):
    child, exporter = probed(), serve()
    scrape = exporter.until(lambda scrape: scrape.find("process_pool_live_bytes"))
    assert scrape.value("process_pool_live_bytes", pid=child.pid, framework="torch") == 900 * MIB
    assert scrape.value("process_pool_limit_bytes", pid=child.pid) == 1000 * MIB
    end(driver, child, "pool.allocate(200)")

    death = death_of(exporter, child.pid)
    assert (death["cause"], death["certain"]) == ("does_not_fit", "true")
    assert "It held 900 MiB and asked for 200 MiB" in death["why"]
    assert death.items() >= scrape.owner(child.pid).items()
    assert exporter.scrape().value("out_of_memory_total", cause="does_not_fit") == 1
    exporter.process.terminate()
    exporter.process.wait()
    exporter = serve(port=exporter.port)
    assert death_of(exporter, child.pid) == death
    who = run("who", "--url", exporter.url, env=driver.environment).stdout
    assert (
        f"PID {child.pid} ({death['_program']}, {death['user']}) ran out of memory on GPU 0" in who
    )
    assert death["why"] in exporter.get("/").replace("&lt;", "<").replace("&gt;", ">")


@pytest.mark.long
def test_a_failure_that_it_recovers_from_is_no_death(driver, serve, probed):
    child, exporter = probed(), serve()
    child.do("exec('try: pool.allocate(200)\\nexcept RuntimeError: pool.allocate(1)')")
    exporter.until(lambda scrape: scrape.value("process_pool_failed_allocations_total") == 1)
    child.do("[(pool.allocate(1), time.sleep(0.2)) for _ in range(8)] and None")
    end(driver, child)
    assert (
        exporter.until(lambda scrape: not scrape.owner(child.pid)).find("out_of_memory_total") == []
    )


@pytest.mark.long
def test_a_record_cannot_claim_more_than_the_driver_charges_and_is_let_go(driver, serve, probed):
    child, exporter = probed(limit_mib=None), serve()
    child.do("pool.allocate(10**6)")
    exporter.until(lambda scrape: scrape.value("process_pool_live_bytes") == 1500 * MIB)

    def records_held():
        folder = f"/proc/{exporter.process.pid}/fd"
        return sum(
            "gpumem-probe" in os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder)
        )

    assert records_held() == 1
    end(driver, child)
    exporter.until(lambda scrape: records_held() == 0)


def test_a_probe_that_may_not_be_read_is_counted(driver, serve, probed):
    child = probed()
    child.do("libc.prctl(4, 0)")  # as unreadable as another user's process
    scrape = serve(prefix=WITHOUT_CAPABILITIES).until(lambda scrape: scrape.owner(child.pid))
    assert (scrape.value("probes_denied"), scrape.find("process_pool_live_bytes")) == (1, [])


@pytest.mark.long
def test_a_job_that_dies_between_two_scrapes_on_a_full_card_names_its_neighbour(
    driver, serve, puppet
):
    neighbour, job = puppet(), puppet()
    driver.charge(neighbour.pid, ALL_BUT_A_LITTLE - 500)
    exporter = serve(config="growth: {step_seconds: 0.2}")  # so that it saves its state often
    exporter.until(lambda scrape: scrape.owner(neighbour.pid))
    time.sleep(2)
    driver.charge(job.pid, 400)
    # Nothing is scraped, but the state file shows when it has looked.
    (state,) = driver.state.parent.glob("gpumem-exporter/state-*.json")
    eventually(lambda: job.pid in [pid for pid, *_ in json.loads(state.read_text())["names"]], 12)
    driver.charge(job.pid, 500)
    time.sleep(1.5)
    end(driver, job)

    death = death_of(exporter, job.pid)
    assert (death["cause"], death["certain"]) == ("neighbour", "false")
    assert f"(PID {neighbour.pid}) held 78.6 GiB" in death["why"]
    assert "probably ran out of memory" in exporter.get("/")


@pytest.mark.long
def test_a_server_that_preallocates_and_exits_is_no_death_but_its_peak_is_seen(
    driver, serve, puppet
):
    server, exporter = puppet(), serve()
    driver.charge(server.pid, 500)
    exporter.until(lambda scrape: scrape.owner(server.pid))
    driver.charge(server.pid, ALL_BUT_A_LITTLE + 300)
    time.sleep(3)
    driver.charge(server.pid, ALL_BUT_A_LITTLE)
    time.sleep(6)
    for _ in range(2):  # one scraper does not take it from another
        scrape = exporter.scrape()
        assert scrape.value("process_memory_peak_bytes") == (ALL_BUT_A_LITTLE + 300) * MIB
        assert scrape.value("device_memory_peak_bytes", gpu=0) == (ALL_BUT_A_LITTLE + 300) * MIB
    end(driver, server)
    assert (
        exporter.until(lambda scrape: not scrape.owner(server.pid)).find("out_of_memory_total")
        == []
    )
