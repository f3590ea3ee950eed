"""This module declares a matmul's sizes, weight, scheduler and epilogue as the C++ objects of cc/kernels/common."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.backends.gpu.cpp import Object, as_tuple
from jax_blockscale.backends.gpu.epilogue.operands import Declarations, Input, Output
from jax_blockscale.backends.gpu.kernel import Parameters
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, Reader, Writer
from jax_blockscale.backends.gpu.matmul.multipliers import DgradWeight, has_groups
from jax_blockscale.backends.gpu.matmul.operands import OperandFormats
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.problems.groups import Groups, Segments

EPILOGUE_HEADERS = ("common/epilogue/operations.cuh", "common/epilogue/quantizer.cuh")
TILING_FIELDS = (
    *("block_m", "warpgroups_n", "wg_n_tiles", "warpgroups_k", "wg_k_tiles", "stages", "m_granularity"),
    *("chunk_fragments", "unrolls_chunks"),
)


def bias_type(problem: MatmulProblem) -> str:
    return "NoBias" if problem.bias_dtype is None else problem.bias_dtype.name


def declare_sizes(parameters: Parameters, p: MatmulProblem, block_m: int, raster_rows: int) -> str:
    """Passes the matmul's sizes. `raster_rows` is how many rows of x may stay in L2 while the weights stream past."""
    raster_group = max(1, min(raster_rows // block_m, ceil_div(p.m, block_m)))
    return parameters.struct(
        "Problem",
        batch=p.batch,
        m=p.m,
        n=p.n,
        k_tiles=p.k_tiles,
        x_is_batched=p.x_is_batched,
        raster_group=raster_group,
    )


def declare_tiles(parameters: Parameters, p: MatmulProblem, tiles: jax.Array) -> str:
    shape = (p.matrices, p.n_tiles, p.k_tiles, OperandFormats.of(p).tile_bytes)
    return f"(const Decoder::Tile*){parameters.operand(tiles, shape)}"


def declare_row_scales(
    parameters: Parameters, p: MatmulProblem, row_scales: jax.Array, by_segment: bool = False
) -> str:
    """Passes a prepared weight's row scales, which it holds as the bits of their float32 values."""
    shape = (p.batch if by_segment else p.matrices, p.n_tiles * TILE_N)
    return f"(const float*){parameters.operand(row_scales, shape)}"


def declare_dgrad_weight(parameters: Parameters, p: MatmulProblem, w: DgradWeight) -> tuple[str, str]:
    """Passes a dgrad's weight. Returns its tiles, and its `DgradRows` of cc/kernels/common/matmul/dgrad_rows.cuh."""
    formats = OperandFormats.of(p)
    row_tiles = ceil_div(formats.w_spec.capacity(p.n), TILE_K)
    groups = formats.w_spec.blocks(p.n) if has_groups(formats.w_spec) else 1
    tiles = parameters.operand(w.tiles, (p.matrices, p.k_tiles, row_tiles, formats.tile_bytes))
    multipliers = parameters.operand(w.multipliers, (p.matrices, groups, p.k_tiles * TILE_N))
    is_irregular = parameters.operand(w.is_irregular, (p.matrices,))
    shape = parameters.struct("DgradRows::Shape", row_tiles=row_tiles, groups=groups)
    return f"(const Decoder::Tile*){tiles}", f"{{(const Multipliers*){multipliers}, {is_irregular}, {shape}}}"


def declare_unaligned_segments(parameters: Parameters, p: MatmulProblem, groups: Groups | Segments | None) -> str:
    """Passes the `UnalignedSegments` of a plain matmul, which are empty unless it is K-grouped."""
    if not isinstance(groups, Segments):
        return "{}"
    return f"{{{parameters.operand(groups.bounds, (p.batch + 1,))}, {parameters.integer(p.k)}}}"


def declare_scheduler(parameters: Parameters, p: MatmulProblem, groups: Groups | Segments | None, dense: str) -> Object:
    """Returns the scheduler for `groups`, or without any, the one whose template is named `dense`."""
    if groups is None:
        return Object(f"{dense}<C>", "")
    if isinstance(groups, Segments) and p.is_plain:
        return Object("SegmentedScheduler<C, UnalignedSegments<C>>", declare_unaligned_segments(parameters, p, groups))
    if isinstance(groups, Segments):
        return Object("SegmentedScheduler<C>", f"{{{parameters.operand(groups.bounds, (p.batch + 1,))}}}")
    members = (
        parameters.operand(groups.sizes, (p.batch, p.group_counts.groups)),
        parameters.operand(groups.offsets, (p.batch,)),
        parameters.operand(groups.stacks, (p.batch,)),
        parameters.struct("Groups::Counts", groups=p.group_counts.groups, experts=p.group_counts.experts),
    )
    return Object("RaggedScheduler<C>", f"{{{', '.join(members)}}}")


class EpilogueDeclarations:
    """`EpilogueDeclarations` declares a fused epilogue's operands, readers and writers.

    The initialiser of each reader and writer starts with empty braces, which are for its C++ base class.
    """

    def __init__(self, parameters: Parameters, operands: Sequence[jax.Array], tiling: str = "C") -> None:
        self._parameters, self._declare = parameters, Declarations(parameters, operands, columns=2)
        self._tiling = tiling

    def declare(self, plan: Plan[Any]) -> tuple[Object, Object]:
        """Returns a tuple of the plan's readers, and a tuple of its writers."""
        readers = as_tuple([self.reader(*each) for each in plan.readers])
        return readers, as_tuple([self.writer(*each) for each in plan.writers])

    def reader(self, kind: Reader, input: Input) -> Object:
        return self._around(kind, self._declare.input(input))

    def writer(self, kind: Writer, output: Output) -> Object:
        if kind is not Writer.TRANSPOSING:
            return self._around(kind, self._declare.output(output))
        assert isinstance(output.type, jax.ShapeDtypeStruct)
        members = f"{{}}, {self._parameters.result(output.type)}, {self._declare.view(output.view)}"
        return Object(f"{kind}<{self._tiling}, {output.type.dtype.name}, {output.view.type}>", members)

    def _around(self, kind: Reader | Writer, array: Object) -> Object:
        return Object(f"{kind}<{self._tiling}, {array.type}>", f"{{}}, {{{array.members}}}")
