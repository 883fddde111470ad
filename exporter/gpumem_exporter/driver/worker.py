"""The process that holds NVML. It answers on its standard input, and ends when that closes."""

import ctypes
import socket
import time

from gpumem_exporter.driver.nvml import Nvml, explain
from gpumem_exporter.driver.wire import Channel

# The driver samples five times a second; asking much faster would miss steady work.
_MIN_SAMPLE_SECONDS = 0.9
# Waiting a little longer lets a scrape that is due anyway take the sample.
_SCRAPE_JITTER = 1.05


def serve(nvml: Nvml, channel: Channel, interval: float) -> None:
    sampled = time.monotonic()
    while True:
        try:
            asked = channel.receive(sampled + interval * _SCRAPE_JITTER - time.monotonic())
        except TimeoutError:
            asked = False
        # Sent first and at once: the next call may hang on the very fault that they report.
        for xid in nvml.take_xids():
            channel.send(xid)
        if time.monotonic() - sampled >= _MIN_SAMPLE_SECONDS:
            sampled = time.monotonic()
            nvml.sample_activity()
        if asked:
            channel.send(nvml.read())


def main(interval: float) -> None:
    ctypes.CDLL(None).malloc_trim(0)  # compiling the binding can leave 10 MiB of freed heap
    channel = Channel(socket.socket(fileno=0))
    try:
        nvml = Nvml()
        serve(nvml, channel, interval)
    except ConnectionError:
        nvml.close()
    except Exception as error:
        channel.send(explain(error))
