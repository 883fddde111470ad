"""Which frame of a native stack is its site, and whose failure counts. All stacks are made up."""

import pytest

from gpumem_exporter.analysis.native.failures import with_native_failure
from gpumem_exporter.analysis.native.follow import StackFollower
from gpumem_exporter.analysis.native.stacks import pool_of, site_of
from gpumem_exporter.model.native import Address, RawStack, Trace, Usage
from gpumem_exporter.model.pools import Frame
from gpumem_exporter.model.probe_record import FailedAllocation, Record

SITE = "/venv/lib/python3.12/site-packages"
TRACER, RUNTIME = "/probe/libgpumem-x86_64.so", f"{SITE}/nvidia/cu13/lib/libcudart.so.13"


def stack_of(*files, python=()):
    addresses = tuple(Address(file, offset) for offset, file in enumerate((TRACER, *files)))
    return RawStack(addresses, tuple(Frame(file, 7, "function") for file in python))


@pytest.mark.parametrize(
    ("files", "pool"),
    [
        ([RUNTIME, f"{SITE}/torch/lib/libc10_cuda.so"], "torch"),
        ([RUNTIME, f"{SITE}/cupy_backends/cuda/api/runtime.so", "/x/cupy/cuda/memory.so"], "cupy"),
        ([f"{SITE}/vllm/cumem_allocator.abi3.so", f"{SITE}/torch/lib/libc10_cuda.so"], "torch"),
        ([f"{SITE}/jax_plugins/xla_cuda13/xla_cuda_plugin.so"], "jax"),
        (["/lib/libcublas.so.13", f"{SITE}/jax_plugins/xla_cuda13/xla_cuda_plugin.so"], ""),
        ([RUNTIME, f"{SITE}/cupy_backends/cuda/api/runtime.so"], ""),
    ],
)
def test_a_pool_is_known_by_the_library_that_calls_cuda(files, pool):
    assert pool_of(stack_of(*files)) == pool


@pytest.mark.parametrize("skip_pools", [True, False])
def test_a_pool_is_not_counted_twice(skip_pools):
    pools_stack = stack_of(RUNTIME, "/torch/lib/libc10_cuda.so")
    follower = StackFollower(lambda usage: pools_stack if usage.has_stack else RawStack())
    for second in range(1, 10):
        usage = Usage(1, 0, "device", "", second << 24, second, has_stack=True, has_freed=False)
        follower.add(second, [usage, usage._replace(stack_id=2, has_stack=False)], skip_pools)
    [total] = follower.outstanding()
    assert (total.bytes, total.pool_bytes) == (0, 18 << 24)
    assert [found.pool for found in follower.sites({})] == ([] if skip_pools else ["torch"])


@pytest.mark.parametrize("installed_in", [SITE, "/tmp/target"])
def test_the_users_python_line_is_above_a_librarys_bindings(installed_in):
    package = f"{installed_in}/xgboost"
    python = [f"{package}/core.py", f"{package}/training.py", "/tmp/fit.py"]
    stack = stack_of(f"{package}/lib/libxgboost.so", "/usr/bin/python3.12", python=python)
    site = site_of(stack, {})
    assert (site.file, site.line) == ("/tmp/fit.py", 7)
    assert [frame.file for frame in site.stack] == [f"{package}/lib/libxgboost.so", *python]


@pytest.mark.parametrize(
    ("inner", "is_skipped"),
    [
        (Frame("/src/memory.cpp", 3, "quda::device_malloc_"), True),
        (Frame("/src/memory.cpp", 3, "Buffer::operator new[]"), True),
        (Frame("/usr/local/cuda/include/cuda_runtime.h", 3, "cudaMalloc"), True),
        (Frame("/usr/include/c++/12/bits/stl_vector.h", 3, "std::vector::resize"), True),
        (Frame("/src/solve.cpp", 3, "allocate_halo_and_exchange"), False),
    ],
)
def test_a_wrapper_or_a_header_gives_way_to_its_caller(inner, is_skipped):
    stack, outer = stack_of("/bin/solver", "/bin/solver"), Frame("/src/main.cpp", 9, "main")
    names = {stack.native[1]: [inner], stack.native[2]: [outer]}
    assert site_of(stack, names).file == (outer if is_skipped else inner).file


def test_a_stripped_program_is_named_by_where_it_parts_from_calls_that_free():
    stack = stack_of("/bin/solver", "/bin/solver", "/bin/solver")
    frees = [stack.native[1], stack.native[2], Address("/bin/solver", 99)]
    assert site_of(stack, {}, [frees])[:3] == ("/bin/solver", 0, "0x3")


def test_a_long_stack_keeps_the_call_into_each_library():
    files = [*[f"{SITE}/xgboost/libxgboost.so"] * 30, *["/usr/lib/libffi.so.8"] * 6]
    stack = stack_of(*files, python=["/tmp/fit.py"])
    names = {address: [Frame(None, None, f"f{address.offset}")] for address in stack.native}
    functions = [frame.function for frame in site_of(stack, names).stack]
    assert functions == ["f1", "f2", "f3", "f4", "f30", "f33", "f34", "f35", "f36", "function"]


NATIVE, TORCH = FailedAllocation(5, requested_bytes=1), FailedAllocation(4, "torch")


@pytest.mark.parametrize(
    ("record", "in_pool", "expected"),
    [
        (None, True, NATIVE),
        (Record(6), True, None),
        (Record(6, failure=TORCH), False, NATIVE),
        (Record(6, failure=TORCH._replace(time=5.5)), False, TORCH._replace(time=5.5)),
        (Record(6, "out_of_memory", failure=TORCH), False, TORCH),
        (Record(6, "out_of_memory", failure=FailedAllocation(5.5)), False, NATIVE),
    ],
)
def test_the_probe_speaks_for_its_pools_and_the_tracer_for_the_rest(record, in_pool, expected):
    trace = Trace(6, failure=NATIVE, failed_in_pool=in_pool)
    assert with_native_failure(record, trace).failure == expected
