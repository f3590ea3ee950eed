"""This module compiles a kernel to a code object with hipRTC. It needs ROCm, but no GPU."""

import ctypes
import functools
import hashlib
import os
import pathlib
import re

from jax_blockscale.backends.gpu import cache
from jax_blockscale.backends.gpu.headers import headers_folder

ARCHITECTURE = "gfx950"
WAVE_THREADS = 64
# The compiler must not contract to FMAs by itself, which could make one epilogue round differently in two kernels.
OPTIONS = ("-std=c++20", "-ffp-contract=off", "-Wno-c++11-narrowing")
_OLDEST_ROCM = 7  # an older hipRTC does not refuse this card, but crashes


def unavailable() -> str | None:
    """Returns why hipRTC cannot be loaded, or None if it can."""
    try:
        _hiprtc(_library_path())
    except OSError as error:
        return f"hipRTC is missing ({error}); install ROCm {_OLDEST_ROCM} or newer, or set ROCM_PATH to it"
    return None


@functools.cache
def code_object(source: str) -> bytes:
    """Returns the code object for `source`, from the disk cache if it is there."""
    library = _library_path()
    compiler = (library.name, library.stat().st_size)  # hiprtcVersion does not change with the release
    key = hashlib.sha256(repr((source, ARCHITECTURE, headers(), OPTIONS, compiler)).encode()).hexdigest()
    if (cached := cache.read(key)) is None:
        cache.write(key, cached := build(source, ARCHITECTURE, library))
    return cached


def build(source: str, architecture: str, library: pathlib.Path) -> bytes:
    """Compiles `source` with the hipRTC at `library`, without using the cache."""
    hiprtc, program = _hiprtc(library), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if status := hiprtc[function](*arguments):
            raise RuntimeError(f"{function} failed with {hiprtc.hiprtcGetErrorString(status).decode()}")

    def fetch(function: str) -> bytes:
        call(f"{function}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        call(function, program, buffer := ctypes.create_string_buffer(size.value + 1))
        return buffer.raw[: size.value]

    names, texts = _strings(*headers()), _strings(*headers().values())
    call(
        "hiprtcCreateProgram",
        ctypes.byref(program),
        for_device(source).encode(),
        b"kernel.hip",
        len(names),
        texts,
        names,
    )
    try:
        options = _strings(f"--offload-arch={architecture}", *OPTIONS)
        if hiprtc.hiprtcCompileProgram(program, len(options), options):
            log = fetch("hiprtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"hipRTC could not compile a kernel for {architecture}:\n{log}\n{source}")
        return fetch("hiprtcGetCode")
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))


def for_device(source: str) -> str:
    """Returns `source` with pragmas that make every function a device function, and always inline.

    The headers mark no function as the device's. A call that was not inlined would put its arrays on the stack.
    """
    return f"""#pragma clang force_cuda_host_device begin
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)
{source}
#pragma clang attribute pop
#pragma clang force_cuda_host_device end
"""


@functools.cache
def headers() -> dict[str, str]:
    """Returns the text of each device header, by include path. AMD's intrinsics take the place of NVIDIA's."""
    root = headers_folder()
    paths = (path for folder in ("common", ARCHITECTURE) for path in sorted((root / folder).rglob("*.cuh")))
    texts = {path.relative_to(root).as_posix(): path.read_text() for path in paths}
    return texts | {"common/ptx/intrinsics.cuh": f'#include "{ARCHITECTURE}/intrinsics.cuh"\n'}


def _library_path() -> pathlib.Path:
    """Returns the first hipRTC that is new enough: beside the HIP runtime that JAX has loaded, or else in ROCm."""
    loaded = re.findall(r"(/.*)/libamdhip64[^/\n]*$", pathlib.Path("/proc/self/maps").read_text(), re.MULTILINE)
    folders = [*loaded[:1], os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")]
    for folder in folders:
        for path in sorted(pathlib.Path(folder).glob("libhiprtc.so.*")):
            if (version := re.match(r"libhiprtc\.so\.(\d+)", path.name)) and int(version[1]) >= _OLDEST_ROCM:
                return path.resolve()
    raise FileNotFoundError(f"there is no libhiprtc.so.{_OLDEST_ROCM} or later in {' or '.join(folders)}")


@functools.cache
def _hiprtc(path: pathlib.Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.hiprtcGetErrorString.restype = ctypes.c_char_p
    return library


def _strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
