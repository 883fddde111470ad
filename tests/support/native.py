"""Compiles native programs against a stand-in libcuda, and reads their traces."""

import subprocess
from collections import Counter
from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path

from gpumem_exporter.model.native import MEMORY_KINDS
from gpumem_exporter.probe.native import build
from gpumem_exporter.sources.native.reader import open_trace

PRELOAD = str(build.BUILT / build.PRELOAD_NAME)
PROGRAMS = Path(__file__).parents[1] / "native/programs"
# The stand-in's devices, as the driver's other library would name them.
UUIDS = [f"GPU-{byte * 4}-{byte * 2}-{byte * 2}-{byte * 2}-{byte * 6}" for byte in ("a0", "a1")]


def cuda_headers():
    return Path(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include"))


class Toolchain:
    """A folder with the stand-in, and the programs that are compiled against it."""

    def __init__(self, folder, *flags):
        self.folder, self._flags = folder, flags
        self.libcuda = folder / "libcuda.so.1"
        options = "-Wl,-soname,libcuda.so.1,-Bsymbolic,--default-symver"
        self._cc(Path(__file__).with_name("libcuda.c"), self.libcuda, "-shared", "-fPIC", options)
        # Programs link against a copy with no symbol versions, since the real one has none.
        self._cc(
            Path(__file__).with_name("libcuda.c"),
            folder / "libcuda.so",
            *("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"),
        )

    def compile(self, source, *flags, name=None):
        source = PROGRAMS / source
        linking = (f"-L{self.folder}", f"-Wl,-rpath,{self.folder},--as-needed", "-lcuda")
        return self._cc(source, self.folder / (name or source.stem), *flags, *linking)

    def _cc(self, source, output, *flags):
        command = ["cc", "-g", "-O1", "-w", "-pthread", f"-I{cuda_headers()}", *self._flags]
        subprocess.run([*command, "-o", output, source, *flags], check=True)
        return output


def outstanding(pid):
    """Return a process's bytes of each kind of memory, and its count of each kind of handle."""
    totals = Counter()
    with closing(open_trace(pid)) as reader:
        for usage in reader.read().usages:
            totals[usage.kind] += usage.bytes if usage.kind in MEMORY_KINDS else usage.calls
    return dict(+totals)


def marked_line(path, mark="LEAK"):
    [number] = (n for n, text in enumerate(path.read_text().splitlines(), 1) if mark in text)
    return number
