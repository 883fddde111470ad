"""Real Prometheus with a made-up past."""

import subprocess
from contextlib import contextmanager

from tests.support.tools import HTTP, eventually, free_port, running, tool

MIB = 2**20
START = 1_767_225_600


def backfill(folder, series):
    """`series` are pairs of a name with labels, and its values by minute from START."""
    with (folder / "history.txt").open("w") as file:
        for name, values in series:
            # Scrapes don't fall on whole minutes.
            file.writelines(f"{name} {n} {START + 60 * at + 17.1}\n" for at, n in values.items())
        file.write("# EOF\n")
    command = [tool("promtool"), "tsdb", "create-blocks-from", "openmetrics", "history.txt", "data"]
    subprocess.run(
        [*command, "--max-block-duration=1000h"], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    return folder


@contextmanager
def prometheus(folder, *flags, config="{}"):
    address = f"127.0.0.1:{free_port()}"
    (folder / "prometheus.yaml").write_text(config)
    command = [
        tool("prometheus"),
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        "--storage.tsdb.retention.time=100y",
        f"--web.listen-address={address}",
        *flags,
    ]
    with (folder / "log").open("w") as log, running(command, cwd=folder, stderr=log):
        eventually(lambda: HTTP.open(f"http://{address}/-/ready", timeout=5).read(), timeout=60)
        yield f"http://{address}"
