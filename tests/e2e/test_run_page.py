"""The page of `run --html` in Chromium. Screenshots go to $SCREENSHOTS, if that is set."""

import os
import sys

import pytest

from gpumem_exporter.render.account import page as run_page
from tests.e2e.test_browser import browser, page  # noqa: F401
from tests.support.exporter import environment, run
from tests.support.probed import POOL_FOLDER
from tests.support.recording import play
from tests.support.tools import ROOT


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_the_example(width, scheme, page, tmp_path):  # noqa: F811
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)
    run("run", "--example", "--html", file := tmp_path / "run.html")
    page.goto(file.as_uri())
    page.screenshot(path=f"{os.getenv('SCREENSHOTS', tmp_path)}/run-{width}.png", full_page=True)
    assert (requested, complaints) == ([file.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".notice").inner_text().startswith("SIMULATED")
    leaking = page.locator(".card").first
    assert leaking.locator(".death").inner_text().startswith("Out of memory: leak.")
    assert leaking.locator("mark").inner_text().strip() == "previews.append(model.decode(images))"
    lines = [leaking.locator(f"[data-series={name}] polyline") for name in ("driver", "reserved")]
    driver, reserved = (line.bounding_box() for line in lines)
    live = leaking.locator("[data-series=live] polyline").bounding_box()
    assert driver["y"] < reserved["y"] <= live["y"]
    assert min(driver["width"], live["width"]) > width / 2


def test_a_real_leak_inside_a_flat_pool(page, tmp_path):  # noqa: F811
    _, account = play(ROOT / "tests/commands/run/recordings/jax-fills_its_pool.json.xz")
    page.set_content(run_page.render(account))
    page.screenshot(path=f"{os.getenv('SCREENSHOTS', tmp_path)}/run-jax.png", full_page=True)
    assert page.locator("[data-series=reserved] polyline").bounding_box()["height"] < 10
    assert page.locator("[data-series=live] polyline").bounding_box()["height"] > 100
    assert "train(weights, inputs)" in page.locator("mark").first.inner_text()


def test_hostile_names_and_source_stay_text(page, tmp_path):  # noqa: F811
    markup = "<img src=x onerror=document.title=1>"
    (program := tmp_path / f"{markup}\x1b[2J.py").write_text(
        f"from counted_pool import CountedPool\n__import__('time').sleep(1)\n"
        "CountedPool().allocate(1)\n"
        f"raise RuntimeError('CUDA error: out of memory')  # </pre>{markup}\n"
    )
    path = {"PYTHONPATH": f"{POOL_FOLDER}:{environment()['PYTHONPATH']}"}
    done = run("run", "--html", file := tmp_path / "run.html", sys.executable, program, env=path)
    page.goto(file.as_uri())
    assert page.locator("img").count() == 0
    assert markup in page.locator("mark").inner_text()
    assert markup in page.locator(".site code").first.inner_text()
    assert "\x1b" not in done.stderr.partition("gpumem-exporter:")[2]


def show(page, recording):  # noqa: F811
    _, account = play(ROOT / f"tests/commands/run/recordings/{recording}.json.xz")
    page.set_content(run_page.render(account))


def top(page, series):  # noqa: F811
    return page.locator(f'[data-series="{series}"] polyline').bounding_box()["y"]


def test_a_quick_death_is_drawn_up_to_its_limit_and_split(page):  # noqa: F811
    show(page, "programs/nofit_adam")
    assert abs(top(page, "live") - top(page, "limit")) < 10
    assert page.locator(".split td").first.inner_text() == "optimizer state"


def test_a_neighbour_is_drawn_under_the_size_of_the_card(page):  # noqa: F811
    show(page, "torch-crowded_out")
    assert 0 <= top(page, "with other processes") - top(page, "size of the card") < 10


@pytest.mark.parametrize(("width", "media"), [(320, "screen"), (680, "print")])
def test_a_long_source_line_is_whole_on_a_phone_and_on_paper(width, media, page):  # noqa: F811
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(media=media)
    show(page, "torch-inside_warm_cache")
    assert page.locator("pre").first.evaluate("pre => pre.scrollWidth <= pre.clientWidth")
    assert page.locator("mark").first.text_content().startswith("cache[request]")
