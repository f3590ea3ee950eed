"""The `sm100` kernels on this folder's simulator: on Hopper, or with their threads as coroutines on a CPU."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest

from jax_blockscale.backends import native, registry
from jax_blockscale.backends.cpu.backend import Cpu
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm100.backend import Sm100
from jax_blockscale.backends.gpu.kernel import Result
from jax_blockscale.backends.gpu.launch import CompiledKernel, custom_call
from simulators.host.backend import GUARD, Host, poisoned
from support.paths import KERNELS, SIMULATORS

FOLDER = SIMULATORS / "sm100"


class Simulated(Sm100):
    """A B200 of six SMs, so that small products have several tiles for each. `faults` are edits to its headers."""

    nominal_gpu = dataclasses.replace(Sm100.nominal_gpu, multiprocessors=6)
    machine: str
    stand_ins = (("sm100/instructions.cuh", FOLDER / "instructions.cuh"),)
    edits = ()

    def __init__(self, *faults):
        self.edits = (*self.edits, *faults)

    def unavailable(self, assume_hardware):
        return None

    def source(self, kernel):
        """One text, with every header in it."""
        stand_ins, seen = dict(self.stand_ins), set()

        def expand(text, folder):
            def include(match):
                places = stand_ins.get(match[1]), folder / match[1], KERNELS / match[1]
                path = next(place for place in places if place and place.exists()).resolve()
                if path in seen:
                    return ""
                seen.add(path)
                header = path.read_text().replace("#pragma once", "")
                for _, old, new in (edit for edit in self.edits if edit[0] == match[1]):
                    assert header.count(old) == 1, f"{match[1]} no longer has {old!r} once"
                    header = header.replace(old, new)
                return expand(header, path.parent)

            return re.sub(r'#include "(.*)"', include, text)

        return expand(f'#include "{self.machine}"\n{kernel.source}', FOLDER)

    def launch(self, *kernels):
        if not is_sm100(kernels[0]):
            return self.launch_portable(*kernels)
        return self.run([instrumented(each) if each.parameters.tensor_maps else each for each in kernels])


def is_sm100(kernel):
    return any(header.startswith("sm100/") for header in kernel.headers)


def instrumented(kernel):
    """The simulator is told of the tensor maps in the words that the launcher would get."""
    parameters = kernel.parameters
    buffers = [*parameters.operands, *parameters.results]
    plans = [view.encode(buffers) for view in parameters.tensor_maps.values()]
    for plan in plans:
        _check_tensor_map(*plan[2:4], *np.reshape(plan[4:], (3, 5)))
    described = parameters.scalars(f"simulator::MapPlans<{len(plans)}>", [word for plan in plans for word in plan])
    body = f"""const void* buffers[] = {{{", ".join(buffers)}}};
  simulator::enter(maps, {described}, buffers);
  {kernel.body}
  simulator::leave();"""
    return dataclasses.replace(kernel, body=body)


def _check_tensor_map(element_bits, rank, sizes, strides, box):
    """What cuda.h asks of the arguments of cuTensorMapEncodeTiled."""
    is_packed = element_bits in (4, 6)
    row_bytes = sizes[0] * element_bits / 8
    assert (sizes[:rank] > 0).all()
    assert 0 < box[:rank].min() <= box.max() <= 256
    assert not (strides[1:rank] % (32 if is_packed else 16)).any()
    assert (strides[1:rank] >= [row_bytes, *(strides * sizes)[1 : rank - 1]]).all()
    assert (sizes[0] % 128, box[0]) == (0, 128) if is_packed else box[0] * element_bits // 8 in (32, 64, 128)


def _at_start(header, signature, statement):
    return header, f"{signature} {{", f"{signature} {{ {statement}"


class OnHopper(Simulated):
    architecture, machine = "sm_90a", "hopper.cuh"
    edits = (
        _at_start(
            "common/ptx/mbarrier_cluster.cuh", "void wait(u32 parity)", "simulator::wait_patiently(this, parity);"
        ),
        _at_start("common/ptx/mbarrier_cluster.cuh", "void arrive_if(bool condition)", "simulator::before_arrival();"),
        _at_start(
            "common/ptx/mbarrier_cluster.cuh",
            "void arrive_in_if(bool condition, int rank)",
            "simulator::before_arrival();",
        ),
        _at_start(
            "common/ptx/tma.cuh",
            "void load(void* to, int3 at, Barrier& barrier) const",
            "if (simulator::load_if_packed(this, to, at, &barrier)) return;",
        ),
    )

    launch_portable = Sm100.launch

    def run(self, kernels):
        return custom_call(native.CUDA_LAUNCH, [self._compiled(kernel) for kernel in kernels], uses_pdl=True)

    def _compiled(self, kernel):
        """Hopper's driver has no packed maps, so it is given plain ones that are never read."""
        if kernel.parameters.tensor_maps:
            kernel = dataclasses.replace(kernel, body=f"simulator::Tenancy tenancy;\n  {kernel.body}")
        cubin, parameters = compiler.cubin(self.source(kernel), self.architecture), kernel.parameters
        for name, view in parameters.tensor_maps.items():
            if view.spread_bits:
                parameters.tensor_maps[name] = dataclasses.replace(view, sizes=(16, 1, 1), spread_bits=None)
        return CompiledKernel(kernel, cubin)


