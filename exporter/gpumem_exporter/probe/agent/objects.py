"""Reads the program's objects without running any of the program's code.

`isinstance`, `getattr`, `len`, `==` and hashing can all be overridden, by a class or by its
metaclass. So objects and types are compared by `id`, and read through the descriptors and methods
of built-in types only.
"""

from __future__ import annotations

import ctypes
import sys
from _weakref import ref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper
from itertools import islice
from operator import attrgetter
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
)
from typing import Any

from .interpreter import namespace_of
from .sites import USERS, is_standard, origin

class_namespace = vars(type)["__dict__"].__get__
bases_of = vars(type)["__mro__"].__get__
_name_of = vars(type)["__name__"].__get__
_module_of = vars(type)["__module__"].__get__
_size_of = vars(type)["__basicsize__"].__get__
_dict_offset_of = vars(type)["__dictoffset__"].__get__
# It takes an address, because ctypes would look up attributes of an object.
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)

_OUR_PACKAGE = __name__.rpartition(".")[0] + "."
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_CATEGORY_OF_BUILTIN = {
    **dict.fromkeys(map(id, (int, float, complex, type(None), range, CodeType, ref)), "atom"),
    **dict.fromkeys(map(id, (ModuleType, MemberDescriptorType, type(type.mro))), "atom"),
    **dict.fromkeys(map(id, (type(vars(type)["__name__"]), type(int.__add__))), "atom"),
    **dict.fromkeys(map(id, (str, bytes, bytearray)), "text"),
    **dict.fromkeys(map(id, _CONTAINERS), "container"),
    **dict.fromkeys(map(id, (GeneratorType, CoroutineType, AsyncGeneratorType)), "generator"),
    id(type): "class",
    id(FunctionType): "function",
    id(FrameType): "frame",
    id(TracebackType): "traceback",
    id(_lru_cache_wrapper): "cache",
}
# By the package and name of a base class, so that no framework has to be imported.
_CATEGORY_OF_NAME = {
    ("torch", "TensorBase"): "torch",
    ("torch", "_TensorBase"): "torch",
    ("torch", "Module"): "model",
    ("torch", "Optimizer"): "optimizer",
    ("torch", "_CUDAGraph"): "cuda_graph",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jaxlib", "PjitFunction"): "jitted",
    ("cupy", "_ndarray_base"): "cupy",
    ("cupy", "ndarray"): "cupy",
    ("numpy", "ndarray"): "numpy",
}


def module_name(cls: type) -> str:
    with suppress(AttributeError):
        if type(name := _module_of(cls)) is str:
            return name
    return ""


def file_of_module(name: str) -> str:
    file = namespace_of(sys.modules.get(name)).get("__file__")
    return file if type(file) is str and file.startswith("/") else ""


def is_users_module(name: str) -> bool:
    file = file_of_module(name)
    return origin(file) == USERS if file else name == "__main__"


