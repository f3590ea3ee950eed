"""The attention primitive, and its derivative."""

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
from jax_blockscale.ops.quantize import lowering as conversion_lowering
from jax_blockscale.precision import Precision
from jax_blockscale.problems.attention import Attended, Call, Options, key_count
from jax_blockscale.reference.attention import attend as reference
from jax_blockscale.reference.attention.outliers import redoing_spoiled
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards


@functools.partial(jax.jit, static_argnames="options")
def attend(call: Call, options: Options) -> Attended:
    """Sequences and heads may be sharded."""
    call = call._replace(key=arguments.as_constant(call.key), value=arguments.as_constant(call.value))
    heads_axis = 1 if options.is_cache else 2
    rows = f"{'b' if call.page_table is None else '_'} g _ _" if options.is_cache else "b _ g _"
    names = Call._make(["b _ n _", rows, rows, "b n _ _", "b n _ _", "b n", "b _", "b _", "b", "b", "b _", "b _"])

    def local(shards: Shards, call: Call) -> Attended:
        return _differentiable(options, _with_own_kv_heads(call, shards, heads_axis))

    result = _attended_type(*call, options=options)
    axes = Axes.of((call, names), (result, Attended._make(["b _ n _", "b _ n"])), "b n g", tied_axes=(("g", "n"),))
    return per_shard(local, (call,), result, axes)


def _with_own_kv_heads(call: Call, shards: Shards, axis: int) -> Call:
    """Where the keys' heads cannot be cut as the queries' are, each shard has them all, and picks."""
    heads, kv_heads = call.query.shape[2], call.key.shape[axis]
    if kv_heads == 1 or shards.count("g") == shards.count("n"):
        return call
    group = heads * shards.count("n") // kv_heads
    picks = (shards.index("n") * heads + jnp.arange(0, heads, math.gcd(heads, group))) // group
    key, value = (rows[(slice(None),) * axis + (picks,)] for rows in (call.key, call.value))
    return call._replace(key=key, value=value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(options: Options, call: Call) -> Attended:
    return _attention(*call, options=options)


def _derivative(options: Options, primals: tuple[Call], tangents: tuple[Call]) -> tuple[Attended, Attended]:
    """That of the unrounded reference, so it passes straight through `compute="fp8"`."""
    (call,) = primals
    is_float32 = call.query.dtype == jnp.float32 and options.precision is not Precision.BFLOAT16
    precision = lax.Precision.HIGHEST if is_float32 or options.precision is Precision.HIGHEST else lax.Precision.DEFAULT

    def recompute(call: Call) -> Attended:
        return reference.attend(call, dataclasses.replace(options, is_fp8=False), precision)

    return _differentiable(options, call), jvp_of_perturbed(recompute, primals, tangents)[1]


_differentiable.defjvp(_derivative, symbolic_zeros=True)


def _mapped_shape(call: Call) -> tuple[int, ...]:
    """The axes that `vmap` has put in front."""
    return tuple(jnp.broadcast_shapes(*(leaf.shape[: call.query.ndim - 4] for leaf in jax.tree.leaves(call))))


def _attended_type(*operands: Any, options: Options) -> Any:
    call = Call(*operands)
    shape = (*_mapped_shape(call), *call.query.shape[-4:])
    return Attended._make((jax.ShapeDtypeStruct(shape, call.query.dtype), jax.ShapeDtypeStruct(shape[:-1], "float32")))


def _with_packed_kv(backend: Backend, call: Call) -> Call:
    key, value = (
        conversion_lowering.run_repack(backend, rows, None) if isinstance(rows, QuantizedArray) else rows
        for rows in (call.key, call.value)
    )
    return call._replace(key=key, value=value)


def _implement(*operands: Any, options: Options, site: Site) -> Attended:
    call = _with_one_batch_axis(Call(*operands))
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    if not call.query.size or not key_count(call, options):
        backend, reason = None, "an operand is empty"
    kernel = None if backend is None else backend.plan_attention(_with_packed_kv(backend, call), options)
    if isinstance(kernel, Unsupported):
        if options.implementation is not None:
            raise ValueError(f"implementation={options.implementation!r} cannot run this: {kernel.reason}")
        site.warn_of_fallback(kernel.reason)
        reason, kernel = kernel.reason, None

    config = {name: describe(getattr(call, name)) for name in ("query", "key", "value")}
    config["compute"] = "fp8" if options.is_fp8 else "default"
    if backend is None or kernel is None:
        site.report(KernelReport("attention", registry.REFERENCE, (), config | ({"reason": reason} if reason else {})))
        attended = redoing_spoiled(reference.attend, call, options)
    else:
        site.report(KernelReport("attention", backend.name, (), {**config, **kernel.config}))
        attended = kernel()
    types = _attended_type(*operands, options=options)
    return jax.tree.map(lambda result, type: result.reshape(type.shape), attended, types)


def _with_one_batch_axis(call: Call) -> Call:
    """Large operands that no `vmap` maps are left to repeat, and not copied."""
    mapped, batch = _mapped_shape(call), call.query.shape[-4]
    rank = len(mapped)

    def is_shared(operand: Any) -> bool:
        return all(math.prod(leaf.shape[:rank]) == 1 for leaf in jax.tree.leaves(operand))

    def merged(operand: Any, entries: int = batch, may_repeat: bool = False) -> Any:
        def of_leaf(leaf: jax.Array) -> jax.Array:
            if may_repeat and is_shared(operand):
                return leaf.reshape(leaf.shape[rank:])
            return lax.collapse(jnp.broadcast_to(leaf, (*mapped, entries, *leaf.shape[rank + 1 :])), 0, rank + 1)

        return jax.tree.map(of_leaf, operand)

    pages, table = call.key.shape[rank], merged(call.page_table)
    if table is not None and not is_shared((call.key, call.value)):
        table = table.clip(0, pages - 1) + (jnp.arange(len(table), dtype=jnp.int32) // batch * pages)[:, None]
    key, value = merged((call.key, call.value), pages, may_repeat=True)
    repeating = {name: merged(getattr(call, name), may_repeat=True) for name in ("bias", "mask", "sinks")}
    special = {"key": key, "value": value, "page_table": table, **repeating}
    return Call(**{name: special[name] if name in special else merged(x) for name, x in call._asdict().items()})


_attention = Operation("attention", _attended_type, _implement)
