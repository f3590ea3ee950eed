"""Defines a back end for tests, which has the CPU's matmul and the GPU's portable kernels built for the host."""

import ctypes
import functools
import os
import subprocess
import tempfile

import jax
import numpy as np

from jax_blockscale.backends.cpu.backend import Cpu
from jax_blockscale.backends.gpu.backend import GpuBackend
from support.paths import KERNELS, SIMULATORS

GUARD = 64


@functools.cache
def build(text):
    includes = [f"-I{SIMULATORS / 'host'}", f"-I{KERNELS}"]
    options = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w", "-xc++", "-"]
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("CXX", "c++"), *includes, *options, "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=text.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").run


def poisoned(array):
    """Returns aligned memory for `array`, filled with 0xFF, with a guard on each side."""
    memory = np.full(array.size * array.dtype.itemsize + 3 * GUARD, 0xFF, np.uint8)
    start = -memory.ctypes.data % GUARD
    return memory[start : start + len(memory) - GUARD]


def pointer_arguments(kernel):
    """Returns the C++ arguments that pass `void** buffers` to a kernel."""
    arrays = [*kernel.parameters.operands.values(), *kernel.results]
    return [f"({array.dtype.name}*)buffers[{i}]" for i, array in enumerate(arrays)]


def run_guarded(kernel, run, inputs):
    """Calls `run(blocks, buffers, scalars)` and returns the kernel's results. It must write nothing outside them."""
    parameters = kernel.parameters
    arrays = [*parameters.operands.values(), *kernel.results]
    memory = [poisoned(array) for array in arrays]
    views = [m[GUARD:-GUARD].view(a.dtype).reshape(a.shape) for m, a in zip(memory, arrays, strict=True)]
    for view, values in zip(views, inputs, strict=False):
        view[...] = np.asarray(values)
    for operand, result in parameters.aliases.items():
        views[len(inputs) + result][...] = views[operand]
    buffers = (ctypes.c_void_p * len(views))(*(view.ctypes.data for view in views))
    run(kernel.blocks, buffers, (ctypes.c_int32 * len(parameters.words))(*parameters.words))
    assert all((m[:GUARD] == 0xFF).all() and (m[-GUARD:] == 0xFF).all() for m in memory)
    return views[len(inputs) :]


class Host(GpuBackend, Cpu):
    name = "host"
    plan_dispatch = Cpu.plan_dispatch  # the GPU kernel's atomics would count again each time a host thread starts over

    def launch(self, kernel):
        run = build(f"""{kernel.source}
extern "C" void run(unsigned blocks, void** buffers, const jbs::Scalars* scalars) {{
  using namespace jbs;
  run_grid(blocks, {kernel.threads}, [&] {{ {kernel.name}({", ".join(pointer_arguments(kernel))}, *scalars); }});
}}""")
        types, operands = [result.type for result in kernel.results], kernel.parameters.operands.values()
        return jax.pure_callback(lambda *inputs: run_guarded(kernel, run, inputs), types, *operands)
