"""This module has the primitive of a ragged step: its sharding, its batching, and its lowering to a back end.

In the axes' names, n is the query heads, and g the KV heads.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.formats import Format
from jax_blockscale.ops.core.primitive import Operation, Site, varying_alike
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.kv_cache.encode import without_derivative
from jax_blockscale.ops.ragged_attention import tiles
from jax_blockscale.ops.ragged_attention.store import stored
from jax_blockscale.problems.attention import AttentionOptions, AttentionOutput
from jax_blockscale.problems.ragged_step import RaggedResult, RaggedStep
from jax_blockscale.sharding.axes import Axes

_NAME = "ragged_paged_attention"
_POOL_AXES = "_ g _ _"


@functools.partial(jax.jit, static_argnames=("options", "format"))
def run(step: RaggedStep, options: AttentionOptions, format: Format | None) -> RaggedResult:
    """Runs a checked step, whose heads may be sharded."""
    if not len(step.query):
        empty = _result(step, options, format)
        return empty._replace(output=jax.tree.map(jnp.zeros_like, empty.output))
    if format is Format.FP8_128X128:  # a token's heads share their scales, so they cannot be quantized by shard
        step = stored(without_derivative(_NAME, step), options, format)
    result: RaggedResult = _step(step, options=options, format=format)
    return result


def _result(step: RaggedStep, options: AttentionOptions, format: Format | None) -> RaggedResult:
    rows = step.query.shape[:-1]
    output = (
        jax.ShapeDtypeStruct((*rows, options.value_size), step.query.dtype),
        jax.ShapeDtypeStruct(rows, jnp.float32),
    )
    return RaggedResult(AttentionOutput._make(output), step.keys, step.values)


def _axes(result: RaggedResult, step: RaggedStep, **_: Any) -> Axes:
    """Names the axes that may be sharded. Shards that have the same KV heads all store the same bytes."""
    operands = RaggedStep._make(["_ n _", "_ g _", "_ g _", _POOL_AXES, _POOL_AXES, "_", "_ _", "_", "_ n", "_ _"])
    results = RaggedResult._make([AttentionOutput._make(["_ n _", "_ n"]), _POOL_AXES, _POOL_AXES])
    return Axes.of((step, operands), (result, results), "n g", tied_axes=(("g", "n"),))


def _implement(step: RaggedStep, options: AttentionOptions, format: Format | None, site: Site) -> RaggedResult:
    step = varying_alike(step)
    if step.keys.shape[1] == 1 or site.shards.count("g") == site.shards.count("n"):
        return _lowered(step, options, format, site)
    return _by_kv_head(stored(step, options, format), options, format, site)


def _by_kv_head(step: RaggedStep, options: AttentionOptions, format: Format | None, site: Site) -> RaggedResult:
    """Attends on a shard that has all the KV heads, but only some of the query heads.

    Picking its own KV heads would copy the pool. So the pool is viewed as having one head, and a page for each head.
    """
    (pages, kv_heads, *_), heads = step.keys.shape, step.query.shape[1]
    gqa_group = heads * site.shards.count("n") // kv_heads
    pool, size = (step.keys, step.values), math.gcd(heads, gqa_group)
    keys, values = jax.tree.map(lambda leaf: leaf.reshape(-1, 1, *leaf.shape[2:]), pool)
    outputs = []
    for first in range(0, heads, size):
        kv_head = (site.shards.index("n") * heads + first) // gqa_group
        table = step.page_table.clip(-1, pages) * kv_heads + kv_head
        query, sinks = (None if x is None else x[:, first : first + size] for x in (step.query, step.sinks))
        own = step._replace(query=query, keys=keys, values=values, page_table=table, sinks=sinks)  # type: ignore[arg-type]
        output, keys, values = _lowered(own, options, format, site)
        outputs.append(output)
    output = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *outputs)
    return RaggedResult(output, *jax.tree.map(lambda new, old: new.reshape(old.shape), (keys, values), pool))


def _lowered(step: RaggedStep, options: AttentionOptions, format: Format | None, site: Site) -> RaggedResult:
    """Lowers a step to a back end's kernels, or else to loops around its attention, and reports which it chose."""
    backend, reason = registry.choose(options.implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    config = {"query": describe(step.query), "keys": describe(step.keys), "values": describe(step.values)}
    if backend is not None:
        kernel = backend.plan_ragged_step(step, options)
        if not isinstance(kernel, Unsupported):
            site.report(KernelReport(_NAME, backend.name, (), {**config, **kernel.config}))
            return kernel()
        reason = kernel.reason
        if backend.platform == "cuda":  # it has kernels for whole steps, and the loops would be far slower than those
            site.refuse_or_warn(options.implementation, reason)
            backend = None

    name = registry.REFERENCE if backend is None else backend.name
    site.report(KernelReport(_NAME, name, (), config | ({"reason": reason} if reason else {})))
    options = dataclasses.replace(options, implementation=name if backend is None else options.implementation)
    step = stored(step, options, format)
    return RaggedResult(tiles.attend(step, options), step.keys, step.values)


def _batch(leaves: Sequence[jax.Array], dims: Sequence[int | None], **params: Any) -> tuple[list[jax.Array], list[int]]:
    """Batches the primitive under `vmap` as a loop, so that each step still has its kernels."""

    def one(mapped: list[jax.Array | None]) -> list[jax.Array]:
        own = (leaf if x is None else x for leaf, x in zip(leaves, mapped, strict=True))
        results: list[jax.Array] = _step.primitive.bind(*own, **params)
        return results

    results = lax.map(
        one, [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims, strict=True)]
    )
    return results, [0] * len(results)


class _Step(Operation):
    """`_Step` lets a pool stay replicated in `shard_map`, as a latent one is, where only the query heads vary."""

    def __call__(self, *operands: Any, **options: Hashable) -> Any:
        (step,) = operands
        varying = varying_alike(step)
        storing = varying_alike(step._replace(query=None, sinks=None, mask=None))
        return self._bind(storing._replace(query=varying.query, sinks=varying.sinks, mask=varying.mask), **options)

    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]:
        out, log_sum_exp, *pool = super()._abstract_eval(*avals, **params)
        (step,) = params["tree"].unflatten(avals)
        return [out, log_sum_exp, *(x.update(manual_axis_type=step.key_lengths.manual_axis_type) for x in pool)]


_step = _Step(_NAME, _result, _implement, _axes, instead="use dot_product_attention, with segment_ids,")
batching.primitive_batchers[_step.primitive] = _batch
