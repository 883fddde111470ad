"""Reads a native stack: whether a framework's pool made it, and which frame is its site."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from gpumem_exporter.model.native import Address, RawStack
from gpumem_exporter.model.pools import Frame, Site

_MAX_FRAMES, _END_FRAMES = 24, 4
_TRACER = re.compile(r"/libgpumem-\w+\.so$")
_INTERPRETER = re.compile(r"/(lib)?python\d[\w.]*$")
_CUDA_LIBRARY = re.compile(r"/libcuda(rt)?[-.][^/]*$")
_CUDA_FUNCTION = re.compile(r"_*(cuda[A-Z]\w*$|cudart|libcudart)")
_C_LIBRARY = re.compile(r"/(libc|libpthread|ld-linux|ld)[-.][^/]*$")
# The library from which each framework's pool calls CUDA.
_POOL_LIBRARIES = {
    "torch": re.compile(r"/libc10_cuda\.so"),
    "cupy": re.compile(r"/cupy/cuda/memory\.[^/]*$"),
    "jax": re.compile(r"/(xla_cuda_plugin|xla_extension|libjax_common)\.so"),
    "tensorflow": re.compile(r"/libtensorflow_(framework|cc)\.so"),
    "paddle": re.compile(r"/lib(paddle|phi|phi_core)\.so"),
}
_BINDINGS = re.compile(r"/cupy_backends/cuda/api/")
_INSTALLED = re.compile(
    r"/(site-packages|dist-packages|lib-dynload)/|/libffi|^/(usr/)?lib(64)?/"
    r"|/cuda[-\d.]*/(lib64|targets)/"
)
_HEADER = re.compile(
    r"^/usr/include/|/cuda[-\d.]*/include/|/include/(c\+\+|cccl|thrust|cub|cuda|rmm)/"
    r"|/cuda_runtime\.h$"
)
_NOT_USERS_PYTHON = re.compile(r"/lib(64)?/python3\.\d+t?/(?!site-packages)|^<(?!stdin|string|ipy)")
_ALLOCATOR = re.compile(r"(?i)(alloc(ate)?_*(device|gpu|host|pinned|async)?_*|operator new.*)$")


class _Named(NamedTuple):
    frame: Frame
    address: Address
    depth: int  # the index of its address; inlined calls share one


def calls_of(stack: RawStack) -> tuple[Address, ...]:
    """Return the native calls that tell something: not the tracer's, Python's or libc's own."""
    calls = dropwhile(lambda address: _TRACER.search(address.file), stack.native)
    if stack.python:
        inside = takewhile(lambda address: not _INTERPRETER.search(address.file), calls)
        return tuple(address for address in inside if address.file)
    return tuple(
        address for address in calls if address.file and not _C_LIBRARY.search(address.file)
    )


def pool_of(stack: RawStack) -> str:
    """Return the framework whose pool called CUDA here, or "" if something else did."""
    calls = calls_of(stack)
    if any(_POOL_LIBRARIES["torch"].search(address.file) for address in calls):
        return "torch"  # also through an allocator that is plugged into its pool, as vLLM's is
    for address in calls:
        if not any(part.search(address.file) for part in (_CUDA_LIBRARY, _BINDINGS, _TRACER)):
            pools = (name for name, file in _POOL_LIBRARIES.items() if file.search(address.file))
            return next(pools, "")
    return ""


