"""Follows references from a set of variables to arrays, breadth first, until a deadline.

Each object and each allocation belongs to the first path that reaches it. A large container is
sampled, and each sampled item has the weight of those that it stands for.
"""

from __future__ import annotations

import gc
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import islice
from operator import itemgetter
from time import monotonic
from types import CoroutineType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

from .arrays import HOST, READERS, Buffer, Place
from .graphs import Graphs
from .objects import Kind, Kinds, class_namespace, instance_dict, sample_of, slots_of, variables_of
from .paths import ANY_NAME, ITEMS, Held, Path, Scope, Tree
from .pause import OvertakenError, Turn, let_go
from .sites import USERS, origin

_MOST_ITEMS, _FEWEST_ITEMS = 1024, 8  # that are read of one container
_BULK = 256  # objects on one path, after which the rest wait until other paths have had a turn
_LONG_TEXT = 4096
_MEETINGS_OF_SHARED = 4  # what a sample meets this often, all its items share
_OBJECT_BYTES = 40  # a typical small object, with the pointer to it
_MODEL_TABLES = ("_modules", "_parameters", "_buffers")
# JAX's arrays are all of one type, so only names and the classes around them tell their part.
_PART_OF_NAME = {"params": "parameters", "grads": "gradients", "opt_state": "optimizer"}

_Entry = tuple[Any, Kind, Path, float]  # an object, and its weight


def _referents(tensor: Any, turn: Turn) -> Any:
    return turn.read(gc.get_referents, tensor)


