"""These need a real NVIDIA GPU that nobody else uses, PyTorch, CuPy and nvidia-smi."""

import pytest

from tests.support.exporter import serving


@pytest.fixture
def exporter(tmp_path):
    with serving(tmp_path, config="orphans: {grace_seconds: 2}") as running:
        running.until(lambda scrape: scrape.value("up") == 1)
        yield running


@pytest.fixture
def cuda(puppet):
    """Starts a process that has run this code, with torch imported."""

    def start(code):
        child = puppet()
        child.do(f"exec({'import torch' + chr(10) + code!r}, globals())")
        return child

    return start
