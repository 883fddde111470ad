"""The node's JSON, written from a snapshot and parsed back."""

import json

import pytest

from gpumem_exporter.model.growth import Finding, Outlook, Room
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.pools import Frame, Pool, Site
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import Device, Holding, Owner, Process, Snapshot, Ties
from gpumem_exporter.render import node_json

GIB = 2**30
GROWING = Outlook(Finding("growing", GIB, 1024), 2 * GIB, (Room("", 2 * GIB, 2048),))
SNAPSHOT = Snapshot(
    simulated=False,
    failure=None,
    driver_version="580",
    devices=(
        Device(
            Card(0, "GPU-0", "Modèle", minor=3, coherent=True),
            memory=Memory(8 * GIB, 2 * GIB, 6 * GIB),
            holdings=(Holding(7, 2 * GIB, outlook=GROWING),),
        ),
    ),
    processes={7: Process(Owner(7, "python", extra=(("team", "a"),)), ties=Ties(fork_pids=(8,)))},
)


def with_process_fields(**fields):
    report = json.loads(node_json.render(SNAPSHOT))
    report["gpus"][0]["processes"][0].update(fields)
    return json.dumps(report).encode()


def test_a_snapshot_is_written_as_ascii_and_parsed_back_unchanged():
    assert node_json.parse(node_json.render(SNAPSHOT).encode("ascii")) == SNAPSHOT


def test_unknown_keys_and_the_senders_advice_are_ignored():
    text = with_process_fields(from_a_later_version=1, verdict="orphan", free_command="reboot")
    assert node_json.parse(text) == SNAPSHOT


@pytest.mark.parametrize(
    "fields",
    [
        {"pid": -1},
        {"container_pid": 0},
        {"holder_pids": ["8"]},
        {"ties": {"fork_pids": [-1]}},
        {"used_bytes": "much"},
        {"quiet_seconds": float("nan")},
        {"age_seconds": float("inf")},
        {"labels": {"team": 1}},
        {"growth": {"trend": "sideways"}},
        {"pools": None},
    ],
    ids=str,
)
def test_a_value_of_the_wrong_type_or_range_is_refused(fields):
    with pytest.raises(ValueError, match="not a gpumem-exporter"):
        node_json.parse(with_process_fields(**fields))


def test_an_exporter_without_findings_is_named_as_too_old():
    report = json.loads(node_json.render(SNAPSHOT))
    del report["leaks"], report["cgroups"], report["xids"]
    with pytest.raises(ValueError, match=r"older than version 0\.3\.0"):
        node_json.parse(json.dumps(report).encode())


def test_private_fields_are_neither_written_nor_read():
    stack = (Frame("/home/me/secret/train.py", 3, "main"),)
    site = Site("train.py", 3, stack=stack)
    holding = Holding(
        7,
        GIB,
        pools=(Pool("torch", 0, "", GIB, GIB, sites=(site,)),),
        retainers=(Retainer("history[*]", file="/home/me/secret/train.py"),),
        native_sites=(site,),
    )
    devices = (SNAPSHOT.devices[0]._replace(holdings=(holding,)),)
    assert "secret" not in node_json.render(SNAPSHOT._replace(devices=devices))
    assert node_json.parse(with_process_fields(gpu_quota=[1, 0, False])) == SNAPSHOT