class Walk:
    def __init__(self, kinds: Kinds, deadline: float) -> None:
        self.kinds, self.deadline, self.tree = kinds, deadline, Tree()
        self.stopped_short = self.has_all_roots = False
        self.reads_gradients = self.reads_graphs = True  # unless another thread may free them
        self.turn = Turn()  # those two hold only while it lasts
        self.limit_autograd: Callable[[Walk], None] = lambda _: None  # decides them anew
        self.seen: dict[int, Any] = {}
        self.functions: set[tuple[str, str]] = set()  # whose variables were read: file and name
        self.names_in_hooks: set[str] = set()
        self.found: Counter[Place] = Counter()
        self.sizes: Counter[tuple[Place, int]] = Counter()  # how many allocations have each size
        self.trainable: Counter[Place] = Counter()
        self.parameter_types: Counter[str] = Counter()
        self.optimizer, self.threads = "", 1
        self.graphs = Graphs()
        self._owners: dict[object, tuple[Path, Held]] = {}
        self._meetings: Counter[object] = Counter()  # with sampled objects and allocations
        self._weights: dict[object, float] = {}  # of sampled allocations
        self._readers: dict[str, Any] = {}
        self._queue: deque[_Entry] = deque()
        self._bulk: deque[_Entry] = deque()
        self._optimizers: deque[_Entry] = deque()
        self._graph_queue: deque[tuple[Any, Path, float]] = deque()
        self._wrappers: dict[int, Any] = {}  # what PyTorch made for us: kept, so `id` is unique
        self._expanders: dict[str, Callable[[Any, Kind, Path, float], None]] = {
            **dict.fromkeys(READERS, self._array),
            **dict.fromkeys(("instance", "model"), self._instance),
            "optimizer": self._optimizer,
            "container": self._container,
            "class": self._class,
            "function": self._function,
            "generator": self._generator,
            "frame": self._frame,
            "traceback": self._traceback,
            "cache": self._cache,
            "jitted": self._jitted,
            "cuda_graph": self._cuda_graph,
        }

    def close(self) -> None:
        """Drops every reference to the program. Call it before the pause ends."""
        for holder in (
            self._queue,
            self._bulk,
            self._optimizers,
            self._graph_queue,
            self._expanders,
        ):
            holder.clear()
        objects = list(self.seen.values())
        self.seen.clear()
        let_go(objects)
        self._readers.clear()
        self._wrappers.clear()

    def is_late(self) -> bool:
        if monotonic() > self.deadline:
            self.stopped_short = True
            return True
        return False

    def leads_anywhere(self, value: Any) -> bool:
        """A quick test that spares most of a module's names a path of their own."""
        category = self.kinds.of_type(type(value)).category
        if category == "function":
            if origin(value.__code__.co_filename) != USERS:
                return value.__closure__ is not None
            self.kinds.learn_code(value.__code__)
            defaults = value.__defaults__, value.__kwdefaults__
            has_defaults = defaults[0] is not None or defaults[1] is not None
            return bool(value.__closure__ or has_defaults or dict.__len__(value.__dict__))
        return category != "atom" and id(value) not in self.seen

    def add(self, value: Any, parent: Path, label: str = "", weight: float = 1) -> None:
        """Queues an object that `parent` reaches by `label`."""
        kind = self.kinds.by_type.get(id(type(value))) or self.kinds.of_type(type(value))
        category = kind.category
        if category == "atom":
            return
        if category == "container":
            if not kind.base.__len__(value) and (not kind.is_users or not kind.has_dict):
                return
        elif category == "text":
            if (size := kind.base.__len__(value)) >= _LONG_TEXT:
                path, text = self.tree.step(parent, label), Buffer(id(value), HOST, size, size, ())
                self._count(text, path, weight, path.reason, "other")
            return
        elif category == "function" and not self.leads_anywhere(value):
            return
        if id(value) in self.seen:
            if weight > 1:
                self._meetings[id(value)] += 1
            return
        self.seen[id(value)] = value
        path = parent.children.get(label) or self.tree.step(parent, label)
        if path.through_library and kind.is_users and category in ("instance", "model"):
            path = self._by_class(kind, path)
        path.visits += 1
        if category == "optimizer":  # after the model, which is the parameters' better name
            self._optimizers.append((value, kind, path, weight))
        else:
            queue = self._queue if path.visits <= _BULK else self._bulk
            queue.append((value, kind, path, weight))

    def _by_class(self, kind: Kind, path: Path) -> Path:
        """The user's object says more by its class than by a path through a library's insides.

        A path with a container stays, since that may be what grows.
        """
        if path.reason != "reference" or "*" in path.key()[0]:
            return path
        return self.root(f"<{kind.name}>", path.scope, path.part)

    def follow(self, share_of_time: float = 1) -> None:
        """Follows what is queued. What does not fit in that share of the time left, waits."""
        now = monotonic()
        until = now + (self.deadline - now) * share_of_time
        while (self._queue or self._optimizers) and monotonic() < until:
            self._expand(*(self._queue or self._optimizers).popleft())
        self._bulk += self._queue
        self._queue.clear()

    def finish(self) -> None:
        """Follows all that has waited. Graphs come late, so that variables own what they share."""
        while self._queue or self._optimizers or self._bulk or self._graph_queue:
            if self.is_late():
                self._give_up()
            elif self._graph_queue and not (self._queue or self._optimizers):
                self._graph(*self._graph_queue.popleft())
            else:
                self._expand(*(self._queue or self._optimizers or self._bulk).popleft())

    def _give_up(self) -> None:
        for queue in (self._queue, self._optimizers, self._bulk, self._graph_queue):
            for path in set(map(itemgetter(-2), queue)):
                path.leave_unfinished()
            queue.clear()

    def _expand(self, value: Any, kind: Kind, path: Path, weight: float) -> None:
        if weight > 1 and self._meetings[id(value)] >= _MEETINGS_OF_SHARED:
            weight = 1
        try:
            self._expanders[kind.category](value, kind, path, weight)
        except Exception:  # such as a tensor with no storage
            return

    def add_variables(self, frame: FrameType, in_step: bool = False, part: str = "other") -> None:
        """Makes each of the frame's variables the start of a path."""
        code = frame.f_code
        is_users = origin(code.co_filename) == USERS
        if is_users:
            self.kinds.learn_code(code)
        self.functions.add((code.co_filename, code.co_name))
        scope = Scope(code.co_filename, code.co_name, not is_users, in_step=in_step)
        for name, value in variables_of(frame):
            if self.leads_anywhere(value):
                self.add(value, self.root(name, scope, part))

    def root(self, name: str, scope: Scope, part: str = "other") -> Path:
        path = self.tree.root(name, scope)
        path.part = part
        return path

    def _label(self, name: object) -> str:
        return f".{name}" if type(name) is str and name in self.kinds.names else ANY_NAME

    def _attributes(
        self, pairs: Iterable[tuple[Any, Any]], path: Path, weight: float, of_library: bool = False
    ) -> None:
        for name, value in islice(pairs, _MOST_ITEMS):
            kind = self.kinds.by_type.get(id(type(value)))
            if kind is None or kind.category != "atom":
                label = self._label(name)
                if label == ANY_NAME and self.leads_anywhere(value):
                    self.tree.step(path, label).items += weight
                elif of_library and label[1] == "_":
                    self.tree.step(path, label).through_library = True
                self.add(value, path, label, weight)

    def _instance(self, instance: Any, kind: Kind, path: Path, weight: float) -> None:
        if kind.is_opaque and not path.opaque_item:
            path.opaque_item = kind.name
        if kind.is_users:
            path.is_users_object = True
        named: list[Any] = [type(instance)]
        if kind.has_dict:
            attributes = instance_dict(instance)
            self.kinds.learn_class(type(instance))
            if kind.category == "model":
                self._model(attributes, path, weight)
            elif id(attributes) not in self.seen:
                self._attributes(dict.items(attributes), path, weight, kind.is_opaque)
            self.seen[id(attributes)] = attributes
            if kind.has_native_fields:
                named += [attributes, *islice(dict.values(attributes), _MOST_ITEMS)]
        for name, value in slots_of(instance, kind) if kind.slots else ():
            named.append(value)
            self.add(value, path, f".{name}", weight)
        if kind.has_native_fields and kind.category != "container":
            known = set(map(id, named))
            for value in islice(gc.get_referents(instance), _MOST_ITEMS):
                if id(value) not in known:
                    self.add(value, path, "", weight)
        if path.in_bulk:
            self._count_objects(path, 4 * weight)

    def _model(self, attributes: dict[Any, Any], path: Path, weight: float) -> None:
        """PyTorch keeps a module's attributes in tables, which the user's code never names."""
        others = []
        for name, value in islice(dict.items(attributes), _MOST_ITEMS):
            is_table = type(value) is dict or type(value) is OrderedDict
            if is_table and not value:
                continue
            if not is_table or type(name) is not str:
                others.append((name, value))
            elif name in _MODEL_TABLES:
                for key, member in islice(dict.items(value), _MOST_ITEMS):
                    label = self._label(key)
                    is_numbered = label == ANY_NAME and name == "_modules"
                    step = self.tree.step(path, ITEMS if is_numbered else label)
                    step.items += weight if label == ANY_NAME else 0
                    if name != "_modules":
                        step.part = "parameters"
                    self.add(member, step, "", weight)
            else:
                if name.endswith("_hooks"):
                    self._note_hooks(value, self.tree.step(path, self._label(name)))
                others.append((name, value))
        self._attributes(others, path, weight)

    def _note_hooks(self, hooks: dict[Any, Any], path: Path) -> None:
        self.tree.step(path.because("hook"), ITEMS).opaque_item = "hook"
        for hook in islice(dict.values(hooks), _FEWEST_ITEMS):
            function = hook.__func__ if type(hook) is MethodType else hook
            if type(function) is FunctionType and origin(function.__code__.co_filename) == USERS:
                self.names_in_hooks.update(function.__code__.co_names)
                self.names_in_hooks.update(function.__code__.co_freevars)

    def _optimizer(self, optimizer: Any, kind: Kind, path: Path, weight: float) -> None:
        self.optimizer = kind.name  # a wrapper comes before the one that it wraps
        self.tree.step(path, ".state").part = "optimizer"
        self._instance(optimizer, kind, path, weight)

    def _container(self, container: Any, kind: Kind, path: Path, weight: float) -> None:
        if kind.package == "optax":
            self.tree.step(path, ITEMS).part = "optimizer"
        sample = sample_of(container, kind.base, self._room_at(path))
        self._items(container, kind, kind.base.__len__(container), sample, path, weight)
        if kind.has_dict and type(container) is not OrderedDict:
            self._instance(container, kind, path, weight)

    def _room_at(self, path: Path) -> int:
        """How many items to read of the next container on this path."""
        step = path.children.get(ITEMS)
        return max(_FEWEST_ITEMS, _MOST_ITEMS - step.visits) if step else _MOST_ITEMS

    def _items(
        self, container: Any, kind: Kind, length: int, items: list[Any], path: Path, weight: float
    ) -> None:
        """Follows `items`, a sample of the container's `length`."""
        if not items:
            return
        base, step = kind.base, self.tree.step(path, ITEMS)
        if not step.container:
            step.container, step.item = kind.name, self.kinds.of_type(type(items[-1])).name
            step.capacity = vars(deque)["maxlen"].__get__(container) if base is deque else None
            step.identity = (id(container), id(items[0]))
            step.fingerprint = sum(map(id, items))
        step.items += length * weight
        step.in_bulk |= length >= _BULK
        if step.in_bulk:
            self._count_objects(step, length * weight)
        each = weight * length / len(items)
        for item in items:
            self.add(item, step, "", each)
        for key in islice(dict.keys(container), len(items)) if base is dict else ():
            if type(key) is not str:
                self.add(key, step, "", each)

    def _cache(self, cache: Any, kind: Kind, path: Path, weight: float) -> None:
        _, _, capacity, length = kind.base.cache_info(cache)
        attributes = instance_dict(cache)
        wrapped = dict.get(attributes, "__wrapped__")
        self.add(wrapped, path, "", weight)
        if length:
            step = self.tree.step(path, ITEMS).because("cache")
            step.container, step.capacity = "lru_cache", capacity
            step.items += length * weight
            if capacity is None or length < 100 * _MOST_ITEMS:  # a bounded one lists every entry
                contents = [each for each in gc.get_referents(cache) if each is not attributes]
                sample = sample_of(contents, list, _MOST_ITEMS - 1)
                for value in sample:
                    self.add(value, step, "", weight * len(contents) / len(sample))

    def _class(self, cls: Any, kind: Kind, path: Path, weight: float) -> None:
        searching = path.scope.source == "library" and not path.depth
        if searching or self.kinds.of_type(cls).is_users:
            self.kinds.learn_class(cls)
            members = class_namespace(cls).items()
            own = [pair for pair in members if type(pair[0]) is str and pair[0][:2] != "__"]
            self._attributes(own, path, weight)

    def _function(self, function: Any, kind: Kind, path: Path, weight: float) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            for value in gc.get_referents(cell):
                self.add(value, path, f".<closure>.{name}", weight)
        if origin(function.__code__.co_filename) == USERS:
            self.add(function.__defaults__, path, ".__defaults__", weight)
            self.add(function.__kwdefaults__, path, ".__kwdefaults__", weight)
            self._attributes(dict.items(function.__dict__), path, weight)

    def _generator(self, generator: Any, kind: Kind, path: Path, weight: float) -> None:
        name = {GeneratorType: "gi_frame", CoroutineType: "cr_frame"}.get(kind.base, "ag_frame")
        frame = getattr(generator, name)
        if frame is None:
            return
        is_running, self.seen[id(frame)] = id(frame) in self.seen, frame
        # The user's code has the same paths whether it is running or waiting.
        is_users = origin(frame.f_code.co_filename) == USERS
        if is_users and (kind.base is CoroutineType or path.scope.in_library):
            if not is_running:
                self.add_variables(frame)
        elif is_users or not is_running:
            self._locals(frame, path, weight)
        # Among these is what it awaits or loops over.
        for value in () if is_running else gc.get_referents(generator):
            if type(value) is not dict:
                self.add(value, path, "", min(weight, 1))

    def _locals(self, frame: FrameType, path: Path, weight: float) -> None:
        for name, value in variables_of(frame):
            self.add(value, path, f".<locals>.{name}", weight)

    def _frame(self, frame: Any, kind: Kind, path: Path, weight: float) -> None:
        self._locals(frame, path, weight)
        self.add(frame.f_back, path, "", weight)

    def _traceback(self, trace: Any, kind: Kind, path: Path, weight: float) -> None:
        step = self.tree.step(path, ".__traceback__").because("traceback")
        self.add(trace.tb_frame, step, "", weight)
        self.add(trace.tb_next, step, "", weight)

    def _cuda_graph(self, graph: Any, kind: Kind, path: Path, weight: float) -> None:
        path.cuda_graphs += weight
        self._instance(graph, kind, path, weight)

    def _jitted(self, function: Any, kind: Kind, path: Path, weight: float) -> None:
        """JAX keeps each compilation's static arguments and constants, out of Python's sight."""
        if (compilations := kind.base._cache_size(function)) > 1:
            step = self.tree.step(path, ".<compilation cache>").because("native")
            step.container, step.opaque_item = "compilation cache", "compilation"
            step.items += compilations * weight
        self.add(dict.get(instance_dict(function), "__wrapped__"), path, "", weight)

    def _reader(self, kind: Kind) -> Any:
        if kind.category not in self._readers:
            self._readers[kind.category] = READERS[kind.category](kind.base)
        return self._readers[kind.category]

    def _array(self, array: Any, kind: Kind, path: Path, weight: float) -> None:
        reader, part, node, gradient = self._reader(kind), path.part, None, None
        needs_gradient = kind.category == "torch" and reader.requires_grad(array)
        if needs_gradient:
            node = self._from_autograd(reader.graph_of, array, path)
            gradient = self._from_autograd(reader.gradient_of, array, path, is_gradient=True)
            if node is None and not self.reads_gradients:
                path.leave_unfinished()
        if kind.is_parameter:
            part = "parameters"
        elif node is not None or (needs_gradient and not reader.is_leaf(array)):
            part = "activations"
        elif kind.category == "jax" and part == "other":
            names = path.key()[0].replace("[", ".").split(".")
            part = next(filter(None, map(_PART_OF_NAME.get, reversed(names))), part)
        for buffer in () if kind.is_wrapper else reader.buffers(array):
            is_new = self._count(buffer, path, weight, path.reason, part)
            if part == "parameters":
                if is_new and kind.category == "torch":
                    self.parameter_types[str(reader.dtype(array))] += buffer.size
                if needs_gradient or kind.category == "jax":
                    self.trainable[buffer.place] += int(buffer.viewed * weight)
            elif not needs_gradient and buffer.viewed > path.shape_bytes:
                path.shape, path.shape_bytes = buffer.shape, buffer.viewed
        if gradient is not None:
            self._made_by_torch(gradient, self.tree.step(path, ".grad"), weight, "", "gradients")
        if node is not None:
            self._graph_queue.append((node, path, weight))
            self._wrappers[id(node)] = node
        if kind.category == "numpy":
            length, sample = reader.objects(array, self._room_at(path))
            self._items(array, kind, length, sample, path, weight)
        elif kind.is_wrapper:
            path.part = part
            self._instance(array, kind, path, weight)
        elif kind.category == "torch":  # asking for its `__dict__` would give it one
            if needs_gradient:
                self._attachments(self._from_autograd(_referents, array, path) or (), path, weight)
            else:
                self._attachments(gc.get_referents(array), path, weight)

    def _from_autograd(
        self, read: Callable[[Any, Turn], Any], value: Any, path: Path, is_gradient: bool = False
    ) -> Any:
        """Reads what another thread could be freeing, or returns None if one may be."""
        while self.reads_gradients if is_gradient else self.reads_graphs:
            try:
                return read(value, self.turn)
            except OvertakenError:
                if self.is_late():
                    self.reads_gradients = self.reads_graphs = False
                else:
                    self.turn.begin()
                    self.limit_autograd(self)
        if not is_gradient:
            path.leave_unfinished()
        return None

    def _attachments(self, extras: Iterable[Any], path: Path, weight: float) -> None:
        for extra in extras:
            if type(extra) is dict:
                self._attributes(dict.items(extra), path, weight)
            elif type(extra) is OrderedDict and extra:
                self._note_hooks(extra, self.tree.step(path, "._backward_hooks"))
                self.add(extra, path, "._backward_hooks", weight)

    def _made_by_torch(self, value: Any, path: Path, weight: float, reason: str, part: str) -> None:
        """Counts a gradient or a saved tensor, for which there may have been no Python object."""
        kind = self.kinds.of_type(type(value))
        self._wrappers[id(value)] = value
        if kind.category == "torch" and not kind.is_wrapper:
            for buffer in self._reader(kind).buffers(value):
                self._count(buffer, path, weight, reason or path.reason, part)
        elif kind.category != "atom":
            step = self.tree.step(path, ".grad_fn") if reason else path
            step.reason, step.part = reason or step.reason, part
            self.add(value, step, "", weight)

    def _graph(self, first: Any, path: Path, weight: float) -> None:
        reader, nodes = self._readers["torch"], [first]
        reason = path.reason if path.reason != "reference" else "autograd_graph"
        while nodes and not self.is_late():
            node = nodes.pop()
            if not self.graphs.claim(id(node), path):
                continue
            self._wrappers[id(node)] = node
            if not reader.can_size_graphs:
                path.graph_nodes += weight
            try:
                if not (contents := self._from_autograd(reader.contents_of_node, node, path)):
                    return
                following, saved = contents
                nodes += following
                if not following:
                    self.graphs.ends.add(id(node))
                if self.kinds.of_type(type(node)).has_dict:  # the ctx of a custom Function
                    saved += islice(dict.values(instance_dict(node)), _MOST_ITEMS)
                for value in saved:
                    self._made_by_torch(value, path, weight, reason, "activations")
            except Exception:
                continue
        if nodes:
            path.leave_unfinished()

    def _count(self, buffer: Buffer, path: Path, weight: float, reason: str, part: str) -> bool:
        """Returns whether the allocation is new to this walk."""
        identity, place, size, viewed, _ = buffer
        if identity in self._owners:
            held = self._owners[identity][1]
            held.viewed += min(viewed, size) * weight
            self._meetings[identity] += identity in self._weights
            if self._meetings[identity] >= _MEETINGS_OF_SHARED and identity in self._weights:
                surplus = self._weights.pop(identity) - 1  # it stands for no others after all
                held.count, held.bytes = held.count - surplus, held.bytes - surplus * size
                self.found[place] -= int(surplus * size)
            return False
        held = self.tree.hold(path, place, reason, part)
        self._owners[identity] = (path, held)
        held.add(weight, size * weight, min(viewed, size) * weight)
        self.found[place] += int(size * weight)
        self.sizes[place, size] += round(weight)
        if weight > 1:
            self._weights[identity], path.estimated = weight, True
        return True

    def _count_objects(self, path: Path, count: float) -> None:
        """Ordinary objects matter for host memory only by the thousand, so an estimate does."""
        size = count * _OBJECT_BYTES
        self.tree.hold(path, HOST, path.reason, "other").add(0, size, size)
        path.estimated = True

    def mark_fed_to_model(self, arguments: Iterable[Any]) -> None:
        for value in arguments:
            kind = self.kinds.of_type(type(value))
            is_tensor = kind.category == "torch" and not kind.is_wrapper
            for buffer in self._reader(kind).buffers(value) if is_tensor else ():
                if buffer.identity in self._owners:
                    owner = self._owners[buffer.identity][0]
                    owner.fed_to_model = True
                    self.graphs.in_flight.add(owner)
