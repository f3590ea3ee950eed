"""Defines the primitives of `matmul` and `ragged_dot`, how they may be sharded, and what each shard computes.

A shard of M or N is a matmul of its own. Shards of K or of the experts give float32 partial results, which are summed
before the epilogue runs. autodiff.py has the derivative rules.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import MatmulKind
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.epilogue.lowering import (
    lower_epilogue,
    max_n_shards,
    program_axis_names,
    program_on_shard,
    whole_shape,
)
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.matmul.reordered import in_stored_order
from jax_blockscale.ops.quantize.lowering import quantize_shard
from jax_blockscale.sharding.axes import Axes, MeshAxesByDim, max_shards_for_blocks, with_batch


def bind_matmul(
    operands: MatmulOperands,
    epilogue_operands: Sequence[jax.Array],
    program: Program,
    out_mesh_axes: MeshAxesByDim = (),
    training: Training | None = None,
) -> Any:
    """Binds the primitive for the operands' kind, and returns the program's results.

    `out_mesh_axes` asks for a sharding of the result's last axes, but does not enforce it. `training` tags a tangent:
    it changes no value, only how the matmul is transposed. A quantized `w` may be blocked along N, as it is in a
    dgrad.
    """
    return OPERATIONS[operands.kind](
        in_stored_order(operands), training, *epilogue_operands, program=program, out_mesh_axes=tuple(out_mesh_axes)
    )


def _result(
    operands: MatmulOperands,
    training: Training | None,
    *epilogue_operands: jax.Array,
    program: Program,
    out_mesh_axes: MeshAxesByDim,
) -> Any:
    return program.result_types(whole_shape(operands.shape, jax.tree.leaves((operands.bias, epilogue_operands))))


def _axes(
    result: Any,
    operands: MatmulOperands,
    training: Training | None,
    *epilogue_operands: Any,
    program: Program,
    out_mesh_axes: MeshAxesByDim,
) -> Axes:
    (*_, rows, k), columns, options = operands.x.shape, operands.w.shape[-1], operands.options
    limits = {"m": 0, "n": max_n_shards(program, columns), "k": 0}
    for name, size, format in ("m", rows, options.input_format), ("n", columns, options.weight_format):
        if format is not None:  # the blocks that a shard quantizes must be whole
            limits[name] = math.gcd(limits[name], max_shards_for_blocks(size, SPECS[format].block_rows))
            limits["k"] = math.gcd(limits["k"], max_shards_for_blocks(k, SPECS[format].block or 1))
    operand_names, result_names = program_axis_names(program)
    # No axis of the seed is sharded: the result may lack its batch axes.
    names = (operands.axis_names, jax.tree.map(lambda seed: "_ " * seed.ndim, training), *operand_names)
    axes = Axes.of(((operands, training, *epilogue_operands), names), (result, result_names), "e m n k", limits)
    axes = replace(axes, post_reduce_operands=len(epilogue_operands), may_reduce_scatter=True, pinned_axis="e")
    return axes.with_out_sharding(with_batch("m n", len(out_mesh_axes)), out_mesh_axes)


def _implement(
    whole: MatmulOperands,
    training: Training | None,
    *epilogue_operands: jax.Array,
    program: Program,
    out_mesh_axes: MeshAxesByDim,
    site: Site,
) -> Any:
    shards = site.shards
    operands = whole.on_shard(shards)
    if not (summed := shards.axes("e", "k")):
        shape = whole_shape(operands.shape, jax.tree.leaves((operands.bias, epilogue_operands)))
        program, epilogue_operands = program_on_shard(program, epilogue_operands, shape, shards)
        return lower_matmul(operands, epilogue_operands, program, site)

    (partial,) = lower_matmul(_for_partial_sum(operands, site), (), Program.cast(FLOAT32), site)
    y = shards.reduce(partial, with_batch("m n", partial.ndim), summed)
    program, epilogue_operands = whole.after_reduce(program, epilogue_operands, shards, y.shape[-2])
    site = replace(site, shards=shards.after_reduce)
    return lower_epilogue(
        y, *epilogue_operands, program=program, implementation=operands.options.implementation, site=site
    )


def _for_partial_sum(operands: MatmulOperands, site: Site) -> MatmulOperands:
    """Returns the operands of one partial result: only the first shard of K adds the bias.

    If K is sharded, x is quantized here, since scales that span K come from all its shards.
    """
    shards, options = site.shards, operands.options
    if operands.bias is not None:
        operands = replace(operands, bias=jnp.where(shards.index("k") == 0, operands.bias, 0))
    if options.input_format is not None and shards.axes("k") and operands.x.size:
        assert not isinstance(operands.x, QuantizedArray)
        backend, _ = registry.choose(options.implementation, site.platform, site.target)
        mesh_axes = (shards.axes("m"), shards.axes("k"))
        x = quantize_shard(backend, operands.x, options.input_format, mesh_axes, tensor_scale="row")
        operands = replace(operands, x=x, options=replace(options, input_format=None))
    return operands


# A K-grouped matmul has no primitive: only wgrad's lowering makes one.
OPERATIONS = {
    kind: Operation(kind.value, _result, _implement, _axes) for kind in (MatmulKind.DENSE, MatmulKind.M_GROUPED)
}
