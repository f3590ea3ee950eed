"""This module writes the kernels that quantize a plain operand straight into the form that Hopper's FP8 matmul reads.

Each reads its operand once, with either axis innermost, and so takes the place of quantizing, transposing, repacking
and folding. cc/kernels/sm90/quantize/row_pairs.cuh defines rows, runs and spans.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul.operands import GROUP_K
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format, Spec
from jax_blockscale.problems.groups import aligned_bounds, aligned_capacity, expert_of_rows

FORMATS = (Format.FP8_1X128, Format.FP8_128X128, Format.MXFP8_E4M3, Format.MXFP8_E5M2)

_RUN = 32
_THREADS, _RESIDENT_BLOCKS = 256, 4
_MAX_CLUSTER = 8
_LONG_SEGMENT = 1.1  # a cluster should hold a segment of this many times the mean length


def after_quantizing(problem: MatmulProblem) -> MatmulProblem:
    """Returns the matmul that is left once any `weight_format` has been applied, and the segments have been aligned."""
    if (format := problem.options.weight_format) is None:
        return problem
    if problem.is_k_grouped:
        problem = dataclasses.replace(problem, k=aligned_capacity(problem.k, problem.batch))
    if SPECS[format].is_mx:
        problem = dataclasses.replace(problem, w_type=Format.FP8_ROW, dequantized_from=format)
    return problem


@dataclasses.dataclass(frozen=True)
class PlainOperand:
    """A `PlainOperand` is a matmul's x or weight before it is quantized along K."""

    values: jax.Array  # [matrices, rows, K], or [matrices, K, rows] if `is_transposed`
    is_transposed: bool
    spec: Spec
    is_weight: bool  # the codes are to be a weight's tiles, and not row-major
    capacity: int  # the codes in a row of the result
    # In a K-grouped matmul, these are the segments of `values`. The result's lie at `aligned_bounds(bounds)`.
    bounds: jax.Array | None = None

    @property
    def rows(self) -> int:
        return self.values.shape[-1 if self.is_transposed else -2]

    @property
    def length(self) -> int:
        return self.values.shape[-2 if self.is_transposed else -1]

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, TILE_N) if self.is_weight else self.rows


def kernel(operand: PlainOperand) -> Kernel:
    """Returns the kernel that writes an operand's E4M3 codes, and then its scales.

    - Float32 scales are `[matrices, groups, blocks of rows]`.
    - MXFP8 has row scales, `[matrices or segments, rows]`, and deep rows' block scales, `[matrices, blocks, rows]`.
    """
    if operand.spec.is_mx:
        return _folded(operand)
    return _by_groups(operand, "float_scales", f"quantize_groups<P, {operand.spec.block_rows}>")


def both_axes(cotangent: jax.Array, bounds: jax.Array) -> Kernel:
    """Returns the kernel that quantizes a ragged matmul's 16-bit `[1, M, N]` cotangent to `fp8_1x128` along each axis.

    It writes the wgrad's weight and then the dgrad's activations, each as `kernel` does. Rows that lie outside `bounds`
    are left unwritten.
    """
    _, m, n = cotangent.shape
    operand = PlainOperand(cotangent, True, SPECS[Format.FP8_1X128], True, aligned_capacity(m, len(bounds) - 1), bounds)
    codes = jax.ShapeDtypeStruct((1, m, round_up(n, GROUP_K)), jnp.uint8)
    scales = jax.ShapeDtypeStruct((1, ceil_div(n, GROUP_K), m), jnp.float32)
    return _by_groups(operand, "both_axes", f"QuantizeBothAxes<P, {cotangent.dtype.name}>::run", codes, scales)


