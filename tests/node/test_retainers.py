"""From a probe's record to the views of the node: the variable that leaks, and the split."""

import json
from types import SimpleNamespace

import pytest

from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.model.pools import Frame, Site
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import Death, Holding, Owner, Process
from gpumem_exporter.node.privacy import for_the_open_port
from gpumem_exporter.node.probes import Probes
from gpumem_exporter.render import metrics, node_json, node_page
from tests.support.exporter import Scrape
from tests.support.snapshots import CARD, LEAK, POOL, holding_alone

GIB, KEY = 2**30, (7, 1)
GROWING = LEAK._replace(finding=Finding("growing", GIB, 3600, GIB, GIB))
HISTORY = Retainer("meter.history[*]", bytes=GIB, growth_bytes=GIB, count=237)._replace(
    trend="accumulating", gains=9, container="list", item="Tensor", file="/home/secret/train.py"
)
BOOSTERS = Retainer("results[*]", "opaque", "unknown", trend="accumulating", gains=9)


def watching(probe):
    host = SimpleNamespace(probes=lambda pids: dict.fromkeys(pids, probe), traces=dict.fromkeys)
    probes = Probes(host)
    probes.refresh([KEY], [], 0)
    return probes


def snapshot_of(*retainers, **holding):
    site = Site("/home/secret/a.py", 1, growing=True, stack=(Frame("/home/secret/b.py", 2, "f"),))
    record = Record(0, pools=(POOL._replace(sites=(site,)),), retainers=retainers)
    probes = watching(SimpleNamespace(read=lambda: record))
    found = probes.insight(KEY, CARD.uuid, True, 2 * GIB)._asdict() | {"outlook": GROWING}
    return for_the_open_port(
        holding_alone(Process(Owner(7)), Holding(7, 2 * GIB, **(found | holding)))
    )


def named(snapshot):
    found = Scrape(metrics.render(snapshot)).find("process_retainer_growth_bytes")
    return {sample.labels["retainer"]: sample.value for sample in found}


def test_every_view_names_the_retainer_and_no_folder():
    snapshot = snapshot_of(Retainer("model", bytes=GIB), BOOSTERS, HISTORY)
    page, report = node_page.render(snapshot, "a"), node_json.render(snapshot)
    assert named(snapshot) == {"meter.history": GIB}
    assert "kept by meter.history" in judge(snapshot)[0].rows[0].detail
    assert "meter.history, a list of 237 tensors (1.0 GiB)" in page
    assert "Store .item() or a CPU copy in meter.history" in page
    assert "meter.history[*]" in json.dumps(json.loads(report))
    assert "secret" not in page + report + repr(snapshot)


@pytest.mark.parametrize(
    ("holding", "names"),
    [({"grows_outside_pools": True}, ["results"]), ({"outlook": None}, [])],
)
def test_a_retainer_is_named_only_for_growth_that_it_can_explain(holding, names):
    assert list(named(snapshot_of(HISTORY, BOOSTERS, **holding))) == names


def test_a_probe_can_claim_neither_endless_names_nor_more_than_the_driver():
    names = iter(range(1000))
    probes = watching(
        SimpleNamespace(
            read=lambda: Record(0, retainers=(HISTORY._replace(path=f"a{next(names)}"),))
        )
    )
    insights = [probes.insight(KEY, CARD.uuid, True, 5) for _ in range(100)]
    found = [each for insight in insights for each in insight.retainers]
    assert (len(found), {each.growth_bytes for each in found}) == (12, {5})


def test_sites_without_a_line_are_not_endless_either():
    """Such a site's series is named after its function."""
    sites = (Site("a.py", 0, f"f{number}", growing=True) for number in range(1000))
    probes = watching(
        SimpleNamespace(read=lambda: Record(0, pools=(POOL._replace(sites=(next(sites),)),)))
    )
    pools = [probes.insight(KEY, CARD.uuid, True, 5).pools[0] for _ in range(100)]
    assert len({site.position for pool in pools for site in pool.sites}) == 12


def test_the_ticket_and_the_page_give_the_split():
    split = "2.3 GiB optimizer state, 1.2 GiB parameters"
    advice = "Use a smaller batch. " * 20 + "Or: use a larger GPU."
    death = Death(1, CARD, Owner(7), 1, "does_not_fit", "Why.", advice, True, split=split)
    snapshot = snapshot_of()._replace(deaths=(death,))
    labels = Scrape(metrics.render(snapshot)).labels("out_of_memory_timestamp_seconds")
    assert (labels["_detail"], labels["advice"]) == (f"Filled by: {split}.", advice)
    assert split in node_page.render(snapshot, "a")
