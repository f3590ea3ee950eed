"""This module divides a prepared weight's float32 scales between a dgrad's mainloop and its epilogue.

A dgrad contracts the weight's rows, so the epilogue can apply only what they all share. It gets a power of two for each
matrix, near that matrix's largest scale. A row's *multiplier* is its own scale over that one.

cc/kernels/common/format/decode_transposed.cuh applies the multipliers, and says which matrices are *regular*.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.array.exponents import exponent_of, power_of_two
from jax_blockscale.array.packed import pad_to, scales_by_row, split_last
from jax_blockscale.array.prepared import Prepared
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Spec

# The epilogue takes at most this power of two. More would push a matrix's small values out of bfloat16's range.
_MAX_EXPONENT = 8
_MIN_EXPONENT = -126
_MANTISSA_MASK = (1 << 23) - 1


class DgradWeight(NamedTuple):
    """A `DgradWeight` holds `[matrices, K, N]` weights that are blocked along N, as a dgrad kernel reads them."""

    tiles: jax.Array
    multipliers: jax.Array  # float32 [matrices, groups along N, K in whole tiles]
    is_irregular: jax.Array  # bool [matrices]
    row_scales: jax.Array  # float32 [matrices, N in whole tiles]: what the epilogue applies, the same in a whole matrix

    @classmethod
    def of(cls, w: Prepared, problem: MatmulProblem) -> Self:
        spec, is_nan = SPECS[problem.format], jnp.isnan(w.floats()[0])[:, None]
        scales = _scales(w, spec, problem.k)
        is_finite, exponents = jnp.isfinite(scales), exponent_of(scales)
        is_irregular = is_nan | ~is_finite | (exponents > _MAX_EXPONENT)
        if not spec.is_mx:
            may_be_subnormal = exponents - _MAX_EXPONENT < _MIN_EXPONENT  # as a multiplier, with another mantissa
            is_irregular |= (scales != 0) & (may_be_subnormal | _has_own_mantissa(scales))

        # One reduction of both takes fewer kernels than two.
        exponent, is_irregular = lax.reduce(
            (jnp.where(is_finite, jnp.minimum(exponents, _MAX_EXPONENT), _MIN_EXPONENT), is_irregular),
            (jnp.int32(_MIN_EXPONENT), False),
            lambda a, b: (jnp.maximum(a[0], b[0]), a[1] | b[1]),
            (1, 2),
        )
        row_scales = jnp.broadcast_to(power_of_two(exponent)[:, None], (len(scales), problem.n_tiles * TILE_N))
        return cls(w.tiles, scales * power_of_two(-exponent)[:, None, None], is_irregular, row_scales)


def has_groups(spec: Spec) -> bool:
    """Says whether a row has a multiplier for each of its scale groups, and not one for all of it."""
    return spec.has_float_scales and spec.block is not None


def _scales(w: Prepared, spec: Spec, rows: int) -> jax.Array:
    """Returns the float32 scales, `[matrices, groups, rows in whole tiles]`, with zeros as padding.

    A row scale of NaN would spoil a whole gradient, in which only the columns that are not finite may be NaN. So other
    formats take their own float32 scales. An MX or integer row gets -1, which tells the decoder that its
    scales are as they were packed.
    """
    row_scales, float_scales = w.floats()
    if float_scales is None:
        return jnp.where(jnp.isnan(row_scales), -1, row_scales)[:, None]
    by_row = scales_by_row(float_scales, spec.block_rows, rows).mT if spec.has_float_scales else float_scales[:, None]
    return pad_to(by_row, row_scales.shape[-1])


def _has_own_mantissa(scales: jax.Array) -> jax.Array:
    """Says which scales differ in their mantissa from the first of their tile."""
    mantissas = split_last(lax.bitcast_convert_type(scales, jnp.int32) & _MANTISSA_MASK, TILE_N)
    return (mantissas != mantissas[..., :1]).reshape(scales.shape)
