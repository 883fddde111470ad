"""The Jinja2 environment of all our HTML pages.

Each page is one self-contained file, whose template extends templates/base.html. Every value that a
template prints is escaped and cleared of control characters, unless it is `markupsafe.Markup`.
"""

import base64
import hashlib
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from gpumem_exporter import __version__
from gpumem_exporter.model import units
from gpumem_exporter.model.text import printable

from . import chart

_FOLDER = Path(__file__).parent


def render(template: str, /, **values: object) -> str:
    """Render the file of that name in templates/."""
    return _environment.get_template(template).render(values)


@cache
def _static(*names: str) -> Markup:
    """Join files from static/, for a page to inline."""
    return Markup("".join((_FOLDER / "static" / name).read_text("utf-8") for name in names))


def _content_hash(source: str) -> Markup:
    """Name an inline style sheet or script as a Content-Security-Policy does."""
    digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
    return Markup(f"'sha256-{digest}'")


def _without_control_characters(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_environment = Environment(
    loader=FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_without_control_characters,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_environment.globals.update(
    version=__version__,
    static=_static,
    lay_out_chart=chart.lay_out_chart,
    lay_out_sparkline=chart.lay_out_sparkline,
)
_environment.filters.update(
    size=units.size,
    duration=units.duration,
    clock=units.clock,
    percent=lambda share, digits=0: f"{share:.{digits}%}",
    content_hash=_content_hash,
)
