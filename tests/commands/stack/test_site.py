"""The stack's own port: the manual, and the webhook that Alertmanager posts to."""

import base64
import json
import urllib.error
from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin

import pytest

from gpumem_exporter.commands.stack import site, watchdog
from gpumem_exporter.commands.stack.endpoints import Endpoint
from gpumem_exporter.commands.stack.manual import Manual
from tests.alerts.promtool import RULES
from tests.support.stack_command import get
from tests.support.tools import ROOT

ALERT = {"labels": {}, "annotations": {}, "startsAt": "2030-01-02T11:00:00.123456789Z"}
NOTIFICATION = {"receiver": "gpumem-page", "alerts": [ALERT]}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.anchors, self.links, self.pictures = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.anchors.add(attributes.get("id"))
        if tag == "a":
            self.links.append(attributes["href"])
        elif tag == "img":
            self.pictures.append(attributes["src"])


@pytest.fixture(scope="module")
def received():
    return []


@pytest.fixture(scope="module")
def served(received):
    return Endpoint(site.start(Endpoint(0, "secret"), received.append).port, "secret")


@pytest.fixture(scope="module")
def pages(served):
    """By URL, every page that can be reached from the contents. A dead link fails here."""
    found, waiting = {}, [served.url()]
    while waiting:
        if (url := waiting.pop()) not in found and url.startswith(served.url()):
            found[url] = Page(get(url))
            waiting += [urldefrag(urljoin(url, link)).url for link in found[url].links]
    return found


def test_the_contents_lead_to_every_page(served, pages):
    files = (ROOT / "docs").rglob("*.md")
    expected = {served.url(str(file.relative_to(ROOT / "docs"))) for file in files}
    assert expected - set(pages) <= {served.url("README.md")}  # which is shown as the contents


def test_every_link_opens_at_its_section(pages):
    links = [(url, urldefrag(urljoin(url, link))) for url in pages for link in pages[url].links]
    sections = [(url, link) for url, link in links if link.fragment and link.url in pages]
    assert sections
    assert [each for each in sections if each[1].fragment not in pages[each[1].url].anchors] == []


def test_every_picture_is_one_of_the_manuals(pages):
    files = {file.read_bytes() for file in (ROOT / "docs").rglob("*") if file.is_file()}
    pictures = [picture for page in pages.values() for picture in page.pictures]
    assert pictures
    for picture in pictures:
        assert picture.startswith("data:image/")  # all that the page's policy allows
        assert base64.b64decode(picture.partition(",")[2]) in files


def test_every_alerts_runbook_opens_at_its_section(served, pages):
    runbooks = [rule["annotations"]["runbook"] for rule in RULES if "alert" in rule]
    links = {urldefrag(link) for link in [*runbooks, watchdog.RUNBOOK]}
    assert len(links) > 15
    assert [
        link for link in links if link.fragment not in pages[served.url(link.url)].anchors
    ] == []


def test_the_contents_are_the_index_and_then_the_pages_that_it_leaves_out(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "README.md").write_text("# Index\n\nRead [this](b.md#usage).")
    (tmp_path / "b.md").write_text("# B\n\n## Usage\n\n## Usage\n\n[Its unit](../deploy/a.service)")
    (tmp_path / "more/c.md").write_text("# `C` <script>\n\n[Back](../b.md)")
    manual = Manual(tmp_path)
    assert Page(manual.render("")).links == ["/", "b.md#usage", "more/c.md"]
    assert "C &lt;script&gt;" in manual.render("")
    assert Page(manual.render("more/c.md")).links == ["/", "../b.md"]
    assert Page(manual.render("b.md")).anchors >= {"b", "usage", "usage-1"}
    assert Page(manual.render("b.md")).links == ["/"]
    assert "Its unit (deploy/a.service in the repository)" in manual.render("b.md")


@pytest.mark.parametrize(
    ("path", "posted", "password", "status"),
    [
        ("../README.md", None, "", 404),
        ("", NOTIFICATION, "secret", 405),
        (site.WEBHOOK_PATH, NOTIFICATION, "", 401),
        (site.WEBHOOK_PATH, NOTIFICATION, "wrong", 401),
        (site.WEBHOOK_PATH, NOTIFICATION | {"alerts": []}, "secret", 400),
        (site.WEBHOOK_PATH, ["text"], "secret", 400),
    ],
)
def test_other_requests_are_refused(path, posted, password, status, served, received):
    received.clear()
    with pytest.raises(urllib.error.HTTPError, match=str(status)):
        get(served.url(path), posted, password)
    assert received == []


def test_a_large_notification_with_the_password_is_taken(served, received):
    body = json.dumps(NOTIFICATION | {"alerts": [ALERT] * 5000}).encode()
    assert served.request(site.WEBHOOK_PATH, body)
    assert len(received.pop().alerts) == 5000
