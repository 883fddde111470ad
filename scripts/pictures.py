"""Makes the README's pictures from real output, each marked for what it is.

    .venv/bin/python -m scripts.pictures [notification] [run] [node-page]

It needs scripts/setup, Chromium, and the stack's four default ports.
"""

import html
import pty
import re
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from gpumem_exporter.cli import DEFAULT_PORT
from gpumem_exporter.render.account import text as run_text
from tests.support.exporter import serving
from tests.support.recording import play
from tests.support.stack_command import Ports, stack_command
from tests.support.tools import ROOT, tool

COLUMNS = 100
WIDTH = 880  # of a README's text
STYLE = f"""
body {{ margin: 0 }}
figure {{ margin: 0; width: {WIDTH}px; background: #14181f; color: #e6e9ee; border-radius: 8px }}
figcaption {{ padding: 8px 16px; font: 13px sans-serif; color: #e3b341; background: #252b35;
  border-radius: 8px 8px 0 0 }}
pre {{ margin: 0; padding: 12px 16px; font: 13px/1.5 "DejaVu Sans Mono", monospace }}
pre div {{ white-space: pre-wrap; padding-left: 13ch; text-indent: -13ch; min-height: 1.5em }}
b {{ color: #ff8a82 }} i {{ color: #6cb6ff; font-style: normal }}
"""


def terminal(page, mark, command, output):
    lines = [f"<i>$ {html.escape(command)}</i>"]
    lines += re.sub(r"\x1b\[1;31m(.*?)\x1b\[0m", r"<b>\1</b>", html.escape(output)).splitlines()
    text = "".join(f"<div>{line}</div>" for line in lines)
    page.set_content(f"<style>{STYLE}</style><figure><figcaption>{mark}</figcaption><pre>{text}")
    return page.locator("figure").screenshot()


def notification(page, folder):
    screen, device = pty.openpty()
    ports = Ports(*range(DEFAULT_PORT, DEFAULT_PORT + 4))
    env = {"COLUMNS": str(COLUMNS), "TERM": "xterm", "NO_COLOR": ""}
    with (
        open(screen) as printed,
        stack_command(folder, "--demo", ports=ports, env=env, stdout=device),
    ):
        while "GPUMemoryLeak" not in (text := "".join(iter(printed.readline, "\n"))):
            pass
    mark = "SIMULATED node, real Prometheus and Alertmanager. The start-up lines are left out."
    return terminal(page, mark, "scripts/run stack --demo", text)


def run(page, _):
    _, account = play(ROOT / "tests/commands/run/recordings/programs/recsys.json.xz")
    mark = "RECORDED on a real H200, from a test program that leaks, and replayed."
    command = f"scripts/run run -- {' '.join(account.command)}"
    return terminal(page, mark, command, run_text.render(account).strip())


def node_page(page, folder):
    """Down to its first holder. The page says itself that it is simulated."""
    incidents = ("inference-leak", "illegal-access", "stopped-holder", "pool-plateau", "dead-owner")
    with serving(folder, "demo", *(f"--incident={name}" for name in incidents)) as demo:
        page.goto(demo.url)
        holder = page.locator("#gpu-0-pid-11001").bounding_box()
        clip = {"x": 0, "y": 0, **page.viewport_size, "height": holder["y"] + holder["height"]}
        return page.screenshot(full_page=True, clip=clip, scale="css")


PICTURES = {"notification": notification, "run": run, "node-page": node_page}


def main(names):
    if unknown := set(names) - set(PICTURES):
        sys.exit(f"No picture is called {', '.join(unknown)}. There are: {', '.join(PICTURES)}")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=tool("chromium"))
        for name in names or PICTURES:
            page = browser.new_page(
                viewport={"width": 1040, "height": 760}, device_scale_factor=1.5
            )
            file = ROOT / f"docs/images/{name}.png"
            file.write_bytes(PICTURES[name](page, Path(folder)))
            print(file)
        browser.close()


if __name__ == "__main__":
    main(sys.argv[1:])