def _by_groups(operand: PlainOperand, name: str, call: str, *more_results: jax.ShapeDtypeStruct) -> Kernel:
    """Returns a kernel whose spans are scale groups, and whose scales are float32."""
    groups, block_rows, table = operand.capacity // GROUP_K, operand.spec.block_rows, None
    if (bounds := operand.bounds) is not None:
        aligned, to = aligned_bounds(bounds), GROUP_K * jnp.arange(groups, dtype=jnp.int32)
        segment = expert_of_rows(aligned // GROUP_K, groups)
        first = to - (aligned - bounds)[segment]
        table = jnp.stack([first, first + jnp.minimum(bounds[1:][segment] - first, GROUP_K), to], axis=-1)
    scales = jax.ShapeDtypeStruct((len(operand.values), groups, ceil_div(operand.rows, block_rows)), jnp.float32)
    partition = _Partition(operand, runs=GROUP_K // _RUN, cluster_blocks=1, spans=groups, span_length=GROUP_K)
    return partition.kernel(name, call, table, scales, *more_results)


def _folded(operand: PlainOperand) -> Kernel:
    matrices, segments, length, table = len(operand.values), 1, operand.length, None
    if (bounds := operand.bounds) is not None:
        table = jnp.stack([bounds[:-1], bounds[1:], aligned_bounds(bounds)[:-1]], axis=-1)
        segments = len(table)
        length = min(length, math.ceil(_LONG_SEGMENT * length / segments))

    # Take the most rows whose spans still fit in one pass. Clusters are slower than lone CTAs, but a transposed operand
    # gains more from the wider loads that they allow.
    row_runs = ceil_div(length, _RUN)
    most_runs, cluster_blocks = (32, _MAX_CLUSTER) if operand.is_transposed else (128, 1)
    runs = min(max(1 << (ceil_div(row_runs, cluster_blocks) - 1).bit_length(), _MAX_CLUSTER), most_runs)
    partition = _Partition(operand, runs, min(ceil_div(row_runs, runs), _MAX_CLUSTER), segments, operand.length)

    row_scales = jax.ShapeDtypeStruct((matrices * segments, operand.padded_rows), jnp.float32)
    block_scales = jax.ShapeDtypeStruct((matrices, operand.capacity // _RUN, operand.padded_rows), jnp.uint8)
    call = f"QuantizeFolded<P, {operand.values.dtype.name}>::run"
    return partition.kernel("folded", call, table, row_scales, block_scales)


@dataclasses.dataclass(frozen=True)
class _Partition:
    """A `_Partition` says how a kernel shares out an operand among its clusters and threads."""

    operand: PlainOperand
    runs: int  # threads along each row pair of a CTA
    cluster_blocks: int
    spans: int
    span_length: int  # unless a table lists the spans

    def kernel(self, name: str, call: str, table: jax.Array | None, *results: jax.ShapeDtypeStruct) -> Kernel:
        operand, pairs = self.operand, _THREADS // self.runs
        matrices, rows, parameters = len(operand.values), operand.padded_rows, Parameters()
        tiles = (rows // TILE_N, operand.capacity // TILE_K, TILE_N * TILE_K)
        codes = jax.ShapeDtypeStruct((matrices, *(tiles if operand.is_weight else (rows, operand.capacity))), jnp.uint8)
        row_blocks = ceil_div(rows, 2 * pairs)
        arguments = (
            *map(parameters.operand, (operand.values, table)),
            *map(parameters.result, (codes, *results)),
            parameters.struct(
                "OperandShape",
                rows=operand.rows,
                length=operand.length,
                padded_rows=rows,
                capacity=operand.capacity,
                row_blocks=row_blocks,
                spans=self.spans,
                span_length=self.span_length,
            ),
        )
        partition = cpp.designated(
            element=cpp.encoding(operand.spec.element),
            pairs=pairs,
            runs=self.runs,
            cluster_blocks=self.cluster_blocks,
            is_transposed=operand.is_transposed,
            is_aligned=operand.values.shape[-1] % 8 == 0,
            writes_tiles=operand.is_weight,
        )
        return Kernel(
            f"jbs_quantize_{name}",
            [f"sm90/quantize/{name}.cuh"],
            f"{call}({', '.join(arguments)});",
            blocks=matrices * row_blocks * self.spans * self.cluster_blocks,
            threads=_THREADS,
            parameters=parameters,
            preamble=f"using namespace sm90;\nconstexpr OperandPartition P{partition};",
            cluster_blocks=self.cluster_blocks,
            resident_blocks=_RESIDENT_BLOCKS,
        )
