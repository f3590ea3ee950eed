"""This module decodes an MX weight to FP8 in a kernel of its own, before a matmul with a large M.

On FP8 tensor cores, every CTA would otherwise decode the same tiles again. `explain` shows this as `expands=True`.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats, Scaling
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format

TILE_BLOCKS = TILE_K // 32  # MX blocks along K in one tile
_MIN_M = 2048
_BLOCK_TILES, _THREADS = 4, 128


def after_dequantizing(problem: MatmulProblem) -> MatmulProblem:
    """Returns the matmul that is left after decoding the weight, or `problem` if that is not worth doing.

    The decoded weight is scratch memory, which is never larger than x and the result together in bfloat16.
    """
    formats, (_, m, n), k = OperandFormats.of(problem), problem.out_shape, problem.k
    decodes = formats.layout is Layout.FP8 and not formats.is_in_place and problem.options.config is None
    if not decodes or problem.is_m_grouped or m < _MIN_M or n * k > 2 * m * (n + k):
        return problem
    return dataclasses.replace(problem, w_type=Format.FP8_ROW, dequantized_from=problem.format)


def kernel(weight: prepared.Prepared, problem: MatmulProblem) -> Kernel:
    """Returns the kernel that writes the E4M3 tiles, their row scales, and the block scales of their deep rows.

    A *deep* row is one whose scales lie too far apart to fold into one (cc/kernels/common/format/fold_scales.cuh).
    """
    assert problem.dequantized_from is not None
    (batch, rows, k_tiles, _), parameters = weight.tiles.shape, Parameters()
    row_blocks = ceil_div(problem.k_tiles, _BLOCK_TILES)
    tiles = (batch, rows, problem.k_tiles, prepared.tile_bytes(SPECS[problem.format]))
    arguments = (
        parameters.operand(weight.tiles),
        f"(const float*){parameters.operand(weight.row_scales)}",
        parameters.result(jax.ShapeDtypeStruct(tiles, jnp.uint8)),
        parameters.result(jax.ShapeDtypeStruct(weight.row_scales.shape, jnp.float32)),
        parameters.result(jax.ShapeDtypeStruct((batch, problem.k_tiles * TILE_BLOCKS, rows * TILE_N), jnp.uint8)),
        parameters.struct(
            "DequantShape", rows=rows, k_tiles=k_tiles, fp8_k_tiles=problem.k_tiles, row_blocks=row_blocks
        ),
    )
    encoding = cpp.encoding(SPECS[problem.dequantized_from].element)
    tiny_is_deep = OperandFormats.of(problem).x_scaling is Scaling.GROUP
    body = f"dequant_to_fp8<{encoding}, {_BLOCK_TILES}, {int(tiny_is_deep)}>({', '.join(arguments)});"
    return Kernel(
        "jbs_expand", ["common/quantize/dequant_to_fp8.cuh"], body, batch * rows * row_blocks, _THREADS, parameters
    )
