"""The pages of `report --html` in Chromium. Pictures and PDFs go to $SCREENSHOTS, if set."""

import os

import pytest

from tests.commands.backtest.backfill import backfill, prometheus
from tests.commands.report import test_workloads
from tests.commands.report.conftest import _no_proxy, report  # noqa: F401
from tests.commands.report.past import Node, Past
from tests.e2e.test_browser import browser, page  # noqa: F401

A4_WIDTH, PHONE_WIDTH = 718, 390  # pixels, less the paper's margins
JOB = {"job_id": 1, "user": "someone-with-a-long-name", "job_name": "pretrain", "account": "ml"}
REPORTS = {
    "job": ("--job", 1),
    "workload": ("--workload", "ml/ocr"),
    "node": ("--at", "1h", "--node", "ip-10-120-33-0"),
    "cluster": ("--at", "1h"),
    "waste": ("--since", "5h", "--price", 2.5),
}
# The elements that are out of sight, or that stick out of the page.
CUT_OFF = """[...document.querySelectorAll('td:not(:empty), dd, svg .y')]
  .filter(each => !each.checkVisibility() || each.getBoundingClientRect().right > innerWidth)
  .map(each => each.textContent)"""
OVERLAPPING_TIMES = """[...document.querySelectorAll('.x')]
  .map(each => each.getBoundingClientRect()).filter(box => box.width)
  .filter((box, n, all) => n && box.top == all[n - 1].top && box.left < all[n - 1].right).length"""
SCROLLS = """[...document.querySelectorAll('.scroll')]
  .some(box => box.scrollHeight > box.clientHeight + 1)"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    test_workloads.make_past(past := Past())
    for number in range(3):
        node = Node(past, f"ip-10-120-33-{number}.eu-central-1.compute.internal", gpus=8)
        node.rule("instance:gpumem_waste:counted", 1)
        node.rule("instance:gpumem_memory_bytes:by_state", 1, state="free")
        node.give(JOB, range(8), (10, 290))
        node.run(JOB, 4100, 0, (10, 290), 40, spike=(60.2, 70), info={"_program": "pretrain.py"})
        node.waste(JOB, range(1, 8), (10, 290))
    with prometheus(backfill(tmp_path_factory.mktemp("past"), past.series())) as address:
        yield address


@pytest.mark.parametrize("name", REPORTS)
def test_nothing_is_cut_off_on_a_phone_or_on_paper(name, report, page, tmp_path):  # noqa: F811
    file = tmp_path / "report.html"
    assert report(*REPORTS[name], "--html", file).status == 0
    stem = f"{os.getenv('SCREENSHOTS', tmp_path)}/report-{name}"
    page.goto(file.as_uri())
    for media, width in (("screen", 1280), ("screen", PHONE_WIDTH), ("print", A4_WIDTH)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 900})
        page.screenshot(path=f"{stem}-{width}.png", full_page=True)
        assert page.locator("td").count() > 0
        assert (page.evaluate(CUT_OFF), page.evaluate(OVERLAPPING_TIMES)) == ([], 0)
    page.pdf(
        path=f"{stem}.pdf",
        format="A4",
        margin=dict.fromkeys(("top", "left", "right", "bottom"), "1cm"),
    )
    assert not page.evaluate(SCROLLS)
