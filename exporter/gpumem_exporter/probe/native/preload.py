"""What `run` needs to put the tracer into a command."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ..install import is_off
from . import build

_PRELOAD = str(build.BUILT / build.PRELOAD_NAME)
NOT_BUILT = (
    "the tracer was not built at install, which needs a C compiler and glibc. Install one, "
    "then run `python -m gpumem_exporter.probe.native.build`"
)


def variables(given: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Return the variables that turn the tracer on, or else none and what is missing."""
    if is_off(given) or is_off(given, "GPUMEM_NATIVE"):
        return {}, ""
    if problem := _problem():
        return {}, problem
    # It comes last, so that the user's own libraries keep their places.
    preload = ":".join(filter(None, (given.get("LD_PRELOAD"), _PRELOAD)))
    # The library sets this option too, but a program's own defaults replace the library's.
    sanitizer = ":".join(filter(None, ("verify_asan_link_order=0", given.get("ASAN_OPTIONS"))))
    return {"LD_PRELOAD": preload, "ASAN_OPTIONS": sanitizer}, ""


def _problem() -> str:
    """Load the tracer into a program of our own first, so that ld.so prints nothing in theirs."""
    if not build.libraries():
        return NOT_BUILT
    if ":" in _PRELOAD or " " in _PRELOAD:
        return "LD_PRELOAD can't hold the tracer's folder, which has a space or a colon in it"
    command = [true] if (true := shutil.which("true")) else [sys.executable, "-V"]
    try:
        tried = subprocess.run(
            command, env={"LD_PRELOAD": _PRELOAD}, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        return f"the tracer could not be tried: {error.strerror}"
    if tried.returncode or tried.stderr:
        return f"the tracer does not load: {tried.stderr.decode(errors='replace').strip()[:300]}"
    return ""


def copy_to(folder: Path) -> list[Path]:
    """Copy the tracer, if it was built. Raises OSError."""
    copies = []
    for library in build.libraries():
        folder.mkdir(parents=True, exist_ok=True)
        # Replaced and not overwritten, which would crash the jobs that have the old one loaded.
        partial = Path(shutil.copy(library, folder / f".{library.name}"))
        copies.append(partial.replace(folder / library.name))
    return copies
