"""A back end for tests: the CPU's product, and the GPU's portable kernels built for the host."""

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
    """Aligned memory for `array`, with a margin on each side."""
    memory = np.full(array.size * array.dtype.itemsize + 3 * GUARD, 0xFF, np.uint8)
    start = -memory.ctypes.data % GUARD
    return memory[start : start + len(memory) - GUARD]


class Host(GpuBackend, Cpu):
    name = "host"
    plan_dispatch = Cpu.plan_dispatch  # its atomics would count again each time a host thread starts over

    def launch(self, kernel):
        parameters = kernel.parameters
        arrays = [*parameters.operands.values(), *parameters.results.values()]
        pointers = ", ".join(f"({array.dtype.name}*)buffers[{i}]" for i, array in enumerate(arrays))
        run = build(f"""{kernel.source}
extern "C" void run(unsigned blocks, void** buffers, const jbs::Scalars* scalars) {{
  using namespace jbs;
  run_grid(blocks, {kernel.threads}, [&] {{ {kernel.name}({pointers}, *scalars); }});
}}""")

        def call(*inputs):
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

        return jax.pure_callback(call, [result.type for result in kernel.results], *parameters.operands.values())
