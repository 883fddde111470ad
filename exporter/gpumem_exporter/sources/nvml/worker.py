"""The worker process that loads NVML. Its standard input is a socket to the exporter."""

import ctypes
import os
import select
import socket
import time

from gpumem_exporter.plumbing.threads import try_start_thread

from .channel import Channel
from .errors import failure_for
from .gpus import Nvml

# Counted from the last poll or reading, so that a scrape takes the place of a poll.
_POLL_SECONDS = 1.0
# The driver samples activity five times a second; asking much faster would miss steady work.
_MIN_ACTIVITY_SECONDS = 0.9
_SECONDS_BETWEEN_SIGNALS = 2
_REQUEST_SECONDS = 60  # for the rest of a request that has begun to arrive
_SHUTDOWN_SECONDS = 3


def serve(nvml: Nvml, channel: Channel, activity_interval: float, newcomer_signal: int) -> None:
    """Answer each request with a reading and its start and end times, and poll in between."""
    sampled = signalled = time.monotonic()
    exporter = os.getppid()
    while True:
        asked = channel.is_readable(_POLL_SECONDS)
        began = time.monotonic()
        if asked:
            channel.receive(_REQUEST_SECONDS)
        # Xids are sent first, because the next NVML call may hang on the fault that they report.
        for xid in nvml.take_xids():
            channel.send(xid)
        if time.monotonic() - sampled >= (_MIN_ACTIVITY_SECONDS if asked else activity_interval):
            sampled = time.monotonic()
            nvml.sample_activity()
        if asked:
            channel.send((nvml.read(), began, time.monotonic()))
        else:
            nvml.sample_memory(reading_is_wanted=channel.is_readable)
            # Wake the exporter to identify a new process, which may exit before the next scrape.
            due = newcomer_signal and time.monotonic() - signalled >= _SECONDS_BETWEEN_SIGNALS
            if due and nvml.has_new_process() and os.getppid() == exporter:
                signalled = time.monotonic()
                os.kill(exporter, newcomer_signal)


def _end_with_the_exporter() -> None:
    """Exit soon after the exporter closes the socket, even if the main thread hangs in NVML.

    PR_SET_PDEATHSIG would not do, because it fires when the thread that started the worker ends.
    """
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    hang_up.poll()
    time.sleep(_SHUTDOWN_SECONDS)
    os._exit(1)


def main(interval: float, newcomer_signal: int) -> None:
    ctypes.CDLL(None).malloc_trim(0)  # compiling the binding can leave 10 MiB of freed heap
    channel = Channel(socket.socket(fileno=0))
    try_start_thread("watchdog", _end_with_the_exporter)
    try:
        nvml = Nvml()
        serve(nvml, channel, interval, newcomer_signal)
    except ConnectionError:
        nvml.close()
    except Exception as error:
        channel.send(failure_for(error))
