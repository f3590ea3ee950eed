"""The primitives of `matmul` and `ragged_dot`, and what each shard does for them. derivatives.py has their rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.epilogue import lowering as epilogue_lowering
from jax_blockscale.ops.epilogue.lowering import whole_shape
from jax_blockscale.ops.matmul import lowering as matmul_lowering
from jax_blockscale.ops.matmul.operands import Call
from jax_blockscale.ops.matmul.operands_m_grouped import RaggedCall, masked
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.quantize import lowering as conversion_lowering
from jax_blockscale.precision import rounded
from jax_blockscale.sharding.axes import Axes, Cuts, whole_blocks, with_batch


def product(
    call: Call, operands: Sequence[jax.Array], program: Program, cuts: Cuts = (), training: Training | None = None
) -> Any:
    """The program's results. `cuts` of the product's last axes are a wish.

    `training` marks a tangent: it changes no value, only how the product is transposed. A quantized `w` that is
    blocked along N, as in an input gradient, is expanded just before its use.
    """
    return OPERATIONS[call.op](call, training, *operands, program=program, cuts=tuple(cuts))


def _result(call: Call, training: Training | None, *operands: jax.Array, program: Program, cuts: Cuts) -> Any:
    return program.result_types(whole_shape(call.shape, jax.tree.leaves((call.bias, operands))))


def _axes(result: Any, call: Call, training: Training | None, *operands: Any, program: Program, cuts: Cuts) -> Axes:
    (*_, rows, depth), columns = call.x.shape, call.w.shape[-1]
    limits = {"n": epilogue_lowering.column_pieces(program, columns)}
    if call.options.input_format is not None:
        spec = SPECS[call.options.input_format]
        limits |= {"m": whole_blocks(rows, spec.block_rows), "k": whole_blocks(depth, spec.block or 1)}
    operand_names, result_names = epilogue_lowering.axis_names(program)
    # No axis of the seed is cut: the result may lack its batch axes.
    names = (call.axis_names, jax.tree.map(lambda seed: "_ " * seed.ndim, training), *operand_names)
    axes = Axes.of(((call, training, *operands), names), (result, result_names), "e m n k", limits)
    return replace(axes, late=len(operands), scatters=True, stays="e").wanting(with_batch("m n", len(cuts)), cuts)


def _implement(
    whole: Call, training: Training | None, *operands: jax.Array, program: Program, cuts: Cuts, site: Site
) -> Any:
    shards = site.shards
    call = _with_contracted_blocks(whole.on_shard(shards), site)
    if not (summed := shards.axes("e", "k")):
        shape = whole_shape(call.shape, jax.tree.leaves((call.bias, operands)))
        program, operands = epilogue_lowering.on_shard(program, operands, shape, shards)
        return matmul_lowering.implement(call, operands, program, site)

    (partial,) = matmul_lowering.implement(_for_partial_sum(call, site), (), Program.cast(FLOAT32), site)
    y = shards.sum(partial, with_batch("m n", partial.ndim), summed)
    if isinstance(whole, RaggedCall) and not program.only_casts:
        program, operands = masked(program, operands, whole.kept_after_sum(shards, y.shape[-2]))
    site = replace(site, shards=shards.after_sum)
    return epilogue_lowering.implement(
        y, *operands, program=program, implementation=call.options.implementation, site=site
    )


def _with_contracted_blocks(call: Call, site: Site) -> Call:
    if not isinstance(call.w, QuantizedArray) or call.w.axis == -2:
        return call
    # Without the barrier XLA may expand every layer's weight long before its cotangent arrives.
    x, w = lax.optimization_barrier((call.x, call.w))
    x = rounded(x, call.options.precision)
    dtype = x.dtype if x.dtype == jnp.bfloat16 and not call.options.is_highest else FLOAT32
    backend = conversion_lowering.choose("dequantize", w, call.options.implementation, site)
    return replace(call, x=x, w=conversion_lowering.dequantize(backend, w, dtype))


def _for_partial_sum(call: Call, site: Site) -> Call:
    """One shard of K adds the bias, and scales that span K come from all of them."""
    shards, options = site.shards, call.options
    if call.bias is not None:
        call = replace(call, bias=jnp.where(shards.index("k") == 0, call.bias, 0))
    if options.input_format is not None and shards.axes("k") and call.x.size:
        assert not isinstance(call.x, QuantizedArray)
        backend, _ = registry.choose(options.implementation, site.platform, site.target)
        across = (shards.axes("m"), shards.axes("k"))
        x = conversion_lowering.quantize_shard(backend, call.x, options.input_format, across, tensor_scale="row")
        call = replace(call, x=x, options=replace(options, input_format=None))
    return call


OPERATIONS = {kind.op: Operation(kind.op, _result, _implement, _axes) for kind in (Call, RaggedCall)}
