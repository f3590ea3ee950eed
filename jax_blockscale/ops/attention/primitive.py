"""This module has the attention primitive, with its sharding, its derivative and its lowering to a back end."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, Unsupported
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.autodiff import jvp_of_perturbed
from jax_blockscale.ops.core.per_shard import per_shard
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.quantize.lowering import run_repack
from jax_blockscale.precision import Precision
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, key_count
from jax_blockscale.reference.attention import attend as reference
from jax_blockscale.reference.attention.outliers import with_outlier_recompute
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards


@functools.partial(jax.jit, static_argnames="options")
def attend(operands: AttentionOperands, options: AttentionOptions) -> AttentionOutput:
    """Computes attention on checked operands, whose sequences and heads may be sharded.

    In the axes' names, b is the batch, n the query heads, and g the KV heads.
    """
    operands = operands._replace(key=arguments.as_constant(operands.key), value=arguments.as_constant(operands.value))
    heads_axis = 1 if options.is_cache else 2
    kv_axes = f"{'b' if operands.page_table is None else '_'} g _ _" if options.is_cache else "b _ g _"
    names = AttentionOperands._make(
        ["b _ n _", kv_axes, kv_axes, "b n _ _", "b n _ _", "b n", "b _", "b _", "b", "b", "b _", "b _"]
    )

    def local(shards: Shards, operands: AttentionOperands) -> AttentionOutput:
        return _differentiable(options, _with_own_kv_heads(operands, shards, heads_axis))

    result = _output_type(*operands, options=options)
    axes = Axes.of(
        (operands, names), (result, AttentionOutput._make(["b _ n _", "b _ n"])), "b n g", tied_axes=(("g", "n"),)
    )
    return per_shard(local, (operands,), result, axes)


def _with_own_kv_heads(operands: AttentionOperands, shards: Shards, axis: int) -> AttentionOperands:
    """Returns the operands with only the KV heads that this shard's query heads use.

    Where the KV heads cannot be sharded as the query heads are, each shard is given them all, and picks its own.
    """
    heads, kv_heads = operands.query.shape[2], operands.key.shape[axis]
    if kv_heads == 1 or shards.count("g") == shards.count("n"):
        return operands
    gqa_group = heads * shards.count("n") // kv_heads
    picks = (shards.index("n") * heads + jnp.arange(0, heads, math.gcd(heads, gqa_group))) // gqa_group
    key, value = (kv[(slice(None),) * axis + (picks,)] for kv in (operands.key, operands.value))
    return operands._replace(key=key, value=value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(options: AttentionOptions, operands: AttentionOperands) -> AttentionOutput:
    return _attention(*operands, options=options)


def _derivative(
    options: AttentionOptions, primals: tuple[AttentionOperands], tangents: tuple[AttentionOperands]
) -> tuple[AttentionOutput, AttentionOutput]:
    """Returns the output, and the JVP of the unquantized reference, which passes straight through `compute="fp8"`."""
    (operands,) = primals
    is_float32 = operands.query.dtype == jnp.float32 and options.precision is not Precision.BFLOAT16
    precision = lax.Precision.HIGHEST if is_float32 or options.precision is Precision.HIGHEST else lax.Precision.DEFAULT

    def recompute(operands: AttentionOperands) -> AttentionOutput:
        return reference.attend(operands, dataclasses.replace(options, is_fp8=False), precision)

    return _differentiable(options, operands), jvp_of_perturbed(recompute, primals, tangents)[1]


_differentiable.defjvp(_derivative, symbolic_zeros=True)


def _mapped_shape(operands: AttentionOperands) -> tuple[int, ...]:
    """Returns the shape of the axes that `vmap` has put in front."""
    return tuple(jnp.broadcast_shapes(*(leaf.shape[: operands.query.ndim - 4] for leaf in jax.tree.leaves(operands))))


def _output_type(*fields: Any, options: AttentionOptions) -> Any:
    operands = AttentionOperands(*fields)
    shape = (*_mapped_shape(operands), *operands.query.shape[-4:])
    return AttentionOutput._make(
        (jax.ShapeDtypeStruct(shape, operands.query.dtype), jax.ShapeDtypeStruct(shape[:-1], "float32"))
    )


def _with_packed_kv(backend: Backend, operands: AttentionOperands) -> AttentionOperands:
    key, value = (
        run_repack(backend, kv, None) if isinstance(kv, QuantizedArray) else kv for kv in (operands.key, operands.value)
    )
    return operands._replace(key=key, value=value)


def _implement(*fields: Any, options: AttentionOptions, site: Site) -> AttentionOutput:
    """Lowers the primitive to a back end's kernel or to the reference, and reports which it chose."""
    operands = _with_one_batch_axis(AttentionOperands(*fields))
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    if not operands.query.size or not key_count(operands, options):
        backend, reason = None, "an operand is empty"
    kernel = None if backend is None else backend.plan_attention(_with_packed_kv(backend, operands), options)
    if isinstance(kernel, Unsupported):
        if options.implementation is not None:
            raise ValueError(f"implementation={options.implementation!r} cannot run this: {kernel.reason}")
        site.warn_of_fallback(kernel.reason)
        reason, kernel = kernel.reason, None

    config = {name: describe(getattr(operands, name)) for name in ("query", "key", "value")}
    config["compute"] = "fp8" if options.is_fp8 else "default"
    if backend is None or kernel is None:
        site.report(KernelReport("attention", registry.REFERENCE, (), config | ({"reason": reason} if reason else {})))
        output = with_outlier_recompute(reference.attend, operands, options)
    else:
        site.report(KernelReport("attention", backend.name, (), {**config, **kernel.config}))
        output = kernel()
    types = _output_type(*fields, options=options)
    return jax.tree.map(lambda result, type: result.reshape(type.shape), output, types)


def _with_one_batch_axis(operands: AttentionOperands) -> AttentionOperands:
    """Folds the axes that `vmap` has added into the batch axis.

    Large operands that no `vmap` maps are not copied: they keep their shorter batch, which repeats.
    """
    mapped, batch = _mapped_shape(operands), operands.query.shape[-4]
    rank = len(mapped)

    def is_shared(operand: Any) -> bool:
        return all(math.prod(leaf.shape[:rank]) == 1 for leaf in jax.tree.leaves(operand))

    def merged(operand: Any, entries: int = batch, may_repeat: bool = False) -> Any:
        def of_leaf(leaf: jax.Array) -> jax.Array:
            if may_repeat and is_shared(operand):
                return leaf.reshape(leaf.shape[rank:])
            return lax.collapse(jnp.broadcast_to(leaf, (*mapped, entries, *leaf.shape[rank + 1 :])), 0, rank + 1)

        return jax.tree.map(of_leaf, operand)

    pages, table = operands.key.shape[rank], merged(operands.page_table)
    if table is not None and not is_shared((operands.key, operands.value)):
        table = table.clip(0, pages - 1) + (jnp.arange(len(table), dtype=jnp.int32) // batch * pages)[:, None]
    key, value = merged((operands.key, operands.value), pages, may_repeat=True)
    repeating = {name: merged(getattr(operands, name), may_repeat=True) for name in ("bias", "mask", "sinks")}
    special = {"key": key, "value": value, "page_table": table, **repeating}
    return AttentionOperands(
        **{name: special[name] if name in special else merged(x) for name, x in operands._asdict().items()}
    )


_attention = Operation("attention", _output_type, _implement)
