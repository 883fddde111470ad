"""Finds a process's Python and C library: their functions, and room for the trampoline."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable

from . import trampoline
from .target import InspectedProcess, Region

OLDEST, NEWEST = (3, 9), (3, 14)  # those that benchmarks/inspections.py has been run on
_GLIBC = re.compile(r"/(libc|libpthread|libm|ld-linux-x86-64|ld)(-2\.\d+)?\.so[.\d]*( \(del.*)?$")
_LIBPYTHON = re.compile(r"/libpython[^/]*$")


class NotPythonError(Exception):
    """The process has no CPython in it."""


class Interpreter(NamedTuple):
    code: bytes  # the trampoline, for this process
    code_at: int
    python: Sequence[range]  # the addresses of the interpreter's own code
    glibc: Sequence[range]


class _Library:
    """An ELF file as the process has loaded it."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file, self.elf = file, ELFFile(file)
        segments = [each.header for each in self.elf.iter_segments("PT_LOAD")]
        self._base = start - segments[0].p_vaddr
        self._code = [each for each in segments if each.p_flags & 1]
        kinds = (GNUHashSection, ELFHashSection)
        self._tables = [each for each in self.elf.iter_sections() if isinstance(each, kinds)]

    def address(self, name: str) -> int | None:
        symbol = self._tables[0].get_symbol(name) if self._tables else None
        is_defined = symbol and symbol["st_shndx"] != "SHN_UNDEF"
        return self._base + symbol["st_value"] if symbol and is_defined else None

    def code_ranges(self) -> list[range]:
        starts = [(self._base + each.p_vaddr, each.p_memsz) for each in self._code]
        return [range(start, start + size) for start, size in starts]

    def padding(self, length: int) -> Iterator[tuple[int, bytes]]:
        """Yield each place after the code, in its last page, with the bytes that the file has."""
        for segment, addresses in zip(self._code, self.code_ranges(), strict=True):
            gap = -addresses.stop % 16
            if gap + length <= -addresses.stop % mmap.PAGESIZE:
                self._file.seek(segment.p_offset + segment.p_memsz + gap)
                yield addresses.stop + gap, self._file.read(length).ljust(length, b"\0")


def find_interpreter(target: InspectedProcess) -> Interpreter:
    """Raises NotPythonError, or UsageError for a Python that can't be entered."""
    program, firsts = os.readlink(f"{target.folder}/exe"), dict[str, Region]()
    for mapping in target.mappings():
        if not mapping.offset and "s" not in mapping.permissions:
            firsts.setdefault(mapping.path, mapping)
    with ExitStack() as files:
        paths = [*filter(_LIBPYTHON.search, firsts), *{program}.intersection(firsts)]
        # The program comes first: a library's copy of Python may be loaded beside it, unused.
        candidates = (_open(target, firsts[path], files) for path in reversed(paths))
        python = next((each for each in candidates if each.address("Py_IsInitialized")), None)
        if not python:
            raise NotPythonError
        _check_version(target, python)
        glibc = [_open(target, firsts[path], files) for path in filter(_GLIBC.search, firsts)]
        addresses = {}
        for name in trampoline.FUNCTIONS:
            homes = [python] if name.startswith("Py") else glibc
            if not (address := next(filter(None, (each.address(name) for each in homes)), None)):
                raise _unsupported(target, f"{name} can't be found in it, as without glibc")
            addresses[name] = address
        code = trampoline.code(addresses)
        return Interpreter(
            code,
            _room_for(code, target, [python, *glibc]),
            python.code_ranges(),
            [addresses for library in glibc for addresses in library.code_ranges()],
        )


def _open(target: InspectedProcess, first: Region, files: ExitStack) -> _Library:
    """Open the very file that is mapped. Its path may be a container's, or since upgraded."""
    names = (f"map_files/{first.start:x}-{first.end:x}", "exe", f"root{first.path}")
    loaded = target.memory(first.start, 1024)  # its headers, and in most files its build ID
    for path in (*(f"{target.folder}/{name}" for name in names), first.path):
        with suppress(OSError, ELFError):
            if os.path.isfile(path):
                file = files.enter_context(open(path, "rb"))  # noqa: SIM115
                if file.read(len(loaded)) == loaded:
                    return _Library(file, first.start)
    raise _unsupported(target, f"{printable(first.path)} can't be read, which root may be able to")


def _check_version(target: InspectedProcess, python: _Library) -> None:
    if python.elf["e_machine"] != "EM_X86_64" or python.elf.elfclass != 64:
        raise _unsupported(target, "it is not an x86-64 program")
    if address := python.address("Py_Version"):
        _, _, minor, major = target.memory(address, 4)
    else:  # before 3.11, told by a function that each version added
        added = {10: "Py_NewRef", 9: "PyCMethod_New"}
        major, minor = 3, next((n for n, name in added.items() if python.address(name)), 0)
    if not OLDEST <= (major, minor) <= NEWEST:
        supported = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        version = f"Python {major}.{minor}" if minor else "an older Python"
        raise _unsupported(target, f"it runs {version}, and `inspect` supports {supported}")
    if python.address("_Py_DecRefShared"):
        raise _unsupported(target, "it runs a free-threaded Python")
    if re.search(r"(^|\0)PYTHON_DISABLE_REMOTE_DEBUG=[^\0]", target.read("environ")):
        raise _unsupported(target, "it has set PYTHON_DISABLE_REMOTE_DEBUG")
    if "shstk" in target.status().get("x86_Thread_features", ""):
        raise _unsupported(target, "it has a shadow stack")


def _room_for(code: bytes, target: InspectedProcess, libraries: Sequence[_Library]) -> int:
    """Return padding that nothing else has written to. These libraries are never unloaded."""
    for library in libraries:
        for address, original in library.padding(len(code)):
            triples = zip(target.memory(address, len(code)), original, code, strict=False)
            if all(now in (was, ours) for now, was, ours in triples):
                return address
    raise _unsupported(target, "its libraries have no unused room for the code that enters")


def _unsupported(target: InspectedProcess, reason: str) -> UsageError:
    return UsageError(
        f"PID {target.pid} can't be entered: {reason}. `gpumem-exporter who` shows what the "
        "driver knows of it."
    )
