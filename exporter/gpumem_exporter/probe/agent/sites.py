"""Finds the user's line in a stack, and follows how much memory each such line holds."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any

from .interpreter import namespace_of, running_functions, stack_of_thread

Site = tuple[str, int, str]  # file, line, function
Stack = tuple[Site, ...]  # innermost first
_MOST_FRAMES = 24

_OUR_FILES = "<gpumem-probe"  # how the loader names them
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_PYTHONPATH = {os.path.abspath(each) for each in os.getenv("PYTHONPATH", "").split(":") if each}
BACKWARD_FUNCTIONS = ("_engine_run_backward", "backward", "grad")
USERS, INSTALLED, FRAMEWORKS = 0, 1, 2
_FRAMEWORK_PACKAGES = (
    "accelerate cupy cupyx deepspeed diffusers equinox flax jax jaxlib keras lightning "
    "lightning_fabric numpy optax peft pytorch_lightning timm torch torchmetrics torchvision "
    "transformers triton"
)
_FORWARDING = ("_call_impl", "_wrapped_call_impl", "decorate_context", "wrapper", "__call__")
_GENERATED = re.compile(r"^<(?!stdin|ipython|python-input)|/torchinductor_|/transformers_modules/")


@cache
def origin(file: str) -> int:
    """Whose code a file holds: USERS, INSTALLED, or FRAMEWORKS with the standard library."""
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return USERS
    for name in _FRAMEWORK_PACKAGES.split():
        # By the package's own folder, since a framework may be installed from its source tree.
        start = namespace_of(sys.modules.get(name)).get("__file__")
        if start and file.startswith(os.path.dirname(start) + "/"):
            return FRAMEWORKS
    if "/site-packages/" in file or "/dist-packages/" in file:
        return INSTALLED
    folders = [entry for entry in sys.path if type(entry) is str and entry.startswith("/")]
    if any(file.startswith(f"{folder}/") and _has_distributions(folder) for folder in folders):
        return INSTALLED
    is_launcher = os.path.dirname(file) == os.path.dirname(sys.executable or "")
    return FRAMEWORKS if is_launcher or is_standard(file) or _GENERATED.search(file) else USERS


@cache
def _has_distributions(folder: str) -> bool:
    """Whether `pip install --target` has filled the folder, and the program does not live in it."""
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    # Python puts the program's folder first, but a launcher such as ipykernel's removes it again.
    is_only_on_pythonpath = folder in _PYTHONPATH and sys.path.count(folder) == 1
    is_programs = folder == sys.path[0] and not is_only_on_pythonpath
    return not is_programs and any(name.endswith(".dist-info") for name in names)


def is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages/" not in file


def users_site(stack: Iterable[Site]) -> Site | None:
    """The innermost frame of the user's code, else of a package other than a framework."""
    best, best_origin = None, FRAMEWORKS + 1
    for site in stack:
        rank = origin(site[0])
        if rank == USERS:
            return site
        if rank < best_origin and not site[0].startswith(_OUR_FILES):
            best, best_origin = site, rank
    return best


def stack_of(frame: FrameType | None) -> Iterator[Site]:
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        frame = frame.f_back


def stack_of_backward() -> Stack:
    """The stack that waits for PyTorch's backward pass, whose own thread has no Python frames."""
    for thread, function in running_functions():
        if function in BACKWARD_FUNCTIONS:
            return tuple(stack_of_thread(thread))
    return ()


def traceback_sites(trace: Any) -> Iterator[Site]:
    while trace:
        code = trace.tb_frame.f_code
        yield code.co_filename, trace.tb_lineno or 0, code.co_name
        trace = trace.tb_next


def describe_site(site: Site, stack: Iterable[Site] = ()) -> dict[str, Any]:
    frames = [(file[-512:], line, name[:128]) for file, line, name in _shortened(stack, site)]
    return {"file": site[0][-512:], "line": site[1], "function": site[2][:128], "stack": frames}


def _shortened(stack: Iterable[Site], site: Site) -> list[Site]:
    """If the stack is too long, the libraries' frames in its middle go first."""
    frames = [frame for frame in stack if not frame[0].startswith(_OUR_FILES)]
    if len(frames) > _MOST_FRAMES:
        frames = [frame for frame in frames if frame[2] not in _FORWARDING or frame == site]
    spare = [
        index for index, frame in enumerate(frames) if frame != site and origin(frame[0]) != USERS
    ]
    dropped = set(spare[_MOST_FRAMES // 2 :][: max(0, len(frames) - _MOST_FRAMES)])
    return [frame for index, frame in enumerate(frames) if index not in dropped][:_MOST_FRAMES]


def cell_line(file: str, line: int) -> dict[str, Any] | None:
    """A line of a notebook's cell. Its file does not exist, but IPython caches its text."""
    inputs = namespace_of(sys.modules.get("__main__")).get("_ih")
    if type(inputs) is not list:
        return None
    entry = namespace_of(sys.modules.get("linecache")).get("cache", {}).get(file)
    if origin(file) != USERS or not entry or len(entry) != 4 or entry[1] is not None:
        return None
    lines = entry[2]
    if not 0 < line <= len(lines):
        return None
    text = "".join(lines).strip()
    cells = [n for n, cell in enumerate(inputs) if type(cell) is str and cell.strip() == text]
    source = lines[line - 1].strip()[:200]
    return {"file": file, "line": line, "source": source, "cell": cells[-1] if cells else None}


class SiteHistory:
    """What each site held, each time that the pool's live blocks were listed."""

    _LISTINGS, _SITES_KEPT, _SITES_SHOWN = 48, 200, 5

    def __init__(self) -> None:
        self._listings: list[dict[Site, int]] = []
        self._least: dict[Site, int] = {}  # each site's lowest bytes, in thinned listings too
        self.top: list[dict[str, Any]] = []

    def add(self, by_stack: Counter[Stack]) -> None:
        held: Counter[Site] = Counter()
        stacks: dict[Site, Stack] = {}  # for each site, the one with the most bytes
        for stack, size in by_stack.most_common():
            if site := users_site(stack):
                held[site] += size
                stacks.setdefault(site, stack)
        if len(self._listings) >= self._LISTINGS:
            del self._listings[1 : self._LISTINGS // 2 : 2]
        # most_common(n) would import heapq.
        self._listings.append(dict(held.most_common()[: self._SITES_KEPT]))
        latest = self._listings[-1].items()
        self._least = {site: min(size, self._least.get(site, size)) for site, size in latest}
        ranked = sorted(
            ((*self._growth(site), size, site) for site, size in latest),
            reverse=True,
        )
        self.top = [
            describe_site(site, stacks[site])
            | {"bytes": size, "growth_bytes": growth, "growing": growing}
            for growing, growth, size, site in ranked[: self._SITES_SHOWN]
        ]

    def _growth(self, site: Site) -> tuple[bool, int]:
        """Whether the site still grows, and its growth: the bytes that it never gave back."""
        floors = [listing.get(site, 0) for listing in self._listings]
        for index in reversed(range(len(floors) - 1)):
            floors[index] = min(floors[index], floors[index + 1])
        # The newest listings may have caught a step's temporaries, which no later one disproves.
        del floors[len(floors) - min(2, len(floors) // 4) :]
        levels = sorted(set(floors) - {0})
        if len(levels) < 2:  # allocated once, as weights are
            return False, 0
        growing = len(levels) > 2 and floors[-1] > floors[len(floors) // 2]
        return growing, levels[-1] - self._least[site]
