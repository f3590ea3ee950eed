"""Reads GGUF's tensors, whose blocks hold their own scales."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.gguf_header import read_header
from jax_blockscale.checkpoints.files.stored import Stored, by_name
from jax_blockscale.checkpoints.layouts import entries, integers
from jax_blockscale.checkpoints.layouts.entries import UINT8, Entry, TensorScale
from jax_blockscale.extras import require
from jax_blockscale.formats import E4M3_NAN, SPECS, Format

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Each type has a format, and a count of that format's blocks in one of GGUF's. Their scales precede their elements.
_PACKED = {"MXFP4": (Format.MXFP4, 1), "NVFP4": (Format.NVFP4, 4)}
_INTEGERS = {"Q4_0": Format.INT4_G32, "Q8_0": Format.INT8_G32}  # each block begins with its float16 scale
_STEP = 1 << 14  # blocks that are converted at once, which keeps the temporaries small


def read_entries(paths: Sequence[Path]) -> dict[str, Entry]:
    listed = [pair for path in paths for pair in read_header(path, len(paths))]
    rest, found = by_name(tensor for tensor, _ in listed), {}
    for tensor, kind in listed:
        if kind is not None:
            multiplier = rest.pop(f"{tensor.name.removesuffix('.weight')}.scale", None)
            with about(tensor.name):
                if kind.name in _INTEGERS and multiplier is None:  # an integer format has no tensor scale
                    found[tensor.name] = _integers(tensor, _INTEGERS[kind.name])
                else:
                    found[tensor.name] = (_packed if kind.name in _PACKED else _expanded)(tensor, kind, multiplier)
    return found | {name: entries.plain(tensor) for name, tensor in rest.items() if name not in found}


def _packed(tensor: Stored, kind: Any, multiplier: Stored | None) -> Entry:
    """Returns the entry of an MXFP4 or NVFP4 tensor, which stays quantized."""
    format, count = _PACKED[kind.name]
    block = SPECS[format].block_length(0)
    *rows, nbytes = tensor.shape
    blocks = nbytes // (1 + block // 2)

    def read() -> tuple[np.ndarray, np.ndarray]:
        groups = tensor.read().reshape(-1, count * (1 + block // 2))
        scales = groups[:, :count].reshape(*rows, blocks).copy()
        if format is Format.NVFP4:
            if np.any(scales > E4M3_NAN):
                raise ValueError("a block's scale has its sign bit set, but GGUF's NVFP4 scales are unsigned")
            scales[scales == E4M3_NAN] = 0  # as GGUF decodes it
        return _in_pair_order(groups[:, count:], block).reshape(*rows, blocks * block // 2), scales

    if multiplier and format is not Format.NVFP4:
        raise ValueError(f"{multiplier.name} multiplies it, but mxfp4 has no tensor scale")
    tensor_scale = _tensor_scale(multiplier, tuple(rows)) if format is Format.NVFP4 else None
    return entries.quantized(entries.quantized_type(format, (*rows, blocks * block), _BFLOAT16), read, tensor_scale)


def _integers(tensor: Stored, format: Format) -> Entry:
    """Returns the entry of a Q4_0 or Q8_0 tensor, which stays quantized. Only Q4_0 offsets its codes."""
    block, bits = SPECS[format].block_length(0), SPECS[format].element.bits
    (*rows, nbytes), code_nbytes = tensor.shape, block * bits // 8
    blocks = nbytes // (2 + code_nbytes)

    def read() -> tuple[np.ndarray, np.ndarray]:
        groups = tensor.read().reshape(-1, 2 + code_nbytes)
        scales, data = groups[:, :2].copy().view(np.float16), groups[:, 2:]
        if bits == 4:
            data = integers.with_offset_toggled(_in_pair_order(data, block), bits)
        return data.reshape(*rows, blocks * code_nbytes), scales.reshape(*rows, blocks)

    type = entries.quantized_type(format, (*rows, blocks * block), _BFLOAT16, scale_dtype=np.float16)
    return entries.quantized(type, read, None)


def _expanded(tensor: Stored, kind: Any, multiplier: Stored | None) -> Entry:
    """Returns the entry of a type that no format holds. The gguf package decodes it, and it is rounded to bfloat16."""
    gguf = require("gguf", "reading a GGUF file")
    block, block_nbytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros((1, block_nbytes), UINT8), kind)
    except NotImplementedError:
        raise ValueError(f"it is {kind.name}, an unknown scheme, which the gguf package cannot expand") from None
    shape = gguf.quant_shape_from_byte_shape(tensor.shape, kind)
    tensor_scale = _tensor_scale(multiplier, shape[:-1])

    def read() -> np.ndarray:
        rows = tensor.read().reshape(math.prod(shape[:-1]), tensor.shape[-1])
        factors = np.broadcast_to(tensor_scale.read(), shape[:-1]).reshape(-1, 1)
        values, step = np.empty((len(rows), shape[-1]), _BFLOAT16), -(-_STEP * block // max(shape[-1], 1))
        for start in range(0, len(rows) if values.size else 0, step):
            part = slice(start, start + step)
            values[part] = gguf.dequantize(rows[part], kind) * factors[part]
        return values.reshape(shape)

    return Entry(jax.ShapeDtypeStruct(shape, _BFLOAT16), read)


def _tensor_scale(multiplier: Stored | None, rows_shape: tuple[int, ...]) -> TensorScale:
    """Returns the stored tensor scale, or else 1, which writers leave out."""
    return TensorScale.stored(multiplier, rows_shape) if multiplier else TensorScale.constant(1)


def _in_pair_order(data: np.ndarray, block: int) -> np.ndarray:
    """Repacks 4-bit codes so that each byte holds two neighbours.

    GGUF has the first half of a block in its bytes' low nibbles, and the second half in their high ones.
    """
    paired = np.empty(data.shape, UINT8)
    for start in range(0, len(data), _STEP):
        halves = data[start : start + _STEP].reshape(-1, block // 2)
        codes = np.concatenate([halves & 0xF, halves >> 4], axis=-1)
        paired[start : start + _STEP] = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(-1, data.shape[1])
    return paired