def site_of(
    stack: RawStack,
    names: Mapping[Address, Sequence[Frame]],
    freed_by_others: Sequence[Sequence[Address]] = (),
) -> Site:
    """Return a stack's site, with no figures.

    `freed_by_others` has the calls of stacks that do free their memory. A function that they share
    with this stack is not at fault, so its caller is named.
    """
    calls = calls_of(stack)
    native = [
        _Named(
            frame if frame.file else Frame(_text(address.file), None, frame.function), address, at
        )
        for at, address in enumerate(calls)
        for frame in names.get(address) or [Frame(None, None, None)]
        if frame.function != "_start"
    ]
    in_cuda = [at for at, named in enumerate(native) if _is_cuda(named)]
    callers = native[in_cuda[-1] + 1 :] if in_cuda else native
    shared = max((_shared_depth(calls, other) for other in freed_by_others), default=0)

    def native_site(is_wanted: Callable[[_Named], object]) -> Frame | None:
        wanted = [named for named in callers if is_wanted(named)]
        telling = [
            named
            for named in wanted
            if named.depth >= shared and not _ALLOCATOR.search(named.frame.function or "")
        ]
        if not (chosen := telling[:1] or wanted[-1:]):
            return None
        frame, address, _ = chosen[0]
        return frame._replace(function=frame.function or hex(address.offset))

    python = [frame for frame in stack.python if frame.line and frame.file != "<shim>"]
    beyond_standard = [f for f in python if not _NOT_USERS_PYTHON.search(f.file or "")]
    own_python = [frame for frame in beyond_standard if not _INSTALLED.search(frame.file or "")]
    site = (
        native_site(_is_own)
        or next(iter(_above_bindings(own_python, calls) or own_python), None)
        or next(iter(beyond_standard), None)
        or native_site(
            lambda named: named.frame.line and not _HEADER.search(named.frame.file or "")
        )
        or native_site(lambda n: n.frame.function and not _INSTALLED.search(n.address.file))
        or native_site(lambda named: named.frame.function)
        or native_site(lambda named: named.depth >= min(shared, len(calls) - 1))
        or Frame("", None, "")
    )
    from_cuda_call = native[in_cuda[-1] :] if in_cuda else native
    frames = _shorten([*(named.frame for named in from_cuda_call), *python], site)
    return Site(site.file or "", site.line or 0, site.function or "", stack=frames)


def _above_bindings(frames: list[Frame], calls: Sequence[Address]) -> list[Frame]:
    """Drop the frames of the package that ships the library, wherever it is installed."""
    package = f"{(frames[0].file or '').rpartition('/')[0]}/" if frames else "/"
    if package == "/" or not any(address.file.startswith(package) for address in calls):
        return frames
    return [frame for frame in frames if not (frame.file or "").startswith(package)]


def _is_cuda(named: _Named) -> bool:
    if named.frame.line and not _HEADER.search(named.frame.file or ""):
        return False
    function = named.frame.function or ""
    return bool(_CUDA_LIBRARY.search(named.address.file) or _CUDA_FUNCTION.match(function))


def _is_own(named: _Named) -> bool:
    """Return whether a frame is a known line of code that the user compiled."""
    file = named.frame.file or ""
    if not named.frame.line or _HEADER.search(file) or _INSTALLED.search(file):
        return False
    return not _INSTALLED.search(named.address.file)


def _shared_depth(calls: Sequence[Address], other: Sequence[Address]) -> int:
    """Return how many innermost calls two stacks share before they part, or 0 if they never do."""
    pairs = enumerate(zip(calls, other, strict=False))
    return next((depth for depth, (ours, theirs) in pairs if ours != theirs), 0)


def _shorten(frames: list[Frame], site: Frame) -> tuple[Frame, ...]:
    """Fold repeats, such as a library's nameless frames. Keep the top, and the site's callers."""
    frames = [frame for at, frame in enumerate(frames) if not at or frame != frames[at - 1]]
    at = frames.index(site) if site in frames else 0
    inner = frames[:at]
    if len(inner) > _MAX_FRAMES // 2:
        # The call into each library says more than what that library did next.
        entries = [
            n for n in range(at) if not inner[n].line and inner[n].file != frames[n + 1].file
        ]
        ends = [*range(_END_FRAMES), *range(at - _END_FRAMES, at)]
        inner = [inner[n] for n in sorted({*ends, *entries[-2 * _END_FRAMES :]})]
    return tuple([*inner, *frames[at:]][:_MAX_FRAMES])


def _text(path: str) -> str:
    return path[-512:].encode(errors="replace").decode()
