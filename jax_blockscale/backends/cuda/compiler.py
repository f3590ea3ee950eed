"""This module compiles CUDA C++ to a cubin with NVRTC. It needs no GPU and no CUDA toolkit."""

import ctypes
import functools
import hashlib
import pathlib
from typing import Any, NamedTuple

from jax_blockscale.backends.gpu import cache
from jax_blockscale.backends.gpu.headers import headers_folder

# The compiler must not contract to FMAs by itself, which could make one epilogue round differently in two kernels.
_OPTIONS = ("--std=c++20", "--fmad=false", "--device-as-default-execution-space", "--ptxas-options=--verbose")


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # the compiler's messages, with ptxas's account of registers and spills


def unavailable() -> str | None:
    """Returns why NVRTC cannot be loaded, or None if it can."""
    try:
        _version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC is missing ({error}); install jax_blockscale with its cuda extra"
    return None


@functools.cache
def unsupported_reason(architecture: str) -> str | None:
    """Returns why the installed NVRTC cannot compile for `architecture`, or None if it can."""
    if generation(architecture) in _checked(_nvrtc().nvrtcGetSupportedArchs())[0]:
        return None
    return "NVRTC {}.{} cannot compile for {}; upgrade it".format(*_version(), architecture)


def generation(architecture: str) -> int:
    """Returns an architecture's number, such as 90 for `sm_90a`."""
    return int(architecture.removeprefix("sm_").removesuffix("a"))


@functools.cache
def cubin(source: str, architecture: str) -> bytes:
    """Returns the cubin for `source`, from the disk cache if it is there."""
    key = hashlib.sha256(repr((source, architecture, _headers(), _OPTIONS, _version())).encode()).hexdigest()
    if (cached := cache.read(key)) is None:
        cache.write(key, cached := build(source, architecture).cubin)
    return cached


def build(source: str, architecture: str) -> Compiled:
    """Compiles `source`, without using the cache."""
    nvrtc = _nvrtc()
    names, texts = zip(*_headers().items(), strict=True)
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile a kernel for {architecture}:\n{log}\n{source}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _nvrtc() -> Any:
    from cuda import pathfinder  # these are optional dependencies
    from cuda.bindings import nvrtc

    # NVRTC opens its built-ins by bare name. Where JAX's plugin has loaded it from a wheel, that finds nothing.
    if library := pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path:
        for builtins in pathlib.Path(library).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
    return nvrtc


@functools.cache
def _version() -> tuple[int, ...]:
    return _checked(_nvrtc().nvrtcVersion())


@functools.cache
def _headers() -> dict[bytes, bytes]:
    """Returns the text of each device header, by include path."""
    root = headers_folder()
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in sorted(root.rglob("*.cuh"))}


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(outcome: tuple[Any, ...]) -> tuple[Any, ...]:
    if outcome[0] != _nvrtc().nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {outcome[0].name}")
    return outcome[1:]
