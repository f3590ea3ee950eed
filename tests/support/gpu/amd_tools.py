"""Builds gfx950 kernels with the tools that `make gfx950` installs.

Their hipRTC is older than the card, so Clang compiles in its place, with hipRTC's own header and options.
"""

import ctypes
import functools
import os
import pathlib
import re
import subprocess
import tempfile

from jax_blockscale.backends.rocm import compiler

PREFIX = os.environ.get("JBS_TEST_AMD_TOOLS") and pathlib.Path(os.environ["JBS_TEST_AMD_TOOLS"]).absolute()


def run(tool, *arguments, input=None):
    done = subprocess.run([PREFIX / "bin" / tool, *arguments], input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def new_folder():
    """Returns an empty folder that lasts as long as the process."""
    return pathlib.Path(tempfile.mkdtemp(dir=_scratch().name))


@functools.cache
def _written(headers):
    folder = new_folder()
    for name, text in headers:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def include_folder():
    """Returns a folder with the headers that hipRTC would be given."""
    return _written(tuple(compiler.headers().items()))


@functools.cache
def _device_options():
    builtins, header = ctypes.CDLL(PREFIX / "lib/libhiprtc-builtins.so"), new_folder() / "hiprtc_runtime.h"
    text = ctypes.addressof(ctypes.c_char.in_dll(builtins, "__hipRTC_header"))
    size = ctypes.c_uint.in_dll(builtins, "__hipRTC_header_size").value
    header.write_bytes(ctypes.string_at(text, size).rstrip(b"\0"))
    options = [
        *("-xhip", f"--offload-arch={compiler.ARCHITECTURE}", "--offload-device-only", "--no-gpu-bundle-output"),
        *("-O3", "-nogpuinc", "-D__HIPCC_RTC__", *compiler.OPTIONS),
        "-D__AMDGCN_WAVEFRONT_SIZE=64",  # which that header expects of the compiler
        f"--rocm-device-lib-path={PREFIX}/lib/amdgcn/bitcode",
    ]
    run("clang++-22", *options, "-S", "-Xclang", "-emit-pch", "-o", precompiled := header.with_suffix(".pch"), header)
    return [*options, "-Xclang", "-include-pch", "-Xclang", precompiled]


def checked(source):
    """Returns a kernel's disassembly, having checked that it has no spills and the parameters that it is passed."""
    path = new_folder() / "kernel.hsaco"
    run("clang++-22", *_device_options(), f"-I{include_folder()}", "-o", path, "-", input=compiler.for_device(source))
    notes = run("llvm-readelf-22", "--notes", path)
    assert f"amdgcn-amd-amdhsa--{compiler.ARCHITECTURE}" in notes
    spills = dict(re.findall(r"\.(.gpr_spill_count|private_segment_fixed_size): +(\d+)", notes))
    assert list(spills.values()) == ["0"] * 3, spills

    *pointers, scalars = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(global_buffer|by_value)", notes)
    assert set(pointers) == {("8", "global_buffer")}
    assert scalars == (re.search(r"sizeof\(Scalars\) == (\d+)", source)[1], "by_value")
    return re.sub(r" *//.*", "", run("llvm-objdump-22", "--disassemble", "--no-leading-addr", path))
