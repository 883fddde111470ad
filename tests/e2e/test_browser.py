"""The node's page in Chromium. Screenshots go to $SCREENSHOTS, if that is set."""

import os

import pytest
from playwright.sync_api import sync_playwright

from tests.support.exporter import serving
from tests.support.tools import tool


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"))
        yield browser.new_page()
        browser.close()


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_the_demo_page(width, scheme, page, tmp_path):
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)
    with serving(tmp_path, "demo") as demo:
        page.goto(demo.url)
        page.screenshot(path=f"{os.getenv('SCREENSHOTS', tmp_path)}/{width}.png", full_page=True)
        assert (requested, complaints) == ([f"{demo.url}/"], [])
        assert page.locator(".notice").inner_text().startswith("SIMULATED")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        row = page.locator("tr", has_text="stopped")
        assert all(text in row.inner_text() for text in ("demo-research", "24.5 GiB", "kill -CONT"))
        assert row.get_by_text("stopped").bounding_box()["x"] < width - 50
        assert row.locator("meter").evaluate("bar => bar.value") == pytest.approx(0.765)
        page.get_by_role("link", name="Metrics").click()
        assert "gpumem_simulated 1" in page.inner_text("body")


def test_hostile_names_stay_text_and_command_lines_stay_out(page, driver, serve, puppet):
    name = "<img src=x onerror=document.title=1></table>"
    child = puppet("--token=secret", env={"PBS_JOBID": "1", "PBS_JOBNAME": name})
    child.do("rename(b'<b>bold</b>')")
    driver.charge(child.pid, 100)
    page.goto(serve().url)
    assert page.locator("img, b").count() == 0
    assert name in page.locator("tr", has_text="<b>bold</b>").inner_text()
    assert "secret" not in page.content()
