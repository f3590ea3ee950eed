"""This module brings a matmul's activations, weight and scales into the form that Hopper's loader reads.

A kernel may write the activations just before the matmul, in the same custom call. To *fold* MX scales is to multiply
them into E4M3 elements, under one scale for each row (cc/kernels/common/format/fold_scales.cuh).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.array.prepared import Prepared
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends.activations import along_k
from jax_blockscale.backends.cuda.backend import CudaBackend
from jax_blockscale.backends.cuda.sm90.matmul import dequant_to_fp8, quantize
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats, Scaling
from jax_blockscale.backends.cuda.sm90.matmul.quantize import PlainOperand
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu import quantize as portable_quantize
from jax_blockscale.backends.gpu.kernel import Buffer, Kernel, Parameters
from jax_blockscale.backends.gpu.matmul.multipliers import DgradWeight
from jax_blockscale.backends.gpu.matmul.operands import GROUP_K, as_terms
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Spec

_FOLD_THREADS = 128
# From this many activations, their kernel gains more from its L1 than the matmul does from starting beside it.
_MANY_ACTIVATIONS = 1 << 24
# From this M, or this many results, scales are transposed first. Gathering them down the rows would take longer.
_TRANSPOSING_M, _TRANSPOSING_RESULTS = 2048, 1 << 23


class Activations(NamedTuple):
    values: Buffer | None  # 16-bit terms, or E4M3 codes padded to whole groups of K; None if TMA loads none
    scales: Buffer | None = None  # float32 scales, for each row or scale group
    block_scales: Buffer | None = None  # the MX scale bytes of rows that could not be folded
    scales_by_group: bool = False  # `scales` is [batch, groups, M], and not [batch, M, groups]


class Weight(NamedTuple):
    tiles: jax.Array
    row_scales: jax.Array
    scales: jax.Array | None = None  # float32 scales, where they vary along K
    block_scales: jax.Array | None = None  # the MX scale bytes of rows that could not be folded
    scales_by_group: bool = False  # `scales` is [matrices, groups, N], and not [matrices, N, groups]


def activations(
    backend: CudaBackend, problem: MatmulProblem, x: Operand, bounds: jax.Array | None
) -> tuple[list[Kernel], Activations]:
    """Returns the kernel that writes the activations, if one is needed, and what the matmul kernel reads.

    `bounds` are those of a K-grouped matmul whose operands are still to be quantized, or of a dgrad that shares x.
    """
    formats = OperandFormats.of(problem)
    if formats.layout is Layout.BF16:
        assert not isinstance(x, QuantizedArray)
        return [], Activations(as_terms(x, formats))

    assert formats.x_format is not None
    spec, k = SPECS[formats.x_format], round_up(problem.k, GROUP_K)
    is_transposed = problem.options.x_is_transposed
    if isinstance(x, QuantizedArray) and formats.folds_x:
        kernel = _fold(x.to_packed(), spec, k)
    elif isinstance(x, QuantizedArray):
        data, scales, _ = x.to_packed()
        by_group = problem.m >= _TRANSPOSING_M or problem.m * problem.n >= _TRANSPOSING_RESULTS
        return [], Activations(pad_to(data, k), scales.mT if by_group else scales, scales_by_group=by_group)
    elif problem.is_m_grouped and bounds is not None and _is_shared(problem, x):
        return [], _shared_cotangent(backend, x, bounds)[0]
    elif formats.folds_x or is_transposed:  # XLA cancels the two transposes
        kernel = quantize.kernel(PlainOperand(x.mT if is_transposed else x, is_transposed, spec, False, k, bounds))
    else:
        kernel = portable_quantize.quantize(along_k(x, spec), spec.scale.rules[0], x, None, None, for_mma=True)
    codes, float_scales, *block_scales = kernel.results
    written = Activations(codes, float_scales, next(iter(block_scales), None), scales_by_group=True)
    return [_before_matmul(kernel, problem)], written


def weight(
    backend: CudaBackend, problem: MatmulProblem, w: Prepared | jax.Array, bounds: jax.Array | None
) -> Weight | DgradWeight:
    """Returns the weight that the matmul kernel reads: `w` itself, its decoding to FP8, or a dgrad's form."""
    formats = OperandFormats.of(problem)
    if not isinstance(w, Prepared):
        return _quantized_weight(backend, problem, w, bounds)
    if formats.is_dgrad:
        return DgradWeight.of(w, problem)
    if formats.is_dequantized:
        tiles, row_scales, block_scales = backend.launch(dequant_to_fp8.kernel(w, problem))
        return Weight(tiles, row_scales, block_scales=block_scales)
    if formats.w_scaling is Scaling.ROW:
        return Weight(w.tiles, w.row_scales)
    assert w.float_scales is not None
    by_group = formats.w_scaling is Scaling.GROUP and problem.m >= _TRANSPOSING_M
    return Weight(w.tiles, w.row_scales, w.float_scales.mT if by_group else w.float_scales, scales_by_group=by_group)


