"""Finds the memory behind an array of PyTorch, JAX, CuPy or NumPy. No value is read.

Every attribute is read through the descriptor of the framework's native class, so that neither a
subclass's properties nor its `__getattribute__` run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from types import GetSetDescriptorType
from typing import Any, NamedTuple

from .interpreter import namespace_of
from .objects import bases_of, class_namespace
from .pause import Turn

Place = tuple[str, int]  # a framework and its device
HOST: Place = ("host", 0)
_SMALLEST_BLOCK = 512  # of PyTorch's allocator


class Buffer(NamedTuple):
    identity: object  # the same for all the views of one allocation
    place: Place
    size: int
    viewed: int  # the bytes that this array covers
    shape: tuple[int, ...]


def _getter(cls: type, name: str) -> Callable[[Any], Any]:
    getter: Callable[[Any], Any] = class_namespace(cls)[name].__get__
    return getter


def without_torch_function() -> AbstractContextManager[Any]:
    """Keeps `__torch_function__`, of subclasses and of modes, from running on this thread."""
    switch = namespace_of(sys.modules.get("torch._C")).get("DisableTorchFunction", nullcontext)
    context: AbstractContextManager[Any] = switch()
    return context


class TorchArrays:
    def __init__(self, base: Any) -> None:
        native = namespace_of(sys.modules["torch._C"])
        self._is_cuda, self._is_cpu = _getter(base, "is_cuda"), _getter(base, "is_cpu")
        self._device, self._layout = _getter(base, "device"), _getter(base, "layout")
        self._nbytes, self._shape = _getter(base, "nbytes"), _getter(base, "shape")
        self._base, self._grad_fn = _getter(base, "_base"), _getter(base, "grad_fn")
        self.requires_grad, self.dtype = _getter(base, "requires_grad"), _getter(base, "dtype")
        self._grad, self._storage = _getter(base, "grad"), base.untyped_storage
        self._is_leaf = _getter(base, "is_leaf")
        self._strided = namespace_of(sys.modules["torch"])["strided"]
        self._storage_size = native["StorageBase"].nbytes
        self._storage_identity = _getter(native["StorageBase"], "_cdata")
        # Unlike `_saved_*`, this runs no saved-tensor hook. Older versions lack it.
        self._saved_data = class_namespace(native["_autograd"].SavedTensor).get("data")
        self.can_size_graphs = self._saved_data is not None
        self._node_getters: dict[int, tuple[Any, list[Any]]] = {}

    def buffers(self, tensor: Any) -> list[Buffer]:
        on_gpu = self._is_cuda(tensor)
        if not (on_gpu or self._is_cpu(tensor)) or self._layout(tensor) is not self._strided:
            return []
        storage = self._storage(tensor)
        size, viewed, place = self._storage_size(storage), self._nbytes(tensor), HOST
        if on_gpu:
            padding = -size % _SMALLEST_BLOCK
            size, viewed = size + padding, viewed + padding
            place = ("torch", self._device(tensor).index)
        identity = self._storage_identity(storage)
        return [Buffer(identity, place, size, viewed, tuple(self._shape(tensor)))]

    def graph_of(self, tensor: Any, turn: Turn) -> Any:
        base = self._base(tensor)  # asking a view for its own node can rebuild that node
        return turn.read(self._grad_fn, tensor if base is None else base)

    def is_leaf(self, tensor: Any) -> bool:
        """It only tests a pointer, so it is safe while another thread frees the graph."""
        return self._base(tensor) is None and bool(self._is_leaf(tensor))

    def gradient_of(self, tensor: Any, turn: Turn) -> Any:
        """PyTorch warns if any tensor but a leaf is asked."""
        return turn.read(self._grad, tensor) if self.is_leaf(tensor) else None

    def contents_of_node(self, node: Any, turn: Turn) -> tuple[list[Any], list[Any]]:
        """The nodes that follow it, and what it saved: tensors, or whatever a hook packed."""
        if id(type(node)) not in self._node_getters:
            native = {
                name: member.__get__
                for base in bases_of(type(node))
                for name, member in class_namespace(base).items()
                if type(member) is GetSetDescriptorType
            }
            saved = [getter for name, getter in native.items() if name.startswith("_raw_saved_")]
            self._node_getters[id(type(node))] = (native["next_functions"], saved)
        following, getters = self._node_getters[id(type(node))]
        nodes = [each for each, _ in turn.read(following, node) if each is not None]
        return nodes, list(self._saved(node, getters, turn)) if self._saved_data else []

    def _saved(self, node: Any, getters: list[Any], turn: Turn) -> Iterator[Any]:
        for getter in getters:
            with suppress(RuntimeError):  # a backward pass has freed them
                saved = turn.read(getter, node)
                for each in saved if type(saved) is tuple else (saved,):
                    if each is not None:
                        yield turn.read(self._saved_data.__get__, each)


def jax_place(device: Any) -> Place:
    if device.platform != "gpu":
        return HOST
    return ("jax", getattr(device, "local_hardware_id", device.id) or 0)


class JaxArrays:
    def __init__(self, base: Any) -> None:
        self._type, self._sharding = _getter(base, "aval"), _getter(base, "_sharding")
        self._is_deleted = base.is_deleted

    def buffers(self, array: Any) -> list[Buffer]:
        if self._is_deleted(array):  # as a donated argument is
            return []
        array_type, sharding = self._type(array), self._sharding(array)
        size = array_type.dtype.itemsize
        for length in sharding.shard_shape(array_type.shape):
            size *= length
        return [
            Buffer((id(array), device.id), jax_place(device), size, size, array_type.shape)
            for device in sharding.addressable_devices
        ]


class CupyArrays:
    def __init__(self, base: Any) -> None:
        native = namespace_of(sys.modules["cupy.cuda.memory"])
        self._pointer, self._memory = _getter(base, "data"), _getter(native["MemoryPointer"], "mem")
        self._nbytes, self._shape = _getter(base, "nbytes"), _getter(base, "shape")
        self._facts = [_getter(native["BaseMemory"], name) for name in ("ptr", "size", "device_id")]
        self._borrowed = native["UnownedMemory"]

    def buffers(self, array: Any) -> list[Buffer]:
        memory = self._memory(self._pointer(array))
        if type(memory) is self._borrowed:
            return []
        address, size, device = (fact(memory) for fact in self._facts)
        return [Buffer(address, ("cupy", device), size, self._nbytes(array), self._shape(array))]


class NumpyArrays:
    def __init__(self, base: Any) -> None:
        self._class, self._base = base, _getter(base, "base")
        self._nbytes, self._shape = _getter(base, "nbytes"), _getter(base, "shape")

    def buffers(self, array: Any) -> list[Buffer]:
        owner = array
        while issubclass(type(base := self._base(owner)), self._class):
            owner = base
        if type(base) is namespace_of(sys.modules.get("mmap")).get("mmap"):
            return []  # a file's pages, which the kernel can drop
        size, viewed = self._nbytes(owner), self._nbytes(array)
        return [Buffer(id(owner), HOST, size, viewed, self._shape(array))]

    def objects(self, array: Any, most: int) -> tuple[int, list[Any]]:
        """The length and a sample of an array of Python objects, such as a pandas column.

        A subclass is left out, since a slice of it would run its `__array_finalize__`.
        """
        if type(array) is not self._class or array.dtype.char != "O" or not array.size:
            return 0, []
        return array.size, array.flat[:: -(-array.size // most)].tolist()


READERS = {"torch": TorchArrays, "jax": JaxArrays, "cupy": CupyArrays, "numpy": NumpyArrays}
