"""This module divides a prepared weight's float32 scales between a dgrad's decoder and its epilogue.

A dgrad contracts the weight's rows, so the epilogue can apply only what they all share. It gets each matrix's largest
scale. A row's *multiplier* is its own scale over that one, and cc/kernels/common/format/decode_transposed.cuh puts it
into the row's bfloat16 values.

MX multipliers are powers of two, and NVFP4's are all one under a single tensor scale, so those values are exact. Any
others are rounded once, as `dequantize` would round them.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.array.packed import pad_to, scales_by_row
from jax_blockscale.array.prepared import Prepared
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Spec
from jax_blockscale.precision import Precision

_SMALLEST_NORMAL = 2.0**-126


class DgradWeight(NamedTuple):
    """A `DgradWeight` holds `[matrices, K, N]` weights that are blocked along N, as a dgrad kernel reads them."""

    tiles: jax.Array
    multipliers: jax.Array  # float32 [matrices, groups along N, K in whole tiles]
    row_scales: jax.Array  # float32 [matrices, N in whole tiles]: what the epilogue applies, each matrix's largest

    @classmethod
    def of(cls, w: Prepared, problem: MatmulProblem) -> Self:
        (row_scales, float_scales), spec = w.floats(), SPECS[problem.format]
        scales = row_scales[:, None]
        if has_groups(spec):
            assert float_scales is not None
            scales *= pad_to(scales_by_row(float_scales, spec.block_rows, problem.k).mT, row_scales.shape[-1])
        largest = jnp.max(abs(scales), (1, 2), keepdims=True, where=jnp.isfinite(scales), initial=_SMALLEST_NORMAL)
        return cls(w.tiles, scales / largest, jnp.broadcast_to(largest[:, 0], (len(scales), problem.n_tiles * TILE_N)))


def has_groups(spec: Spec) -> bool:
    """Says whether a row has a multiplier for each of its scale groups, and not one for all of it."""
    return spec.has_float_scales and spec.block is not None


def unsupported_reason(problem: MatmulProblem) -> str | None:
    """Returns why a dgrad needs more of the weight's bits than the decoder keeps, or None."""
    precision, is_bfloat16 = problem.options.precision, problem.x_type == jnp.bfloat16
    if (
        SPECS[problem.format].is_mx
        or precision is Precision.BFLOAT16
        or (is_bfloat16 and precision is Precision.DEFAULT)
    ):
        return None
    needs = 'precision="highest"' if is_bfloat16 else f"a {problem.x_type} cotangent"
    return f"the dgrad kernel may round {problem.format} to bfloat16, and {needs} needs more bits"
