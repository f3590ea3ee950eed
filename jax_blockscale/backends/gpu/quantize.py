"""This module plans and writes the GPU kernels that quantize and dequantize.

A *row* runs along the blocked axis. A CTA takes a *tile* of some rows by 128 values, and each thread a *run* of
adjacent values in one row, as in cc/kernels/common/quantize/partition.cuh.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.packed import Packed
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters
from jax_blockscale.backends.interface import QuantizeProblem

_TILE_LENGTH = 128
_LONGEST_RUN = 32
# Small arrays take shorter runs, to keep this many threads busy.
_BUSY_THREADS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Partition:
    """A `Partition` says how a kernel shares out a problem among its CTAs and threads."""

    problem: QuantizeProblem
    run: int  # values in a thread's run
    rows: int  # rows in a CTA's tile
    for_mma: bool = False  # each row is padded to a multiple of 128, and scales are [batch, blocks, rows]

    @property
    def capacity(self) -> int:
        return capacity(self.problem, _TILE_LENGTH if self.for_mma else _LONGEST_RUN)

    def kernel(self, name: str, call: str, operands: Sequence[jax.Array | None], results: list[Any]) -> Kernel:
        """Returns the kernel that calls `call` with the operands, the results and the sizes. An operand may be None."""
        problem, parameters = self.problem, Parameters()
        if max(problem.rows, problem.length) > MAX_SIZE:
            raise ValueError(
                f"{name} takes up to {MAX_SIZE} rows and columns; split this {problem.plain_type.shape} array"
            )
        row_tiles, length_tiles = -(-problem.rows // self.rows), -(-problem.length // _TILE_LENGTH)
        blocks, threads = problem.batch * row_tiles * length_tiles, self.rows * _TILE_LENGTH // self.run
        arguments = [
            *map(parameters.operand, operands),
            *map(parameters.result, results),
            parameters.struct(
                "Matrices",
                rows=problem.rows,
                length=problem.length,
                capacity=self.capacity,
                blocks=problem.spec.blocks(problem.length),
                row_tiles=row_tiles,
                length_tiles=length_tiles,
                tiles=blocks,
            ),
        ]
        partition = cpp.designated(
            element=cpp.encoding(problem.spec.element),
            block=problem.spec.block or 0,
            block_rows=problem.spec.block_rows,
            run=self.run,
            rows=self.rows,
            is_transposed=problem.is_transposed,
            is_aligned=problem.plain_type.shape[-1] % 8 == 0,  # so every row starts on 16 bytes
            scales_by_block=self.for_mma,
        )
        preamble = f"constexpr Partition P{partition};"
        body = f"{call}({', '.join(arguments)});"
        return Kernel(f"jbs_{name}", [f"common/quantize/{name}.cuh"], body, blocks, threads, parameters, preamble)


def capacity(problem: QuantizeProblem, run: int = _LONGEST_RUN) -> int:
    """Returns the codes in a row as the kernels store it. A block that is a whole row is padded to whole runs."""
    spec, length = problem.spec, problem.length
    return -(-length // run) * run if spec.block is None else spec.capacity(length)


def needs_row_amax(problem: QuantizeProblem) -> bool:
    """Says whether `quantize` must be given each row's largest magnitude."""
    return problem.spec.block is None and problem.is_transposed


def find_amax(problem: QuantizeProblem, x: jax.Array) -> Kernel:
    """Returns the kernel that finds the largest magnitude in each row of each tile.

    It is the first pass for a format whose scales depend on whole rows.
    """
    spec = problem.spec
    result = jax.ShapeDtypeStruct((problem.batch, -(-problem.length // _TILE_LENGTH), problem.rows), jnp.float32)
    call = f"Quantize<P, {spec.scale.value.name}, Rule::kNearest, {problem.dtype.name}>::find_amax"
    run = spec.block_rows if spec.block_rows > 1 else _LONGEST_RUN
    return Partition(problem, run, rows=64).kernel("quantize", call, [x], [result])


def quantize(
    problem: QuantizeProblem,
    rule: str,
    x: jax.Array,
    row_values: jax.Array | None,
    seeds: jax.Array | None,
    for_mma: bool = False,
) -> Kernel:
    """Returns the kernel that writes the codes and the scales of `x`.

    `row_values` holds each row's tensor scale, or its largest magnitude where `needs_row_amax`. `seeds` asks for
    stochastic rounding. `for_mma` asks for the form that Hopper's matmul reads (see `Partition`).
    """
    spec = problem.spec
    by_rows = spec.block is None and not problem.is_transposed
    needs_whole_blocks = spec.block_rows > 1 or rule == "mse"
    run = min(spec.block or _LONGEST_RUN, _LONGEST_RUN) if needs_whole_blocks else _LONGEST_RUN
    if by_rows:
        partition = Partition(problem, 16, 32, for_mma)
    elif problem.is_transposed or needs_whole_blocks:  # 64 rows of float32 fill a static shared array
        partition = Partition(problem, run, max(spec.block_rows, 64), for_mma)
    else:  # only a division is worth spreading over 32 values, whose codes then take two stores
        run = 16 if spec.is_mx else run
        while run > 8 and math.prod(problem.plain_type.shape) < run * _BUSY_THREADS:
            run //= 2
        partition = Partition(problem, run, run, for_mma)
    data = jax.ShapeDtypeStruct((problem.batch, problem.rows, partition.capacity * spec.element.bits // 8), jnp.uint8)
    call = f"Quantize<P, {spec.scale.value.name}, {cpp.rule(rule)}, {problem.dtype.name}>::run{'_rows' * by_rows}"
    kernel = partition.kernel("quantize", call, [x, row_values, seeds], [data, problem.packed_types.scales])
    return dataclasses.replace(kernel, blocks=problem.batch * problem.rows) if by_rows else kernel


def dequantize(problem: QuantizeProblem, packed: Packed, limit: float) -> Kernel:
    partition = Partition(problem, run=32, rows=64) if problem.is_transposed else Partition(problem, run=8, rows=16)
    call = f"dequantize<P, {problem.spec.scale.value.name}, {np.float32(limit).view(np.uint32):#x}>"
    return partition.kernel("dequantize", call, packed, [problem.plain_type])
