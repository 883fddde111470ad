"""Compiles the tracer. The wheel's build runs this, and so can a person, as a script.

It imports only the standard library, because the package's dependencies are not there yet.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
BUILT = SOURCES / "lib"  # no package, so that nothing takes its files for Python extensions
# ld.so replaces ${PLATFORM} with the name of the program's processor. So a 32-bit program gets an
# empty library in place of an error message, and musl, which replaces nothing, silently gets none.
PRELOAD_NAME = "libgpumem-${PLATFORM}.so"
# glibc 2.26 and later call most Intel processors "haswell".
_PLATFORMS = {"x86_64": ("x86_64", "haswell", "xeon_phi"), "aarch64": ("aarch64",)}
_32_BIT_PLATFORMS = {"x86_64": ("i686",)}
_FLAGS = (
    *("-std=gnu11", "-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"),
    *("-fasynchronous-unwind-tables", "-ftls-model=initial-exec", "-Wl,-z,now,-z,noexecstack"),
)
_LIBRARIES = ("-Wl,--no-as-needed", "-l:libdl.so.2")  # where dlsym was before glibc 2.34


class BuildError(Exception):
    """The tracer could not be built. The message says what is missing."""


def libraries(folder: Path = BUILT) -> list[Path]:
    return sorted(folder.glob("libgpumem-*.so"))


def is_current() -> bool:
    """Return whether the tracer has been built here since its sources last changed."""
    changed_at = max(source.stat().st_mtime for source in SOURCES.glob("*.[ch]"))
    return min((built.stat().st_mtime for built in libraries()), default=0) >= changed_at


def build(folder: Path = BUILT, flags: Sequence[str] = ("-s",)) -> list[Path]:
    """Write the tracer to `folder` under each platform's name, and return the files."""
    machine = platform.machine()
    if machine not in _PLATFORMS or platform.libc_ver()[0] != "glibc":
        raise BuildError("it needs Linux with glibc, on x86-64 or AArch64")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tracer, empty = Path(scratch, "tracer"), Path(scratch, "empty")
        _compile(*_FLAGS, *flags, "-o", tracer, *sorted(SOURCES.glob("*.c")), *_LIBRARIES)
        files = dict.fromkeys(_PLATFORMS[machine], tracer)
        if names := _32_BIT_PLATFORMS.get(machine):
            options = ("-m32", "-shared", "-nostdlib", "-s", "-Wl,-z,noexecstack")
            _compile(*options, "-o", empty, "-xc", os.devnull)
            files |= dict.fromkeys(names, empty)
        for name, built in files.items():
            # Replaced and not overwritten, which would crash the programs that have it loaded.
            copy = shutil.copy(built, Path(scratch, name))
            os.replace(copy, folder / PRELOAD_NAME.replace("${PLATFORM}", name))
    return libraries(folder)


def _compile(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or shutil.which("cc") or "gcc")
    try:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"it needs a C compiler, and {compiler[0]} can't be run") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler[0]} failed: {error.stderr.strip()}") from error


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except (BuildError, OSError) as error:
        sys.exit(f"The native tracer was not built: {error}")
