"""The manual as web pages, so that a notification's runbook opens with no other server."""

import base64
import mimetypes
import posixpath
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from gpumem_exporter.render import html

_INDEX = "README.md"  # of any folder, as on code hosts
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")


class Manual:
    """The Markdown files of a folder. Each begins with its title."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.pages = {
            file.relative_to(folder).as_posix(): file.read_text(encoding="utf-8")
            for file in sorted(folder.rglob("*.md"))
        }

    def render(self, name: str) -> str:
        """Return a page. "" is the contents: the index, then any page that it does not link to."""
        source = name or _INDEX
        tokens = _MARKDOWN.parse(self.pages.get(source, "# Manual"))
        _add_anchors(tokens)
        linked = {source}
        for token in tokens:
            if token.children:
                linked |= self._resolve_links(token.children, source)
        unlinked = [] if name else [page for page in self.pages if page not in linked]
        _, title, _, *body = tokens  # the heading's opening, text and closing
        return html.render(
            "manual.html",
            title=_plain_text(title),
            anchor=tokens[0].attrs.get("id", ""),
            text=Markup(_MARKDOWN.renderer.render(body, _MARKDOWN.options, {})),
            more={page: _plain_text(_MARKDOWN.parse(self.pages[page])[1]) for page in unlinked},
        )

    def _resolve_links(self, tokens: list[Token], page: str) -> set[str]:
        """Make the links and pictures of a paragraph work here. Return the pages that it links to.

        Pictures are inlined, as in all our pages. The package holds only the manual, so a link to
        another file of the repository becomes text, followed by the file's path.
        """
        linked, outside = set(), ""
        for token in tokens:
            address = urlsplit(str(token.attrs.get("href") or token.attrs.get("src") or ""))
            target = posixpath.normpath(posixpath.join(posixpath.dirname(page), address.path))
            if token.type == "link_close" and outside:
                _make_text(token, f" ({outside} in the repository)")
                outside = ""
            elif address.scheme or not address.path:
                continue
            elif token.type == "image":
                content = base64.b64encode((self._folder / target).read_bytes()).decode()
                token.attrSet("src", f"data:{mimetypes.guess_type(target)[0]};base64,{content}")
            elif target.startswith("../"):
                _make_text(token, "")
                outside = target.removeprefix("../")
            else:
                linked.add(target)
        return linked


def _add_anchors(tokens: list[Token]) -> None:
    """Give each heading the id that GitHub would, which is what the manual's links expect."""
    seen: Counter[str] = Counter()
    for token, heading in pairwise(tokens):
        if token.type == "heading_open":
            anchor = re.sub(r"[^\w -]", "", _plain_text(heading).lower()).replace(" ", "-")
            token.attrSet("id", f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1


def _plain_text(inline: Token) -> str:
    return "".join(child.content for child in inline.children or ())


def _make_text(token: Token, text: str) -> None:
    token.type, token.content = "text", text
