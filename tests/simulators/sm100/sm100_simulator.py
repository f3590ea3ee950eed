"""Runs the `sm100` kernels on this folder's simulator: on Hopper, or with their threads as coroutines on a CPU."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from typing import ClassVar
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
from simulators.host.backend import Host, pointer_arguments, run_guarded
from support.gpu import header_edits
from support.marks import on
from support.paths import KERNELS, SIMULATORS

FOLDER = SIMULATORS / "sm100"


class Simulated(Sm100):
    """A `Simulated` B200 has six SMs, so that small matmuls have several tiles for each. `faults` are `Edit`s."""

    nominal_gpu = dataclasses.replace(Sm100.nominal_gpu, multiprocessors=6)
    machine: str  # the header that implements the simulator's machine
    stand_ins: ClassVar = {"sm100/instructions.cuh": FOLDER / "instructions.cuh"}
    edits = ()

    def __init__(self, *faults):
        self.edits = (*self.edits, *faults)

    def unavailable(self, assume_hardware):
        return None

    def source(self, kernel):
        """Returns a kernel's source with every header expanded in it, after the stand-ins and the edits."""
        seen = set()

        def expand(text, folder):
            def include(match):
                places = self.stand_ins.get(match[1]), folder / match[1], KERNELS / match[1]
                path = next(place for place in places if place and place.exists()).resolve()
                if path in seen:
                    return ""
                seen.add(path)
                header = path.read_text().replace("#pragma once", "")
                for edit in self.edits:
                    if edit.header == match[1]:
                        header = edit.applied_to(header)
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
    """Returns a kernel that first tells the simulator of its tensor maps, in the words that the launcher would get."""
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
    """Asserts what cuda.h asks of the arguments of cuTensorMapEncodeTiled."""
    is_packed = element_bits in (4, 6)
    row_bytes = sizes[0] * element_bits / 8
    assert (sizes[:rank] > 0).all()
    assert 0 < box[:rank].min() <= box.max() <= 256
    assert not (strides[1:rank] % (32 if is_packed else 16)).any()
    assert (strides[1:rank] >= [row_bytes, *(strides * sizes)[1 : rank - 1]]).all()
    assert (sizes[0] % 128, box[0]) == (0, 128) if is_packed else box[0] * element_bits // 8 in (32, 64, 128)


class OnHopper(Simulated):
    """`OnHopper` simulates the tensor core and its memory. Barriers, clusters and most TMA copies are real."""

    architecture, machine = "sm_90a", "hopper.cuh"
    edits = header_edits.SM100_HOOKS_ON_HOPPER
    launch_portable = Sm100.launch

    def run(self, kernels):
        return custom_call(native.CUDA_LAUNCH, [self._compiled(kernel) for kernel in kernels], uses_pdl=True)

    def _compiled(self, kernel):
        """Compiles a kernel. Hopper's driver has no packed tensor maps, so it gets plain ones that are never read."""
        if kernel.parameters.tensor_maps:
            kernel = dataclasses.replace(kernel, body=f"simulator::Tenancy tenancy;\n  {kernel.body}")
        cubin, parameters = compiler.cubin(self.source(kernel), self.architecture), kernel.parameters
        for name, view in parameters.tensor_maps.items():
            if view.spread_bits:
                parameters.tensor_maps[name] = dataclasses.replace(view, sizes=(16, 1, 1), spread_bits=None)
        return CompiledKernel(kernel, cubin)


class OnCpu(Simulated):
    """`OnCpu` has only the matmuls that are `sm100`'s own. The CPU back end quantizes and repacks for them."""

    platform, machine = "cpu", "cpu/machine.cuh"
    stand_ins = Simulated.stand_ins | {
        "common/ptx/intrinsics.cuh": SIMULATORS / "host/common/ptx/intrinsics.cuh",
        "common/ptx/mbarrier_cluster.cuh": FOLDER / "cpu" / "ptx.cuh",
        "common/ptx/tma.cuh": FOLDER / "cpu" / "tma.cuh",
    }
    edits = header_edits.SM100_HOOKS_ON_CPU
    quantize, dequantize = Cpu.quantize, Cpu.dequantize
    repack_to_prepared, repack_to_packed = Cpu.repack_to_prepared, Cpu.repack_to_packed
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
        arguments = ", ".join([*["{}"] * bool(kernel.parameters.tensor_maps), *pointer_arguments(kernel), "*scalars"])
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
    def run(*arguments):
        if rule := program(*arguments):
            raise RuntimeError(f"the simulator refuses {kernel.name}: {rule.decode()}")

    return run_guarded(kernel, run, inputs)


MACHINES = {"cpu": OnCpu, "sm90": OnHopper, "b200": Sm100}
ON_GPUS = [on("sm90"), pytest.param("b200", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def installed(machine, *faults):
    """Makes `implementation="sm100"` run on `machine`. By the end it must have run a kernel of its own."""
    backend = MACHINES[machine](*faults)
    if reason := backend.unavailable(assume_hardware=False):
        pytest.skip(reason)
    jax.clear_caches()  # of matmuls that were lowered for another machine, or with another fault
    device = jax.devices("cpu" if machine == "cpu" else None)[0]
    with (
        mock.patch.dict(registry.BACKENDS, sm100=backend),
        mock.patch.object(backend, "launch", wraps=backend.launch) as launches,
        jax.default_device(device),
    ):
        yield
    assert any(is_sm100(call.args[0]) for call in launches.call_args_list)
