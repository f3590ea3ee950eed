"""This module loads the compiled extension, and registers its FFI handlers with JAX."""

import os
import pathlib
import re

import _jax_blockscale as extension
import jax
import jax.numpy as jnp

# Exported programs hold these target names.
CPU_MATMUL = "jax_blockscale_cpu_matmul_v5"
CPU_ATTENTION = "jax_blockscale_cpu_attention_v2"
CPU_WRITE_TOKENS = "jax_blockscale_cpu_write_tokens_v1"
CPU_QUANTIZE = "jax_blockscale_cpu_quantize_v1"
CPU_DEQUANTIZE = "jax_blockscale_cpu_dequantize_v2"
CPU_REPACK_TO_PREPARED = "jax_blockscale_cpu_to_tiles_v1"
CPU_REPACK_TO_PACKED = "jax_blockscale_cpu_from_tiles_v1"
CUDA_LAUNCH = "jax_blockscale_cuda_launch_v4"
ROCM_LAUNCH = "jax_blockscale_rocm_launch_v2"
_CPU_TARGETS = (CPU_MATMUL, CPU_ATTENTION, CPU_QUANTIZE, CPU_DEQUANTIZE, CPU_REPACK_TO_PREPARED, CPU_REPACK_TO_PACKED)
TARGETS = (*_CPU_TARGETS, CPU_WRITE_TOKENS, CUDA_LAUNCH, ROCM_LAUNCH)
CPU_ISAS: tuple[str, ...] = tuple(extension.cpu_levels)  # this CPU's instruction sets, the plainest first
HAS_CUDA_LAUNCHER = extension.cuda_launcher is not None
HAS_ROCM_LAUNCHER = extension.rocm_launcher is not None


def or_empty(array: jax.Array | None, dtype: jax.typing.DTypeLike, rank: int = 1) -> jax.Array:
    """Returns an optional operand as the CPU's handlers take it: in `dtype`, and empty if it is absent."""
    return jnp.zeros((0,) * rank, dtype) if array is None else array.astype(dtype)


def cpu_isa() -> str:
    """Returns the name of the instruction set that the CPU kernels use."""
    return str(extension.cpu_level())


def set_cpu_isa(name: str) -> None:
    """Sets the instruction set that the CPU kernels use, even in programs that are already compiled."""
    if not extension.set_cpu_level(name.lower()):
        raise ValueError(f"JAX_BLOCKSCALE_CPU_LEVEL={name!r} must be one that this CPU has: {', '.join(CPU_ISAS)}")


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _register() -> None:
    # A handler that is newer than jaxlib would stop JAX's whole CPU back end from starting.
    if extension.ffi_version > (available := _jaxlib_ffi_version()):
        raise ImportError(
            f"jax_blockscale was built for XLA FFI {extension.ffi_version}, but this jaxlib has {available}; "
            "upgrade jax, or reinstall jax_blockscale without --no-build-isolation"
        )
    jax.ffi.register_ffi_target(CPU_MATMUL, extension.cpu_matmul, platform="cpu")
    jax.ffi.register_ffi_target(CPU_ATTENTION, extension.cpu_attention, platform="cpu")
    jax.ffi.register_ffi_target(CPU_WRITE_TOKENS, extension.cpu_write_tokens, platform="cpu")
    jax.ffi.register_ffi_target(CPU_QUANTIZE, extension.cpu_quantize, platform="cpu")
    jax.ffi.register_ffi_target(CPU_DEQUANTIZE, extension.cpu_dequantize, platform="cpu")
    jax.ffi.register_ffi_target(CPU_REPACK_TO_PREPARED, extension.cpu_to_tiles, platform="cpu")
    jax.ffi.register_ffi_target(CPU_REPACK_TO_PACKED, extension.cpu_from_tiles, platform="cpu")
    if HAS_CUDA_LAUNCHER:
        jax.ffi.register_ffi_target(CUDA_LAUNCH, extension.cuda_launcher, platform="CUDA")
    if HAS_ROCM_LAUNCHER:
        jax.ffi.register_ffi_target(ROCM_LAUNCH, extension.rocm_launcher, platform="ROCM")


# This runs on import, since a program from the compilation cache needs the handlers without being lowered.
_register()
if _isa := os.environ.get("JAX_BLOCKSCALE_CPU_LEVEL"):
    set_cpu_isa(_isa)
