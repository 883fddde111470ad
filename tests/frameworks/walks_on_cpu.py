"""Walks real PyTorch and JAX programs on the CPU, and prints what each case found as JSON."""

import copy
import json
import sys
import threading
import warnings
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import walked
from tests.support.walked import contents, retainers, walk

warnings.simplefilter("error")
MIB = 2**20
WEIGHTS = 2 * (512 * 512 + 512) * 4
calls = []  # of the program's code, which no walk may add to


def model():
    return torch.nn.Sequential(
        torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)
    )


def batch(rows=512):
    return torch.ones(rows, 512)


def steps(search=False):
    walk(search)
    for step in range(5):
        yield step
        walk(search)


def kept_graph():
    net, total = model(), 0
    for _ in steps():
        total += net(batch()).square().mean()
    return retainers()


def carried_state():
    """The last walk comes during a backward pass, when no graph can be read."""
    net, state = model(), batch()
    for _ in steps():
        state = net(state)
    state.register_hook(lambda _: walk())
    state.sum().backward(retain_graph=True)
    return retainers()


def kept_view():
    vectors = []
    for _ in steps():
        vectors.append(batch()[0])
    return retainers()


def numpy_view():
    rows = []
    for _ in steps():
        rows.append(numpy.ones((512, 512), "f4")[0])
    return retainers()


def object_column():
    column = numpy.empty(0, object)
    for _ in steps():
        column = numpy.append(column, None)  # a new array each time, as pandas.concat makes
        column[-1] = batch()
    return retainers()


class Collector:
    def __init__(self):
        self.outputs, self.chain = [], None


def inside_a_library():
    """As Lightning's Trainer holds the user's module."""
    holder = torch.utils.data.DataLoader([])
    holder._iterator = Collector()
    for _ in steps():
        holder._iterator.outputs.append(batch())
    return retainers()


def in_a_librarys_variable():
    """As Lightning's `fit(Model())`, where no variable of the user's leads to the model."""
    source = """
def fit(model, steps, batch, retainers):
    model.chain = torch.utils.data.ChainDataset([])
    for _ in steps():
        model.outputs.append(torch.utils.data.TensorDataset(batch()))
        model.chain.datasets.append(batch())
    return retainers()
"""
    library = {"torch": torch}
    exec(compile(source, str(Path(torch.__file__).parents[1] / "trainer.py"), "exec"), library)
    return library["fit"](Collector(), steps, batch, retainers)


def generator_that_runs_and_waits():
    def produce():
        kept = []
        while True:
            kept.append(batch())
            walk(False)
            yield

    stream = produce()
    for _ in steps():
        next(stream)
    return retainers()


def failure_in_building_a_model():
    result = []

    class Failing(torch.nn.Linear):
        def reset_parameters(self):
            result.append(contents(10 * MIB))

    Failing(512, 512)
    return result[0]


def kept_weights():
    net, best = model(), []
    for _ in steps():
        best.append(copy.deepcopy(net.state_dict()))
    return retainers()


def models_of_a_sweep():
    runs = []
    for _ in steps():
        runs.append(model())
    return retainers()


def hook_that_appends():
    net, outputs = model(), []
    net[1].register_forward_hook(lambda _module, _inputs, output: outputs.append(output.detach()))
    for _ in steps():
        net(batch())
    return retainers()


def hooks_never_removed():
    net = model()
    for _ in steps():
        net.register_forward_hook(lambda *_, mask=batch(): None)  # noqa: B008
    return retainers()


def concatenated():
    predictions = batch()
    for _ in steps():
        predictions = torch.cat([predictions, batch()])
    return retainers()


def jax_list():
    history, double = [], jax.jit(lambda array: array * 2, donate_argnums=0)
    for _ in steps():
        donated = jnp.ones((512, 512))
        history.append({"value": double(donated)})
    return retainers()


class Evaluator:
    def __init__(self):
        self.weights = jnp.ones((512, 512))


def jax_static_argument():
    evaluate = jax.jit(lambda evaluator, x: evaluator.weights.sum() + x, static_argnums=0)
    for _ in steps(search=True):
        evaluate(Evaluator(), 1.0)
    return retainers()


def failure_in_a_forward_pass():
    net, total, result = model(), 0, []
    optimizer, forgotten = torch.optim.AdamW(net.parameters()), batch(4096)  # noqa: F841
    for _ in steps():
        inputs = batch(64)
        net(inputs).sum().backward()
        optimizer.step()
    for _ in range(4):
        total += net(batch()).sum()
    net[2].register_forward_pre_hook(lambda *_: result.append(contents(48 * MIB)))
    inputs = batch(2048)
    net(inputs)
    return result[0]


def failure_after_unexplained_memory():
    net = model()
    walked.walk_pool(WEIGHTS + 7 * MIB)
    output = net(batch())
    output.register_hook(lambda _: walked.walk_pool(40 * MIB))  # which can't read the graph
    output.sum().backward()
    return contents(48 * MIB)


def failure_in_the_optimizer():
    net, result = model(), []
    optimizer = torch.optim.AdamW(net.parameters())
    net(batch(1)).sum().backward()
    optimizer.register_step_post_hook(lambda *_: result.append(contents(10 * MIB)))
    optimizer.step()
    return result[0]


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(function)
        return super().__torch_function__(function, types, args, kwargs)


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, dispatch_sizes_strides_policy="sizes"
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        calls.append(function)


class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        calls.append(function)
        return function(*args, **(kwargs or {}))


def noted(value):
    calls.append(noted)
    return value


def hostile():
    net = model()
    watched, wrapper = batch(1024).as_subclass(Watched), Wrapper(batch(2048))  # noqa: F841
    odd = [batch().to_sparse(), torch.ones(9, device="meta"), torch.nn.LazyLinear(4)]  # noqa: F841
    with torch.autograd.graph.saved_tensors_hooks(noted, noted):
        packed = net(batch(4096)).sum()
    recomputed = checkpoint(lambda x: net(noted(x)), batch(), use_reentrant=False).sum()
    dropped = batch()
    with Mode():
        calls.clear()
        walk(search=True)
        during_walk = len(calls)
    found, storage = retainers(), weakref.ref(dropped.untyped_storage())
    del dropped
    (packed + recomputed).backward()
    return {"calls": during_walk, "kept": storage() is not None, "retainers": found}


def beside_training():
    """Walks from another thread leave the weights exactly as they would have been."""

    def train():
        torch.manual_seed(0)
        net = model()
        optimizer = torch.optim.AdamW(net.parameters())
        for _ in range(100):
            net(torch.randn(8, 512)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            held["output"] = net(batch(8))
            cut(held["output"])
            replace(held["output"])
        return net[0].weight.sum().item()

    # Like zero_grad, these free what the walk reads, and drop the GIL meanwhile.
    def cut(tensor):
        tensor.detach_()

    def replace(tensor):
        tensor.data = batch(8)

    def keep_walking():
        while not done.wait(0.0005):
            walk()

    held = {}
    alone, done, thread = train(), threading.Event(), threading.Thread(target=keep_walking)
    thread.start()
    beside = train()
    done.set()
    thread.join()
    return {"same": alone == beside, "walks": walked._walker.count}


results = {}
for name in sys.argv[1:]:
    walked._walker = walked.walker.Walker()
    results[name] = json.dumps(globals()[name]())
print(json.dumps(results))
