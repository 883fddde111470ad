"""The flags that name a Prometheus. Every command loads this module, so it imports little."""

import re
from argparse import ArgumentTypeError, _ArgumentGroup
from pathlib import Path

TOKEN_VARIABLE = "GPUMEM_PROMETHEUS_TOKEN"
_MATCHER = r"""\s*\w+\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)\s*"""


def _selector(text: str) -> str:
    matchers = text.strip().removeprefix("{").removesuffix("}").strip(", ")
    if not re.fullmatch(rf"{_MATCHER}(?:,{_MATCHER})*", matchers):
        example = """'cluster="east", node=~"gpu-.*"'"""
        raise ArgumentTypeError(f"{text!r} is no list of label matchers, such as {example}")
    return matchers


def add_server_flags(group: _ArgumentGroup, url_help: str) -> None:
    flag = group.add_argument
    flag("--prometheus", metavar="URL", help=url_help)
    text = """only series with these labels, such as 'cluster="east"'"""
    flag("--selector", type=_selector, metavar="MATCHERS", help=text)
    text = f"holds a bearer token (default: ${TOKEN_VARIABLE} is the token, if set)"
    flag("--token-file", type=Path, metavar="FILE", help=text)
    flag("--ca-file", type=Path, metavar="FILE", help="the server's certificate authority, as PEM")
    flag("--tenant", metavar="ID", help="the tenant, for Mimir, Cortex or Thanos")
    text = "the header that carries it (default X-Scope-OrgID)"
    flag("--tenant-header", metavar="NAME", help=text)
