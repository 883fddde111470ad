"""Writes an account to the terminal and to the files of --json and --html."""

import os
from contextlib import suppress
from pathlib import Path

from gpumem_exporter.analysis.account.records import Account
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable

from . import json_output, page, text


def check_files(json: Path | None, html: Path | None) -> None:
    """Refuse an unwritable file before the work starts, and leave an existing one intact."""
    if json and html and json.resolve() == html.resolve():
        raise UsageError("--json and --html name the same file")
    for flag, path in (("--json", json), ("--html", html)):
        if str(path) == "-":
            raise UsageError(f"{flag} needs a file: standard output is the command's alone")
        try:
            if path and not path.is_fifo():  # closing a pipe would end its reader
                is_new = not os.path.lexists(path)
                path.open("a").close()
                if is_new:
                    path.unlink()
        except OSError as error:
            raise UsageError(printable(f"{flag}: can't write {path}: {error.strerror}")) from error


def write(account: Account, json: Path | None, html: Path | None, stream: int) -> bool:
    """Print the account to a descriptor, and write its files. Return whether all were written."""
    problems = []
    for path, view in ((json, json_output), (html, page)):
        try:
            if path:
                path.write_text(view.render(account), "utf-8", "replace")
        except OSError as error:
            problems.append(f"can't write {path}: {error.strerror}")
    # Some terminals, such as a container's at its start, report a width of 0.
    width = os.get_terminal_size(stream).columns if os.isatty(stream) else 0
    _print(text.render(account, width or None), stream)
    for problem in problems:
        say(problem)
    return not problems


def say(message: str) -> None:
    _print(f"gpumem-exporter: {printable(message)}\n", stream=2)


def _print(words: str, stream: int) -> None:
    """Print unbuffered, so that a closed pipe can't change the exit status."""
    with suppress(OSError), open(stream, "w", errors="replace", closefd=False) as file:
        file.write(words)
