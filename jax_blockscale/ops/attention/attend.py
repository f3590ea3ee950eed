"""This module runs attention, and its tangent, on each shard of the sequences and heads.

The JVP rule is outside `per_shard`, so that the backward pass is given the forward pass's output, and does not compute
it again. In the axes' names, b is the batch, n the query heads, and g the KV heads.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.ops.attention.derivatives import Arrays, attention_tangent
from jax_blockscale.ops.attention.primitive import attention, output_type
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.autodiff import is_perturbed
from jax_blockscale.ops.core.per_shard import per_shard
from jax_blockscale.ops.core.saveable import StandIn, saveable
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, key_count
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards

_OUTPUT_AXES = AttentionOutput._make(["b _ n _", "b _ n"])


@functools.partial(jax.jit, static_argnames="options")
def attend(operands: AttentionOperands, options: AttentionOptions) -> AttentionOutput:
    """Computes attention on checked operands, whose sequences and heads may be sharded."""
    key, value = map(arguments.as_constant, (operands.key, operands.value))
    return _sharded(options, operands._replace(key=key, value=value))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sharded(options: AttentionOptions, operands: AttentionOperands) -> AttentionOutput:
    def local(shards: Shards, operands: AttentionOperands) -> AttentionOutput:
        return attention(*_with_own_kv_heads(operands, options, shards), options=options)

    result = output_type(*operands, options=options)
    axes = _axes((operands, _operand_axes(operands, options)), (result, _OUTPUT_AXES))
    return per_shard(local, (operands,), result, axes)


def _sharded_jvp(
    options: AttentionOptions, primals: tuple[AttentionOperands], tangents: tuple[AttentionOperands]
) -> tuple[AttentionOutput, AttentionOutput]:
    def local(shards: Shards, operands: AttentionOperands, output: AttentionOutput, moving: Arrays) -> jax.Array:
        own = _with_own_kv_heads(operands._replace(**moving), options, shards)
        moving = {name: getattr(own, name) for name in moving}
        return attention_tangent(_with_own_kv_heads(operands, options, shards), output, moving, options=options)

    (operands,) = primals
    batch, queries, heads, size = operands.query.shape
    scores = StandIn.of_batched(batch * heads, queries, size, key_count(operands, options), operands.query.dtype)
    output = saveable(_sharded(options, operands), scores)
    zeros = AttentionOutput._make(zero_from_primal(x, symbolic_zeros=True) for x in output)
    if not (moving := {name: x for name, x in tangents[0]._asdict().items() if _is_moving(x)}):
        return output, zeros
    names, result = _operand_axes(operands, options), output_type(*operands, options=options).out
    given, given_axes = (operands, output, moving), (names, _OUTPUT_AXES, {x: getattr(names, x) for x in moving})
    tangent = per_shard(local, given, result, _axes((given, given_axes), (result, _OUTPUT_AXES.out)))
    return output, zeros._replace(out=types.sharded_as(tangent, jax.typeof(output.out)))


_sharded.defjvp(_sharded_jvp, symbolic_zeros=True)


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, QuantizedArray) and is_perturbed(tangent)


def _operand_axes(operands: AttentionOperands, options: AttentionOptions) -> AttentionOperands:
    kv_axes = f"{'b' if operands.page_table is None else '_'} g _ _" if options.is_cache else "b _ g _"
    return AttentionOperands._make(
        ["b _ n _", kv_axes, kv_axes, "b n _ _", "b n _ _", "b n", "b _", "b _", "b", "b", "b _", "b _"]
    )


def _axes(operands: tuple[Any, Any], results: tuple[Any, Any]) -> Axes:
    return Axes.of(operands, results, "b n g", tied_axes=(("g", "n"),))


def _with_own_kv_heads(operands: AttentionOperands, options: AttentionOptions, shards: Shards) -> AttentionOperands:
    """Returns the operands with only the KV heads that this shard's query heads use.

    Where the KV heads cannot be sharded as the query heads are, each shard is given them all, and picks its own.
    """
    axis = 1 if options.is_cache else 2
    heads, kv_heads = operands.query.shape[2], operands.key.shape[axis]
    if kv_heads == 1 or shards.count("g") == shards.count("n"):
        return operands
    gqa_group = heads * shards.count("n") // kv_heads
    picks = (shards.index("n") * heads + jnp.arange(0, heads, math.gcd(heads, gqa_group))) // gqa_group
    key, value = (kv[(slice(None),) * axis + (picks,)] for kv in (operands.key, operands.value))
    return operands._replace(key=key, value=value)
