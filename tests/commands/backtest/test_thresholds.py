import pytest
import yaml

from gpumem_exporter.commands.backtest.thresholds import Thresholds, load_thresholds
from gpumem_exporter.model.errors import UsageError

SHIPPED = Thresholds(4 * 3600, 7 * 86400, 1, 0.05)


def groups(**expressions):
    rules = [
        {"record": "fleet:gpumem_setting:value", "labels": {"name": name}, "expr": expression}
        for name, expression in expressions.items()
    ]
    return {"groups": [{"name": "gpumem-settings", "rules": rules}]}


@pytest.fixture
def load(tmp_path):
    def load(content, *assignments):
        (tmp_path / "settings.yaml").write_text(yaml.safe_dump(content))
        return load_thresholds(tmp_path / "settings.yaml", assignments)

    return load


def test_without_a_file_the_packaged_thresholds_apply():
    assert load_thresholds(None, []) == SHIPPED


def test_their_file_may_lack_newer_settings_and_a_flag_goes_before_it(load):
    theirs = groups(
        leak_page_seconds="vector(2 * 60^2)  # two hours",
        headroom_ratio="vector(0.1)",
        idle_bytes="sum(not_for_leaks)",
    )
    assert load(theirs) == SHIPPED._replace(leak_page_seconds=7200, headroom_ratio=0.1)
    assert load({"kind": "PrometheusRule", "spec": theirs}) == load(theirs)
    flags = "leak_page_seconds=1h30m", "LEAK_PAGES = 0"
    assert load(theirs, *flags) == Thresholds(5400, 7 * 86400, 0, 0.1)


def test_an_override_that_needs_prometheus_is_refused_unless_a_flag_replaces_it(load):
    theirs = groups(leak_pages="vector(1)")
    theirs["groups"][0]["rules"].append(
        {
            "record": "owner:gpumem_setting:override",
            "labels": {"name": "leak_pages", "match": "namespace"},
            "expr": '0 * present_over_time(gpumem_owner_info{namespace!="serving"}[1h])',
        }
    )
    with pytest.raises(UsageError, match=r"line \d+.*must have the form"):
        load(theirs)
    assert load(theirs, "leak_pages=1") == SHIPPED
    theirs["groups"][0]["rules"][-1]["labels"]["name"] = "leak_page"
    with pytest.raises(UsageError, match=r"line \d+.*'leak_page' is no threshold"):
        load(theirs)


@pytest.mark.parametrize(
    ("value", "labels", "cause"),
    [
        ("vector(0)", {"match": "namespace"}, "matches nobody"),
        ("0", {"match": "namespaces"}, 'must be "namespace"'),
        ("0", {}, 'must be "namespace"'),
    ],
)
def test_an_override_that_prometheus_would_misread_is_refused(load, value, labels, cause):
    theirs = groups(leak_pages="vector(1)")
    theirs["groups"][0]["rules"].append(
        {
            "record": "owner:gpumem_setting:override",
            "labels": {"name": "leak_pages", **labels},
            "expr": f'{value} * present_over_time(gpumem_owner_info{{namespace="a"}}[1h])',
        }
    )
    with pytest.raises(UsageError, match=cause):
        load(theirs)


@pytest.mark.parametrize(
    ("spelling", "value"),
    [("8 * 1024^3", 8 * 2**30), ("1.5e+03", 1500), ("86400 / 2 * 3", 129600), ("2 * 1h", 7200)],
)
def test_a_threshold_is_a_number_a_duration_or_a_product(load, spelling, value):
    assert load(groups(leak_page_seconds=f"vector({spelling})")).leak_page_seconds == value


def test_a_flag_stands_in_for_an_expression_that_needs_prometheus(load):
    theirs = groups(leak_pages="vector(hour() > 8)")
    with pytest.raises(UsageError, match="--set leak_pages=VALUE"):
        load(theirs)
    assert load(theirs, "leak_pages=0").leak_pages == 0


@pytest.mark.parametrize(
    ("content", "assignment", "cause"),
    [
        (groups(leak_pages="vector(hour() > 8)"), "headroom_ratio=0", r"line \d+.*not a number"),
        (groups(leak_pages="vector(9^9999)"), "headroom_ratio=0", "not a number"),
        (groups(), "leak_pages=1", "no rule records"),
        (groups(leak_pages="vector(1)"), "headroom_ratio=5", "from 0 to 1"),
        (groups(leak_pages="vector(1)"), "leak_page_seconds=-1", "0 or more"),
        (groups(leak_pages="vector(1)"), "page=1", "the names are leak_page_seconds"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(load, content, assignment, cause):
    with pytest.raises(UsageError, match=cause):
        load(content, assignment)
