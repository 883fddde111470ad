"""The flags of `stack`."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from urllib.parse import urlsplit

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing.flags import DEFAULT_PORT

_WEBHOOKS_VARIABLE = "GPUMEM_STACK_WEBHOOKS"
_PORTS = range(1, 65533)  # three more follow the first


def add_flags(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Everything listens on 127.0.0.1 only, and only you can use Prometheus and Alertmanager. "
        "Ctrl-C stops it all. Exit status: 0 once stopped; "
        "1 if a part keeps dying; 2 if it can't start."
    )
    source = parser.add_mutually_exclusive_group()
    text = "watch a simulated node, and keep nothing; needs no GPU"
    source.add_argument("--demo", action="store_true", help=text)
    text = "use the exporter that already listens on --port, such as the systemd unit"
    source.add_argument("--running-exporter", action="store_true", help=text)
    text = "where metrics, silences and your settings are kept "
    text += "(default ~/.local/state/gpumem-exporter/stack)"
    parser.add_argument("--folder", type=_folder, metavar="DIR", help=text)
    text = "also POST each notification there, as Alertmanager's JSON; can be repeated"
    parser.add_argument(
        "--webhook", action="append", default=[], type=_url, metavar="URL", help=text
    )
    text = "the exporter's port; the runbooks, Prometheus and Alertmanager take the next three "
    text += f"(default {DEFAULT_PORT})"
    parser.add_argument("--port", type=_port, default=DEFAULT_PORT, metavar="N", help=text)


def hide_webhooks(from_flags: list[str]) -> list[str]:
    """Return the webhooks, once none is left on the command line, which every user can read.

    A webhook's URL is often its secret. So with --webhook, this process runs itself again with the
    URLs in its environment, which only its owner can read.
    """
    webhooks = [*os.environ.pop(_WEBHOOKS_VARIABLE, "").split(), *from_flags]
    if from_flags:
        words, command = iter(sys.orig_argv[1:]), [sys.executable]
        for word in words:
            if word == "--webhook":
                next(words)
            elif not word.startswith("--webhook="):
                command.append(word)
        os.execve(sys.executable, command, os.environ | {_WEBHOOKS_VARIABLE: " ".join(webhooks)})
    try:
        return [_url(webhook) for webhook in webhooks]
    except ArgumentTypeError as error:
        raise UsageError(f"{_WEBHOOKS_VARIABLE}: {error}") from None


def _folder(text: str) -> Path:
    if not text.strip():
        raise ArgumentTypeError("it is empty; leave the flag out for the default")
    try:
        return Path(text).expanduser().absolute()  # no shell expands --folder=~/gpus
    except RuntimeError:
        raise ArgumentTypeError(f"{text!r} starts with an unknown user's home") from None


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) not in _PORTS:
        raise ArgumentTypeError(f"{text!r} is not a port from {_PORTS[0]} to {_PORTS[-1]}")
    return int(text)


def _url(text: str) -> str:
    url = text.strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise ArgumentTypeError(f"{text!r} is not an address like https://HOST/PATH")
    if parts.hostname == "hooks.slack.com":
        raise ArgumentTypeError(
            "Slack refuses Alertmanager's JSON. Name it in receivers.yaml, in the stack's folder"
        )
    return url
