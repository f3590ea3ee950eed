"""This module brings a matmul's operands into the form that the mainloops of cc/kernels/gfx950/matmul read."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale.array.exponents import power_of_two, row_lift
from jax_blockscale.array.packed import Packed, pad_to, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.matmul import operands
from jax_blockscale.backends.gpu.matmul.operands import as_bfloat16
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem
from jax_blockscale.formats import E8M0_NAN, SPECS, Format, Spec

BLOCK_K = 128  # the length of K that one pipeline stage holds
SCALED_FORMATS = (Format.MXFP4, Format.MXFP6_E2M3, Format.MXFP6_E3M2, Format.MXFP8_E4M3, Format.MXFP8_E5M2)
_VECTOR_BYTES, _WORD_BYTES = 16, 4  # the units in which codes and scales are copied


@dataclasses.dataclass(frozen=True)
class OperandFormats(operands.OperandFormats):
    """`OperandFormats` chooses the mainloop for a pair of operands, and sizes its stages.

    Two MX formats meet in the scaled MFMA. Any other weight is decoded, to meet bfloat16 activations.
    """

    @property
    def mainloop(self) -> str:
        spec = self.w_spec
        if self.x_format is None:
            return f"DecodingMainloop<C, {cpp.encoding(spec.element)}, {spec.scale.value.name}, {self.terms}>"
        return f"ScaledMainloop<C, {cpp.encoding(SPECS[self.x_format].element)}, {cpp.encoding(spec.element)}>"

    @property
    def x_row_bytes(self) -> tuple[int, ...]:
        """Returns the bytes that one row takes in each of a stage's arrays for x: its values, and any scales."""
        return (2 * BLOCK_K * self.terms,) if self.x_format is None else _row_bytes(SPECS[self.x_format])

    @property
    def w_row_bytes(self) -> tuple[int, ...]:
        return _row_bytes(self.w_spec)


class Matrices(NamedTuple):
    """`Matrices` holds the arrays of x and the weight, as the kernel takes them."""

    loaded: Sequence[jax.Array]  # what the mainloop reads, in the order of its members
    row_scales: jax.Array | None  # the factor that the mainloop leaves out of each of the weight's rows


def for_scaled_mfma(x: Packed, weight: Packed) -> Matrices:
    return Matrices((*in_whole_vectors(x.data, x.scales), *in_whole_vectors(weight.data, weight.scales)), None)


def for_decoding(problem: MatmulProblem, arrays: MatmulArrays) -> Matrices:
    assert not isinstance(arrays.x, QuantizedArray)
    scales, row_scales = factored(arrays.weight, SPECS[problem.format], problem.k)
    return Matrices((as_bfloat16(arrays.x), *in_whole_vectors(arrays.weight.data, scales)), row_scales)


def in_whole_vectors(data: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the codes padded to whole 16-byte vectors, and the scales padded to whole words.

    MX and NVFP4 rows need no padding if K is a multiple of 128, and their codes need none for a multiple of 64.
    """
    words = round_up(scales.shape[-1], _WORD_BYTES // scales.dtype.itemsize)
    return pad_to(data, round_up(data.shape[-1], _VECTOR_BYTES)), pad_to(scales, words)


def factored(weight: Packed, spec: Spec, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the block scales and the row scales into which the decoding mainloop needs a weight's scales split.

    Under the block scales, the decoded values lie in bfloat16's range. The epilogue applies the row scales.
    """
    rows = weight.data.shape[:-1]
    if spec.has_tensor_scale:
        assert weight.tensor_scale is not None
        return weight.scales, weight.tensor_scale
    if spec.is_mx:
        lift = row_lift(weight.scales, spec.element)
        lifted = jnp.maximum(weight.scales.astype(jnp.int32) + lift[..., None], 0).astype(jnp.uint8)
        return jnp.where(weight.scales == E8M0_NAN, weight.scales, lifted), power_of_two(-lift)
    scales = scales_by_row(weight.scales, spec.block_rows, rows[-1])
    by_k_tile = jnp.broadcast_to(scales, (*rows, ceil_div(k, BLOCK_K)))
    return by_k_tile, jnp.full(rows, 2 << spec.element.max_exponent, jnp.float32)


def _row_bytes(spec: Spec) -> tuple[int, int]:
    scales = _WORD_BYTES if spec.has_float_scales else spec.blocks(BLOCK_K)
    return BLOCK_K * spec.element.bits // 8, scales
