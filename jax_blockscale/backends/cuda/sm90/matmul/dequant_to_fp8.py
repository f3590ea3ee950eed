"""For many tokens on 8-bit tensor cores, an MX weight is decoded once, into scratch memory, and not by every block."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_blockscale.array import prepared as tiling
from jax_blockscale.array.bit_layouts import TILE_ROWS, Layout
from jax_blockscale.backends.cuda.sm90.matmul.codegen import ARCHITECTURE, TILE_BLOCKS
from jax_blockscale.backends.cuda.sm90.matmul.mainloop import Mainloop, Scaling
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.launch import Kernel, Parameters
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format

_MIN_TOKENS = 2048
_BLOCK_TILES, _THREADS = 4, 128


def after_expansion(problem: MatmulProblem) -> MatmulProblem:
    """What is left to multiply. The scratch is never larger than x and the result in bfloat16."""
    loop, (_, m, n), k = Mainloop.of(problem), problem.out_shape, problem.depth
    decodes = loop.layout is Layout.FP8 and not loop.is_in_place and problem.options.config is None
    if not decodes or problem.is_m_grouped or m < _MIN_TOKENS or n * k > 2 * m * (n + k):
        return problem
    return dataclasses.replace(problem, format=Format.FP8_ROW, expanded_from=problem.format)


def expand(weight: tiling.Tiled, expanded: MatmulProblem) -> Sequence[jax.Array]:
    """Returns the E4M3 tiles, their row scales, and the block scales of their deep rows."""
    assert expanded.expanded_from is not None
    (batch, rows, k_tiles, _), parameters = weight.tiles.shape, Parameters()
    row_blocks, row_scales = ceil_div(expanded.k_tiles, _BLOCK_TILES), weight.floats()[0]
    tiles = (batch, rows, expanded.k_tiles, tiling.tile_bytes(SPECS[expanded.format]))
    arguments = (
        parameters.operand(weight.tiles),
        parameters.operand(row_scales),
        parameters.result(jax.ShapeDtypeStruct(tiles, jnp.uint8)),
        parameters.result(jax.ShapeDtypeStruct(row_scales.shape, jnp.float32)),
        parameters.result(jax.ShapeDtypeStruct((batch, expanded.k_tiles * TILE_BLOCKS, rows * TILE_ROWS), jnp.uint8)),
        parameters.scalars("Expansion", (rows, k_tiles, expanded.k_tiles, row_blocks)),
    )
    encoding = arrays.encoding(SPECS[expanded.expanded_from].element)
    tiny_is_deep = Mainloop.of(expanded).x_scaling is Scaling.GROUP
    body = f"expand<{encoding}, {_BLOCK_TILES}, {int(tiny_is_deep)}>({', '.join(arguments)});"
    kernel = Kernel(
        "jbs_expand", ["common/quantize/dequant_to_fp8.cuh"], body, batch * rows * row_blocks, _THREADS, parameters
    )
    return kernel.compiled(ARCHITECTURE)(weight.tiles, weight.row_scales)
