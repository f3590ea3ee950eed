"""Runs the gfx950 back end on the CPU. Its plans, headers and FFI handler are the real ones; this folder stands
in for the compiler's built-ins, the card and the HIP runtime."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess

import _jax_blockscale as extension
import jax
import pytest

from jax_blockscale.backends import native, registry
from jax_blockscale.backends.rocm import compiler
from support.gpu import amd_tools
from support.paths import SIMULATORS

FOLDER = SIMULATORS / "gfx950"
BACKEND = pytest.param("gfx950", marks=pytest.mark.gfx950)
# How the names of CI's share of the contract tests begin. Each builds its own kernels, so the rest are `thorough`.
IN_CI = (
    *("test_sizes[gfx950-1-1-1-", "test_sizes[gfx950-3-65-33-", "test_sizes[gfx950-70-255-200-mxfp4"),
    *("test_wide_activations[gfx950-float32-fp8_128x128-highest", "test_forced_split_k[gfx950-150-64-3"),
    *("test_input_format_quantizes_each_row_of_x[gfx950-mxfp8", "test_every_code_under_every_scale[gfx950-mxfp4"),
    *("test_extreme_scale_bytes_with_quantized_activations[gfx950-mxfp8", "test_broadcasting[gfx950-x_shape8"),
    *(
        "test_any_sizes_and_offsets_share_one",
        "test_formats[gfx950-mxfp8",
        "test_each_segment_is_a_product[gfx950-mxfp8",
    ),
    *("test_pairs_transposes_and_tuples[matmul-gfx950-(9, 70)-bfloat16", "test_after_a_product[gfx950-nvfp4-19-330"),
    *(
        "test_every_option_at_once[gfx950-3-",
        "test_every_option_at_once[gfx950-200-fp8",
        "test_every_format[gfx950-nvfp4",
    ),
    *("test_shapes_and_windows[gfx950-None-shape1", "test_slots_past_a_length_may_hold_nan[gfx950-2-"),
    *("test_float32_keys_that_share_an_offset[gfx950", "test_the_lowest_biases_mean_what_they_do_in_jax[gfx950-2-"),
    *("test_a_ring_needs_room", "test_a_layer[gfx950-one token"),
)

_check_once = functools.cache(amd_tools.checked)


@functools.cache
def runtime():
    path = amd_tools.new_folder() / "libamdhip64.so"
    options = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-o", path]
    subprocess.run([os.environ.get("CXX", "c++"), *options, *FOLDER.glob("*.cc"), "-ldl"], check=True)
    library = ctypes.CDLL(path)
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for stage, capsule in extension.rocm_launcher.items():
        ctypes.c_void_p.in_dll(library, f"{stage}_handler").value = address_in(capsule, None)
    jax.ffi.register_ffi_target(native.ROCM_LAUNCH, jax.ffi.pycapsule(library.call_as_rocm), platform="cpu")
    return library


@functools.cache
def build(source, include_folder):
    path = amd_tools.new_folder() / "kernel.so"
    conversions = next(amd_tools.PREFIX.glob("lib/clang/*/lib/*/libclang_rt.builtins*.a"))
    options = ["-xc++", *compiler.OPTIONS, "-nostdinc++", "-fno-exceptions", "-w", "-include", FOLDER / "builtins.h"]
    linking = ["-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld", "-o", path, "-xnone", runtime()._name, conversions]
    amd_tools.run("clang++-22", *options, f"-I{FOLDER.parent}", f"-I{include_folder}", "-", *linking, input=source)
    return path


def code_object(source):
    if os.environ.get("JBS_TEST_EVERY_KERNEL"):
        _check_once(source)
    threads, name = re.search(r"__launch_bounds__\((\d+)\) void (\w+)", source).groups()
    descriptor = f"""extern "C" const simulator::Kernel {name}_descriptor{{
  [](void** parameters) {{ simulator::call(jbs::{name}, parameters); }}, __start_lds, __stop_lds, {threads}}};"""
    return os.fsencode(build(source + descriptor, amd_tools.include_folder()))


@contextlib.contextmanager
def lowering_anew():
    """For headers that a test has changed: JAX would otherwise keep the kernels of before, and then these."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()


def is_left_out_of_ci(item):
    return "gfx950" in item.name.partition("[")[2] and not item.name.startswith(IN_CI)


def simulate(monkeypatch):
    runtime()
    monkeypatch.setattr(registry.BACKENDS["gfx950"], "platform", "cpu")
    monkeypatch.setattr(compiler, "unavailable", lambda: None)
    monkeypatch.setattr(compiler, "code_object", code_object)
