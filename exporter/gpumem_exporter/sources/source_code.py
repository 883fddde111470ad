"""Reads the source lines around an allocation site."""

import os
import tokenize
from contextlib import suppress

from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.source_code import Excerpt

_LINES_AROUND = 3
_MAX_FILE_BYTES = 4 * 2**20
_MAX_LINE_LENGTH = 200


def read_excerpt(site: Site, program_started_at: float) -> Excerpt:
    """Return the lines around `site`, or no lines if its file is gone, huge or not a plain file.

    A file that changed after `program_started_at` (Unix time) may not be the text that is running.
    """
    with suppress(OSError, SyntaxError, ValueError):
        if os.path.isfile(site.file) and 0 < os.path.getsize(site.file) <= _MAX_FILE_BYTES:
            with tokenize.open(site.file) as source:
                lines = {
                    number: text.rstrip().expandtabs(4)[:_MAX_LINE_LENGTH]
                    for number, text in enumerate(source, 1)
                    if abs(number - site.line) <= _LINES_AROUND
                }
                # Unlike the modification time, this also shows an older file moved into place.
                if os.fstat(source.fileno()).st_ctime > program_started_at:
                    return Excerpt({}, file_changed=True)
                return Excerpt(lines)
    return Excerpt({})