def _quantized_weight(backend: CudaBackend, problem: MatmulProblem, w: jax.Array, bounds: jax.Array | None) -> Weight:
    """Applies `weight_format`. That is a call of its own, since a matmul reads its weight before it waits."""
    assert problem.options.weight_format is not None
    if bounds is not None and _is_shared(problem, w):
        return _shared_cotangent(backend, w, bounds)[1]
    spec, capacity = SPECS[problem.options.weight_format], problem.k_tiles * TILE_K
    plain = PlainOperand(w, not problem.w_is_transposed, spec, True, capacity, bounds)
    tiles, scales, *block_scales = backend.launch(quantize.kernel(plain))
    return Weight(tiles, scales, block_scales=block_scales[0]) if spec.is_mx else _under_float_scales(tiles, scales)


def _is_shared(problem: MatmulProblem, cotangent: jax.Array) -> bool:
    return problem.options.shares_cotangent and cotangent.dtype.itemsize == 2


def _shared_cotangent(backend: CudaBackend, cotangent: jax.Array, bounds: jax.Array) -> tuple[Activations, Weight]:
    """Returns a ragged matmul's cotangent as its dgrad's activations, and as its wgrad's weight.

    Each of the two calls this with the same arguments, and XLA merges the identical custom calls into one.
    """
    tiles, column_scales, codes, row_scales = backend.launch(quantize.both_axes(cotangent, bounds))
    return Activations(codes, row_scales, scales_by_group=True), _under_float_scales(tiles, column_scales)


def _under_float_scales(tiles: jax.Array, scales: jax.Array) -> Weight:
    matrices, n_tiles, *_ = tiles.shape
    return Weight(tiles, jnp.ones((matrices, n_tiles * TILE_N), jnp.float32), scales, scales_by_group=True)


def _before_matmul(kernel: Kernel, problem: MatmulProblem) -> Kernel:
    """Returns `kernel` changed so that the matmul can start beside it, by programmatic dependent launch (PDL)."""
    x_batch = 1 if problem.is_k_grouped else problem.batch
    return dataclasses.replace(
        kernel,
        headers=[*kernel.headers, "common/ptx/pdl.cuh"],
        body=f"pdl_launch_dependents();\n  {kernel.body}",
        max_carveout=x_batch * problem.m * problem.k < _MANY_ACTIVATIONS,
    )


def _fold(x: Packed, spec: Spec, k: int) -> Kernel:
    """Returns the kernel that gives each row of MX activations E4M3 codes under one float32 scale."""
    batch, m, blocks = x.scales.shape
    parameters = Parameters()
    arguments = (
        parameters.operand(x.data),
        parameters.operand(x.scales),
        parameters.result(jax.ShapeDtypeStruct((batch, m, k), jnp.uint8)),
        parameters.result(jax.ShapeDtypeStruct((batch, m, 1), jnp.float32)),
        parameters.result(jax.ShapeDtypeStruct((batch, spec.blocks(k), m), jnp.uint8)),
        parameters.struct("FoldedRows", count=m, blocks=blocks, folded_blocks=spec.blocks(k)),
    )
    body = f"fold_row<{cpp.encoding(spec.element)}, {_FOLD_THREADS}>({', '.join(arguments)});"
    return Kernel("jbs_fold_rows", ["common/quantize/fold_rows.cuh"], body, batch * m, _FOLD_THREADS, parameters)
