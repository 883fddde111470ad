import collections
import functools
import sys
import types

import workload

calls = []


def spying(*names):
    """Methods that note each call, and then do what the base class does."""

    def spy(name):
        def method(self, *arguments):
            calls.append(name)
            base = next(each for each in type.mro(type(self))[1:] if name in vars(each))
            return getattr(base, name)(self, *arguments)

        return method

    return {name: spy(name) for name in names}


EVERYWHERE = ("__getattribute__", "__repr__", "__eq__", "__hash__", "__sizeof__", "__dir__")
Meta = type("Meta", (type,), spying(*EVERYWHERE, "__instancecheck__", "__subclasscheck__"))
TRAPS = {
    name: property(lambda _, name=name: calls.append(name))
    for name in ("__class__", "__dict__", "shape", "nbytes", "data", "_as_parameter_")
}
Plain = Meta("Plain", (), {**spying(*EVERYWHERE), **TRAPS, "__bool__": calls.append})
Slotted = Meta("Slotted", (), {**spying(*EVERYWHERE), "__slots__": ("kept", "unset")})
kept = [Plain(), Slotted(), Plain, {Plain(): bytearray(2**20)}, functools.partial(print, Plain())]
kept[1].kept = Plain()
for base in (list, tuple, set, dict, collections.deque, collections.OrderedDict):
    Container = Meta("Container", (base,), spying("__getattribute__", "__len__", "__iter__"))
    kept.append(Container({number: Plain() for number in range(3000)}))
Text = type("Text", (str,), spying("__hash__", "__eq__", "__len__", "__format__", "__str__"))
holder = types.SimpleNamespace()
vars(holder)[Text("name")] = Text("x" * 5000)
lazy = sys.modules["lazy"] = type("Lazy", (types.ModuleType,), spying("__getattribute__"))("lazy")
pending = (calls.append("generator") for _ in range(3))
garbage = Plain()
garbage.me = garbage
del garbage

calls.clear()
for _ in workload.walks(4):
    pass
print(calls)
del sys.modules["lazy"]
