"""Runs the gfx950 back end on the CPU.

Its plans, headers and FFI handler are the real ones. This folder stands in for the compiler's built-ins, the card and
the HIP runtime.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess

import _jax_blockscale as extension
import jax

from jax_blockscale.backends import native, registry
from jax_blockscale.backends.rocm import compiler
from support.gpu import amd_tools
from support.gpu.kernel_variants import EVERY_KERNEL
from support.paths import SIMULATORS

FOLDER = SIMULATORS / "gfx950"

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
    if EVERY_KERNEL:
        _check_once(source)
    threads, name = re.search(r"__launch_bounds__\((\d+)\) void (\w+)", source).groups()
    descriptor = f"""extern "C" const simulator::Kernel {name}_descriptor{{
  [](void** parameters) {{ simulator::call(jbs::{name}, parameters); }}, __start_lds, __stop_lds, {threads}}};"""
    return os.fsencode(build(source + descriptor, amd_tools.include_folder()))


@contextlib.contextmanager
def lowering_anew():
    """Clears JAX's caches on entry and on exit, so that only the calls inside get a test's edited headers."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()


def simulate(monkeypatch):
    runtime()
    monkeypatch.setattr(registry.BACKENDS["gfx950"], "platform", "cpu")
    monkeypatch.setattr(compiler, "unavailable", lambda: None)
    monkeypatch.setattr(compiler, "code_object", code_object)