class OnCpu(Simulated):
    """It has only the products of `sm100`'s own. What comes before them is the CPU back end's."""

    platform, machine = "cpu", "cpu/machine.cuh"
    stand_ins = (
        *Simulated.stand_ins,
        ("common/ptx/intrinsics.cuh", SIMULATORS / "host/common/ptx/intrinsics.cuh"),
        ("common/ptx/mbarrier_cluster.cuh", FOLDER / "cpu" / "ptx.cuh"),
        ("common/ptx/tma.cuh", FOLDER / "cpu" / "tma.cuh"),
    )
    edits = (
        (
            "sm100/matmul/kernel.cuh",
            "extern __shared__ __align__(1024) u8 memory[]",
            "u8* memory = cpu::block().shared + 1024",
        ),
    )
    quantize, dequantize, repack_to_prepared, repack_to_packed = (
        Cpu.quantize,
        Cpu.dequantize,
        Cpu.repack_to_prepared,
        Cpu.repack_to_packed,
    )
    launch_portable = Host.launch

    def run(self, kernels):
        programs = [_build(self._with_entry(kernel)) for kernel in kernels]
        operands = [x for kernel in kernels for x in kernel.parameters.operands.values() if not isinstance(x, Result)]

        def call(*arrays):
            unused, written = iter(arrays), {}
            for kernel, program in zip(kernels, programs, strict=True):
                inputs = [
                    written[x] if isinstance(x, Result) else next(unused) for x in kernel.parameters.operands.values()
                ]
                written |= zip(kernel.results, _run_on_cpu(kernel, program, inputs), strict=True)
            return [written[result] for result in kernels[-1].results]

        return jax.pure_callback(call, [result.type for result in kernels[-1].results], *operands)

    def _with_entry(self, kernel):
        parameters = kernel.parameters
        arrays = [*parameters.operands.values(), *parameters.results.values()]
        pointers = [f"({array.dtype.name}*)buffers[{i}]" for i, array in enumerate(arrays)]
        arguments = ", ".join([*["{}"] * bool(parameters.tensor_maps), *pointers, "*scalars"])
        return f"""{self.source(kernel)}
extern "C" [[gnu::visibility("default")]] const char* run(unsigned blocks, void** given, const jbs::Scalars* words) {{
  using namespace jbs;
  static void** buffers;
  static const Scalars* scalars;
  buffers = given, scalars = words;
  return cpu::run_grid(blocks, {kernel.cluster_blocks}, {kernel.threads}, [] {{ {kernel.name}({arguments}); }});
}}"""


@functools.cache
def _build(text):
    options = ["-std=c++20", "-Og", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-U_FORTIFY_SOURCE"]
    options += ["-ffp-contract=off", "-fno-strict-aliasing", "-xc++", "-"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [os.environ.get("CXX", "c++"), *options, "-o", f"{folder}/k.so"], input=text.encode(), check=True
        )
        program = ctypes.PyDLL(f"{folder}/k.so").run  # keeps Python's lock, since the machine is one global
    program.restype = ctypes.c_char_p
    return program


def _run_on_cpu(kernel, program, inputs):
    parameters = kernel.parameters
    arrays = [*parameters.operands.values(), *parameters.results.values()]
    memory = [poisoned(array) for array in arrays]
    views = [m[GUARD:-GUARD].view(a.dtype).reshape(a.shape) for m, a in zip(memory, arrays, strict=True)]
    for view, values in zip(views, inputs, strict=False):
        view[...] = np.asarray(values).reshape(view.shape)
    buffers = (ctypes.c_void_p * len(views))(*(view.ctypes.data for view in views))
    if rule := program(kernel.blocks, buffers, (ctypes.c_int32 * len(parameters.words))(*parameters.words)):
        raise RuntimeError(f"the simulator refuses {kernel.name}: {rule.decode()}")
    assert all((m[:GUARD] == 0xFF).all() and (m[-GUARD:] == 0xFF).all() for m in memory)
    return views[len(inputs) :]


# A GPU test that has sm90 in its name needs Hopper.
MACHINES = {"cpu": OnCpu, "sm90": OnHopper, "b200": Sm100}
ON_GPUS = [pytest.param(machine, marks=pytest.mark.gpu) for machine in ("sm90", "b200")]


@contextlib.contextmanager
def installed(machine, *faults):
    """Within it, `implementation="sm100"` runs on that machine, and must have run a kernel of its own by the end."""
    backend = MACHINES[machine](*faults)
    if reason := backend.unavailable(assume_hardware=False):
        pytest.skip(reason)
    jax.clear_caches()  # of products that were lowered for another machine, or with another fault
    device = jax.devices("cpu" if machine == "cpu" else None)[0]
    with (
        mock.patch.dict(registry.BACKENDS, sm100=backend),
        mock.patch.object(backend, "launch", wraps=backend.launch) as launches,
        jax.default_device(device),
    ):
        yield
    assert any(is_sm100(call.args[0]) for call in launches.call_args_list)
