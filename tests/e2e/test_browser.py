"""The node page in Chromium. Screenshots go to $SCREENSHOTS, if that is set."""

import os
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from gpumem_exporter.analysis.growth.outlook import Holders
from gpumem_exporter.node import state
from gpumem_exporter.sources.host.procfs import Procfs
from tests.support.exporter import serving
from tests.support.probed import with_probe
from tests.support.standin import MIB, NOT_LOADED
from tests.support.tools import HTTP, tool
from tests.web.test_server import TLS, make_certificate, users

# Loopback under another name, so that the browser takes it for another host.
OTHER_HOST = "lab.test"
OVERLAPPING_TIME_LABELS = """[...document.querySelectorAll(".plot")].filter((plot) => {
  const boxes = [...plot.querySelectorAll(".x")].map((label) => label.getBoundingClientRect());
  const shown = boxes.filter((box) => box.width);
  return shown.some((box, at) => at && box.left < shown[at - 1].right);
}).length"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = [f"--host-resolver-rules=MAP {OTHER_HOST} 127.0.0.1", "--no-proxy-server"]
        yield (browser := playwright.chromium.launch(executable_path=tool("chromium"), args=flags))
        browser.close()


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("demo"), "demo") as exporter:
        yield exporter


@pytest.fixture
def stopped(driver, puppet):
    """A process that needs attention, on GPU 0."""
    child = puppet()
    child.process.send_signal(signal.SIGSTOP)
    driver.charge(child.pid, 2048)
    return child


def holder(page, child, gpu=0):
    return page.locator(f"#gpu-{gpu}-pid-{child.pid}")


def pasted(page):
    other = page.context.new_page()
    other.set_content("<textarea></textarea>")
    other.locator("textarea").press("Control+V")
    return other.locator("textarea").input_value()


def selected(page):
    return page.evaluate("getSelection().toString()")


def select(locator):
    locator.evaluate("it => getSelection().selectAllChildren(it)")


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark"), (320, "light")])
def test_the_demo_fits_the_screen_and_asks_no_other_host(width, scheme, page, demo, tmp_path):
    requested, complaints = set(), []
    page.on("request", lambda request: requested.add(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)
    page.goto(demo.url)
    page.screenshot(path=f"{os.getenv('SCREENSHOTS', tmp_path)}/{width}.png", full_page=True)
    page.locator("details").evaluate_all("all => all.forEach(it => it.open = true)")
    assert (requested, complaints) == ({f"{demo.url}/"}, [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not page.evaluate(OVERLAPPING_TIME_LABELS)
    assert page.locator(".notice").first.inner_text().startswith("SIMULATED")
    expect(page.locator("#attention li").first).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="Metrics").click()
    assert "gpumem_simulated 1" in page.inner_text("body")


def test_the_urgent_comes_first_and_leads_to_its_cause(page, demo):
    page.goto(demo.url)
    verdicts = [it.split()[0] for it in page.locator("#attention .verdict").all_inner_texts()]
    kinds = [kind for kind in dict.fromkeys(verdicts) if kind != "growing"]
    assert kinds[:4] == ["leak:", "orphan:", "stopped", "unused"]
    assert "api.py:88" in page.locator("#attention li").first.inner_text()  # the one that pages
    assert "pretrain.py" in page.locator("#gpu-6 summary").last.inner_text()  # the largest there

    leak = page.locator("#gpu-0 details").first
    leak.locator("summary").click()
    page.locator("#attention li", has_text="api.py:88").get_by_role("link").click()
    expect(leak.locator(".plot")).to_be_in_viewport()
    for words in ("Time left", "api.py:88 in predict", "GiB live of", "delete pod"):
        assert words in leak.inner_text()
    assert "don't run it" in leak.locator(".advice").inner_text()
    driver, live = (
        leak.locator(f".plot [data-series={name}] polyline").bounding_box()
        for name in ("driver", "live")
    )
    assert driver["y"] < live["y"]
    assert live["height"] > 50

    bar, part = (page.locator(f"#gpu-3 {it}").first.bounding_box() for it in (".bar", ".part rect"))
    assert part["width"] / bar["width"] == pytest.approx(25081 / 32768, abs=0.01)
    assert "7.0 GiB free of 32 GiB" in page.inner_text("#gpu-3-overview")
    unused = page.locator("#attention li", has_text="job 4411")
    assert "3 of its 4 GPUs" in unused.inner_text()
    unused.get_by_role("link").click()
    expect(page.locator("#gpu-9").get_by_text("Given to job 4411")).to_be_in_viewport()


def test_what_colours_say_is_also_said_by_patterns_and_signs(page, demo):
    page.goto(demo.url)
    fill = "it => getComputedStyle(it).fill"
    sign = "it => getComputedStyle(it, '::before').content"
    gpus = [page.locator(f"#gpu-{index}") for index in (0, 3, 7)]  # leaking, stopped, healthy
    fills = [gpu.locator(".part rect").first.evaluate(fill) for gpu in gpus]
    assert fills[:2] == ['url("#stripes")', 'url("#dots")']
    assert fills[2].startswith("rgb")
    assert len({gpu.locator(".verdict").first.evaluate(sign) for gpu in gpus}) == 3
    marks = [it.strip() for it in page.locator("#gpu-6 .bar .mark").all_text_contents()]
    assert marks == page.locator("#gpu-6 .key").all_inner_texts() == ["1", "2", "3"]


def test_a_graph_outlives_the_exporter_and_shows_its_gaps(page, driver, serve, puppet, tmp_path):
    child, host, kept = puppet(), Procfs(), Holders()
    key = ("GPU-standin-0", child.pid, host.stats([child.pid])[child.pid].started)
    for minutes_ago in (*range(300, 150, -1), *range(90, 30, -1)):
        kept.detector(("gpu", key)).add(host.uptime() - 60 * minutes_ago, 4096 * MIB)
    (file := tmp_path / "state").write_bytes(state.encode(state.State(kept), host.boot_id))
    driver.charge(child.pid, 4096)
    for _ in range(2):
        exporter = serve(f"--state.file={file}")
        exporter.until(lambda scrape: scrape.value("state_loaded_info", result="restored"))
        page.goto(exporter.url)
        holder(page, child).locator("summary").click()
        plot = page.locator(".plot")
        assert "The last 3h" in holder(page, child).inner_text()
        gaps, lines = (
            [it.bounding_box() for it in plot.locator(name).all()] for name in (".gap", "polyline")
        )
        shares = [gap["width"] / plot.bounding_box()["width"] for gap in gaps]
        assert shares == pytest.approx([1 / 4, 1 / 8], abs=0.02)
        assert len(lines) == 3
        for gap in gaps:
            middle = gap["x"] + gap["width"] / 2
            assert not any(it["x"] < middle < it["x"] + it["width"] for it in lines)
        exporter.process.terminate()
        exporter.process.wait()


def test_a_refresh_keeps_focus_selection_scroll_and_what_is_open(page, driver, serve, puppet):
    first, second, newcomer = puppet(), puppet(), puppet()
    driver.charge(first.pid, 3072)
    driver.charge(second.pid, 2048)
    page.set_viewport_size({"width": 1000, "height": 300})
    page.goto(serve().url)
    row, size = holder(page, second), holder(page, second).locator(".size")
    row.locator("summary").click()
    (button := row.get_by_role("button")).focus()
    select(size)
    page.evaluate("document.querySelector('.holder[open]').scrollIntoView()")
    top = row.bounding_box()["y"]

    driver.charge_quietly(newcomer.pid, 9216)
    driver.charge(second.pid, 4096)
    expect(page.locator(".size")).to_have_text(["9.0 GiB", "2.0 GiB", "3.0 GiB"])
    expect(button).to_be_focused()
    expect(row.locator(".plot")).to_be_visible()
    assert row.bounding_box()["y"] == pytest.approx(top, abs=1)
    assert selected(page) == "2.0 GiB"
    expect(page.locator("#state")).to_have_text("Up to date, but for the selected text")

    page.evaluate("getSelection().empty()")
    driver.free(first.pid)
    expect(page.locator(".size")).to_have_text(["9.0 GiB", "4.0 GiB"])
    expect(page.locator("#state")).to_have_text("Up to date")


def test_a_command_is_kept_true_even_while_it_is_selected(page, serve, stopped):
    page.goto(serve().url)
    select(command := page.locator(".command code"))
    stopped.process.send_signal(signal.SIGCONT)
    expect(command).to_have_text(f"kill {stopped.pid}")
    expect(page.locator("#attention")).to_contain_text("Nothing needs attention")


@pytest.mark.parametrize("host", ["127.0.0.1", OTHER_HOST])
def test_the_command_is_copied_by_keyboard_alone(host, page, serve, stopped):
    page.goto(f"http://{host}:{serve().port}/")
    assert page.evaluate("Boolean(navigator.clipboard)") == (host != OTHER_HOST)
    for key in ("Tab", "Tab", "Enter", "Tab", "Tab", "Enter"):  # Pause, the link, the line, Copy
        page.keyboard.press(key)
    expect(page.locator(".advice [role=status]")).to_have_text("Copied.")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()
    assert pasted(page) == f"kill {stopped.pid} && kill -CONT {stopped.pid}"
    assert f"Type it on {os.uname().nodename} itself" in page.inner_text(".advice")


def test_an_exporter_that_hangs_or_is_gone_makes_it_stale_until_it_is_back(page, serve, stopped):
    exporter = serve()
    page.set_viewport_size({"width": 390, "height": 400})
    page.goto(exporter.url)
    exporter.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#state")).to_have_text("Stale: the exporter does not answer")
    finally:
        exporter.process.kill()
    expect(page.locator("#state")).to_have_text("Stale: the exporter can't be reached")
    page.get_by_role("button", name="Copy").click()
    expect(page.locator(".advice [role=status]")).to_contain_text("may be out of date")
    assert page.evaluate("scrollY") > 0
    expect(page.locator("#age")).to_be_in_viewport()
    assert int(page.inner_text("#age").split()[2]) >= 15
    assert page.title().startswith("Stale")
    serve(port=exporter.port)
    expect(page.locator("#state")).to_have_text("Up to date")


def test_a_pause_holds_the_page_and_says_so(page, driver, serve, stopped):
    page.goto(serve().url)
    page.get_by_role("button", name="Pause").click()
    driver.free(stopped.pid)
    expect(page.locator("#age")).to_contain_text("Last updated")
    page.wait_for_timeout(6000)
    assert (page.inner_text("#state"), holder(page, stopped).count()) == ("Paused", 1)
    page.get_by_role("button", name="Resume").click()
    expect(holder(page, stopped)).to_have_count(0)


def test_a_slow_driver_and_a_failed_one_are_said_plainly(page, driver, serve, stopped):
    exporter = serve()
    exporter.until(lambda scrape: scrape.value("up"))
    page.goto(exporter.url)
    holder(page, stopped).evaluate("it => it.isTheSameElement = true")
    driver.fault("nvmlDeviceGetCount", "delay", 6000)
    exporter.until(lambda scrape: (scrape.value("reading_age_seconds") or 0) > 3, 60)
    expect(page.locator("#state")).to_have_text(re.compile(r"Stale: the driver is slow.* \d+s old"))
    driver.heal()
    driver.fault("nvml", "error", NOT_LOADED)
    expect(page.locator("#failure")).to_contain_text("does not mean that they are free")
    expect(page.locator("#state")).to_have_text("Stale: the driver can't be read")
    expect(page.locator("#age")).to_contain_text("may be wrong by now")
    assert "<details" not in exporter.get("/")  # a new reader is shown no old figures
    driver.heal()
    expect(page.locator("#state")).to_have_text("Up to date")
    assert holder(page, stopped).evaluate("it => it.isTheSameElement")


def test_on_a_phone_the_stale_line_does_not_cover_a_links_target(page, demo):
    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(demo.url)
    page.get_by_role("button", name="Pause").click()
    page.locator("#gpu-3-overview a").click()
    status, card = (page.locator(name).bounding_box() for name in ("#status", "#gpu-3"))
    assert 0 <= card["y"] - (status["y"] + status["height"]) < 50


def test_a_death_appears_with_its_cause(page, driver, serve, puppet):
    child = puppet(env=with_probe())
    code = "from counted_pool import *; pool = CountedPool(1000); pool.allocate(900)"
    child.do(f"exec({code!r}, globals())")
    driver.charge(child.pid, 1500)
    page.goto(serve().url)
    expect(holder(page, child)).to_contain_text("900 MiB live")
    child.process.communicate("pool.allocate(200)\n")
    driver.free(child.pid)
    expect(page.locator("#deaths")).to_contain_text("It held 900 MiB and asked for 200 MiB")
    expect(page.locator("#attention")).to_contain_text("ran out of memory")


def test_it_works_under_a_proxys_sub_path_and_is_not_fooled_by_its_pages(
    page, driver, serve, stopped
):
    exporter, own_answers = serve(), []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            before, _, path = self.path.partition("/gpus/node1/")
            status, kind, body = 404, "text/html", b""
            if own_answers:
                status, body = own_answers[-1]
            elif not before:
                with HTTP.open(f"{exporter.url}/{path}") as answer:
                    status, kind, body = 200, answer.headers["Content-Type"], answer.read()
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{proxy.server_port}/gpus/node1/")
        own_answers.append((502, b""))
        expect(page.locator("#state")).to_contain_text("HTTP 502")
        own_answers.append((200, b"<main>Log in</main>"))
        expect(page.locator("#state")).to_contain_text("another page")
        own_answers.clear()
        driver.charge(stopped.pid, 3072)
        expect(page.locator(".size")).to_have_text("3.0 GiB")
        page.get_by_role("link", name="Metrics").click()
        assert "gpumem_up 1" in page.inner_text("body")
        proxy.shutdown()


def test_it_refreshes_over_tls_with_a_password(page, driver, serve, stopped, tmp_path):
    make_certificate(tmp_path, "server")
    (tmp_path / "web.yaml").write_text(TLS + users("secret"))
    exporter = serve("--web.config.file", tmp_path / "web.yaml")
    page.goto(f"https://Prometheus:secret@127.0.0.1:{exporter.port}/")
    driver.charge(stopped.pid, 3072)
    expect(page.locator(".size")).to_have_text("3.0 GiB")


def test_without_javascript_it_is_whole_and_says_that_it_stands_still(browser, demo):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(demo.url)
        assert "does not refresh" in page.inner_text("#status")
        assert page.get_by_role("button").count() == 0
        page.locator("#gpu-7 summary").click()
        assert page.locator("#gpu-7 .plot").is_visible()
        page.locator("#gpu-3 .command code").click()
        page.keyboard.press("Control+C")
        assert pasted(page) == "kill 33001 && kill -CONT 33001"


def test_names_stay_text_through_a_refresh_and_command_lines_stay_out(page, driver, serve, puppet):
    name = "<img src=x onerror=document.title=1></details>" + "W" * 200
    child = puppet("--token=secret", env={"PBS_JOBID": "1", "PBS_JOBNAME": name})
    child.do("rename(b'<i>slanted</i>')")
    page.set_viewport_size({"width": 390, "height": 900})
    page.goto(serve().url)
    driver.charge(child.pid, 40000)
    expect(holder(page, child)).to_contain_text(name)
    assert page.locator("img, i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert "secret" not in page.content()


def test_the_policy_admits_no_other_script_or_style(page, demo):
    page.goto(demo.url)
    outcome = page.evaluate("""() => {
        const script = document.createElement("script");
        script.textContent = "window.ran = true";
        document.body.append(script);
        document.body.setAttribute("style", "display: none");
        return [Boolean(window.ran), getComputedStyle(document.body).display];
    }""")
    assert outcome == [False, "block"]
