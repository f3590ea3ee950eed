"""For many tokens on 8-bit tensor cores, an MX weight is decoded once, into scratch memory, and not by every block."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_blockscale.array import tiling
from jax_blockscale.array.exponents import exponent_of, power_of_two
from jax_blockscale.array.layouts import Layout
from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.backends.cuda import arrays
from jax_blockscale.backends.cuda.launch import Kernel, Parameters
from jax_blockscale.backends.cuda.sizes import ceil_div, round_up
from jax_blockscale.backends.cuda.sm90.mainloop import Mainloop, Scaling
from jax_blockscale.backends.cuda.sm90.source import ARCHITECTURE
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format

_MIN_TOKENS = 2048
_BLOCK_TILES, _THREADS = 4, 128
_LEAST_BLOCK_EXPONENT = -32


def after_expansion(problem: MatmulProblem) -> MatmulProblem:
    """What is left to multiply. The scratch is never larger than x and the result in bfloat16."""
    loop, (_, m, n), k = Mainloop.of(problem), problem.out_shape, problem.depth
    decodes = loop.layout is Layout.FP8 and not loop.is_in_place and problem.options.config is None
    if not decodes or problem.ragged or m < _MIN_TOKENS or n * k > 2 * m * (n + k):
        return problem
    return dataclasses.replace(problem, format=Format.FP8_ROW if loop.x_scaling is Scaling.ROW else Format.FP8_128X128)


def expand(weight: tiling.Tiled, format: Format, expanded: MatmulProblem) -> tiling.Tiled:
    batch, rows, k_tiles, _ = weight.tiles.shape
    spec, parameters = SPECS[expanded.format], Parameters()
    row_scales, _ = weight.floats()
    row_blocks = ceil_div(expanded.k_tiles, _BLOCK_TILES)
    arguments = (
        parameters.operand(weight.tiles),
        parameters.operand(row_scales),
        parameters.result(jax.ShapeDtypeStruct((batch, rows, expanded.k_tiles, tiling.tile_bytes(spec)), jnp.uint8)),
        parameters.scalars("Expansion", (k_tiles, expanded.k_tiles, row_blocks)),
    )
    body = f"expand<{arrays.encoding(SPECS[format].element)}, {_BLOCK_TILES}>({', '.join(arguments)});"
    kernel = Kernel("jbs_expand", ["common/expand.cuh"], body, batch * rows * row_blocks, _THREADS, parameters)
    (tiles,) = kernel.compiled(ARCHITECTURE)(weight.tiles, weight.row_scales)
    row_scales = jnp.abs(row_scales)
    if spec.block is None:
        return tiling.Tiled.of_floats(tiles, row_scales, None)

    # A block of rows shares what it can of their scales, or tiny weights under large activations would overflow.
    length = row_scales.shape[-1]
    by_block = split_last(pad_to(row_scales, round_up(length, spec.block_rows)), spec.block_rows)
    largest = jnp.max(by_block, axis=-1, keepdims=True, initial=0, where=~jnp.isnan(by_block))
    shared = jnp.clip(exponent_of(largest), _LEAST_BLOCK_EXPONENT, 0)
    block_scales = jnp.broadcast_to(power_of_two(shared), (*shared.shape[:-1], spec.blocks(expanded.depth)))
    return tiling.Tiled.of_floats(tiles, merge_last(by_block * power_of_two(-shared))[..., :length], block_scales)