def names_in(code: CodeType) -> set[str]:
    """The variables and attributes that the code, or code nested in it, mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names |= names_in(constant)
    return names


class Kind:
    """What a walk needs to know about a type. It does not keep the type alive."""

    def __init__(self, cls: type) -> None:
        self.type, self.name = ref(cls), str.__str__(_name_of(cls))
        module, bases = module_name(cls), bases_of(cls)
        self.package, self.is_users = module.partition(".")[0], is_users_module(module)
        self.category = "instance"
        self.base: Any = None  # the built-in or framework's class through which it is read
        ancestry = [(module_name(base).partition(".")[0], _name_of(base)) for base in bases]
        for base, name in zip(bases, ancestry):
            if category := _CATEGORY_OF_BUILTIN.get(id(base)) or _CATEGORY_OF_NAME.get(name):
                self.category, self.base = category, base
        if module.startswith(_OUR_PACKAGE):
            self.category = "atom"
        # Such as DTensor. Its real tensors are its attributes, and even its shape may run Python.
        self.is_wrapper = self.category == "torch" and any(
            "__torch_dispatch__" in class_namespace(base) and name != ("torch", "Tensor")
            for base, name in zip(bases, ancestry)
            if base is not self.base
        )
        self.is_parameter = ("torch", "Parameter") in ancestry
        self.has_dict = _dict_offset_of(cls) != 0
        self.has_native_fields = _size_of(cls) > _PLAIN_SIZE or not self.has_dict
        file = file_of_module(self.package)
        # An object of a library, or a ctypes handle, may own memory that Python knows nothing of.
        is_plain = self.category == "instance" and all(name != "logging" for name, _ in ancestry)
        self.is_opaque = is_plain and (
            self.package == "ctypes" or bool(file and not self.is_users and not is_standard(file))
        )
        self.slots = [
            (index, name)
            for index, base in enumerate(bases)
            for name, member in class_namespace(base).items()
            if type(member) is MemberDescriptorType and type(name) is str
        ]


class Kinds:
    """The kinds of the types met so far, and the names that are known to come from code.

    Any other name may have come from data, through `setattr` or `globals()`, and is not published.
    """

    def __init__(self) -> None:
        self.by_type: dict[int, Kind] = {}
        self.names: set[str] = set()
        self._learned: set[tuple[str, int, int]] = set()
        self._learned_classes: set[int] = set()

    def of_type(self, cls: type) -> Kind:
        kind = self.by_type.get(id(cls))
        if kind is None:
            kind = self.by_type[id(cls)] = Kind(cls)
        return kind

    def forget_dead_types(self) -> None:
        """A new type can get the address of one that was freed."""
        for address in [address for address, kind in self.by_type.items() if kind.type() is None]:
            del self.by_type[address]
            self._learned_classes.discard(address)

    def learn_code(self, code: CodeType) -> None:
        identity = (code.co_filename, code.co_firstlineno, id(code))
        if identity not in self._learned:
            if len(self._learned) > 50_000:  # the program compiles code without end
                self._learned.clear()
            self._learned.add(identity)
            self.names |= names_in(code)

    def learn_class(self, cls: type) -> None:
        if id(cls) in self._learned_classes:
            return
        for base in bases_of(cls):
            if id(base) not in self._learned_classes:
                self.of_type(base)
                self._learned_classes.add(id(base))
                for member in class_namespace(base).values():
                    if type(member) is FunctionType:
                        self.learn_code(member.__code__)


def instance_dict(instance: object) -> dict[Any, Any]:
    attributes: dict[Any, Any] = _generic_dict(id(instance), None)
    return attributes


def slots_of(instance: object, kind: Kind) -> Iterator[tuple[str, Any]]:
    bases = bases_of(type(instance))
    for index, name in kind.slots:
        member = class_namespace(bases[index]).get(name)
        if type(member) is MemberDescriptorType:
            with suppress(AttributeError, TypeError):
                yield name, member.__get__(instance)


def sample_of(container: Any, base: Any, most: int) -> list[Any]:
    """Up to about `most` of a container's items, or of a dict's values, in bounded time."""
    length = base.__len__(container)
    items = dict.values(container) if base is dict else None
    if length <= most:
        return list(base.__iter__(container) if items is None else items)
    if base is list or base is tuple:
        return list(base.__getitem__(container, slice(None, None, -(-length // most))))
    if base is set or base is frozenset:
        return list(islice(base.__iter__(container), most))
    oldest = base.__iter__(container) if items is None else items
    newest = base.__reversed__(container) if items is None else reversed(items)
    return [*islice(oldest, most // 2), *islice(newest, most // 2)]


def variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    """A function's local variables.

    Before Python 3.13, reading `f_locals` leaves a copy of them in the frame, which would keep a
    tensor alive after its `del`. So they are read from the frame's memory, whose layout is fixed
    for each of those versions.
    """
    code = frame.f_code
    if not code.co_flags & 1:  # CO_OPTIMIZED, which the code of a module or class lacks
        return []
    if sys.version_info >= (3, 13):
        return [pair for pair in frame.f_locals.items() if type(pair[0]) is str]
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # an argument that is a cell has only one slot
        cells = tuple(name for name in cells if name not in code.co_varnames)
    start, offset = _first_variable(frame)
    variables, value = [], attrgetter("value")
    for index, name in enumerate((*code.co_varnames, *cells, *code.co_freevars)):
        # One chain, so that the function can't return between finding a slot and reading it.
        address = map((offset + 8 * index).__add__, map(value, [start]))
        try:
            variables.append((name, next(map(value, map(ctypes.py_object.from_address, address)))))
        except ValueError:  # the variable is unbound
            continue
    return variables


def can_read_frames() -> bool:
    """Checks the layout that `variables_of` assumes, by finding a variable of this very frame."""
    known = object()
    if sys.version_info >= (3, 13):
        return True
    if sys.version_info[:3] == (3, 11, 0):  # it lists frames whose variables are being freed
        return False
    if sys.implementation.name != "cpython" or object.__basicsize__ != 16:
        return False
    start, offset = _first_variable(sys._getframe())
    return ctypes.c_void_p.from_address(start.value + offset).value == id(known)


def _first_variable(frame: FrameType) -> tuple[Any, int]:
    """A pointer, and the offset from its value at which the frame's variables begin."""
    if sys.version_info >= (3, 11):  # PyFrameObject.f_frame, and _PyInterpreterFrame.localsplus
        return ctypes.c_void_p.from_address(id(frame) + 24), 72
    return ctypes.c_void_p(id(frame)), FrameType.__basicsize__ - 8
