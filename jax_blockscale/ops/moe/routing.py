"""Defines the primitives that take tokens to their experts and back. reference/routing.py specifies their results."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import zero_from_primal

from jax_blockscale.backends import registry
from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.fusion.graph import Value
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.ops.core.autodiff import is_perturbed
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, describe
from jax_blockscale.ops.overlap.fusers import FUSERS, Fused, Surroundings
from jax_blockscale.reference import routing
from jax_blockscale.reference.routing import DispatchOutput, TopK


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def dispatch(
    x: jax.Array, ids: jax.Array, offset: jax.Array, experts: int, implementation: str | None
) -> DispatchOutput:
    """Copies each token once for each of its experts, into rows that are sorted by expert."""
    return _dispatch(x, ids, offset, experts=experts, implementation=implementation)


@functools.partial(dispatch.defjvp, symbolic_zeros=True)
def _dispatch_jvp(experts: int, implementation: str | None, primals: Any, tangents: Any) -> tuple[Any, Any]:
    rows, sizes, row_indices = result = dispatch(*primals, experts, implementation)
    copies = jnp.broadcast_to(tangents[0][:, None], (*row_indices.shape, rows.shape[-1]))
    rows_tangent = jnp.zeros_like(rows).at[_distinct(row_indices)].add(copies, unique_indices=True, mode="drop")
    return result, DispatchOutput._make(
        (rows_tangent, *(zero_from_primal(x, symbolic_zeros=True) for x in (sizes, row_indices)))
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def combine(
    rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype, implementation: str | None
) -> jax.Array:
    """Returns the weighted sum of each token's rows, in `dtype`."""
    return _combine(rows, row_indices, weights, dtype=dtype, implementation=implementation)


@functools.partial(combine.defjvp, symbolic_zeros=True)
def _combine_jvp(dtype: np.dtype, implementation: str | None, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (rows, row_indices, weights), (rows_tangent, _, weights_tangent) = primals, tangents

    def weighted_sum(by_choice: jax.Array, weights: jax.Array) -> jax.Array:
        weights = jnp.where(row_indices >= 0, weights, 0).astype(jnp.float32)
        return (by_choice.astype(jnp.float32) * weights[..., None]).sum(axis=1)

    result, terms = combine(*primals, dtype, implementation), []
    if is_perturbed(rows_tangent):
        terms.append(weighted_sum(_scattered_to_choices(rows_tangent, row_indices), weights))
    if is_perturbed(weights_tangent):
        by_choice = rows.at[_distinct(row_indices)].get(unique_indices=True, mode="fill", fill_value=0)
        terms.append(weighted_sum(by_choice, weights_tangent))
    return result, functools.reduce(jnp.add, terms, jnp.zeros_like(result, jnp.float32)).astype(dtype)


def _scattered_to_choices(rows: jax.Array, row_indices: jax.Array) -> jax.Array:
    """Returns each choice's row, as `[tokens, top_k, K]`, or zeros for a choice of no local expert.

    It scatters, so that its transpose gathers. XLA fuses that gather with the weighting, and writes each row once.
    """
    count = row_indices.size
    choices = jnp.arange(count, dtype=jnp.int32)
    choice_of_rows = (choices + count).at[_distinct(row_indices).ravel()].set(choices, unique_indices=True, mode="drop")
    by_choice = jnp.zeros_like(rows).at[choice_of_rows].add(rows, unique_indices=True, mode="drop")
    return by_choice.reshape(*row_indices.shape, rows.shape[-1])


def _distinct(row_indices: jax.Array) -> jax.Array:
    """Moves choices of no local expert past the end. No index then repeats, so a transpose needs no atomic sum."""
    return jnp.where(
        row_indices >= 0, row_indices, row_indices.size + jnp.arange(row_indices.size).reshape(row_indices.shape)
    )


def _dispatch_result(x: Any, ids: Any, offset: Any, *, experts: int, implementation: str | None) -> Any:
    batch, (tokens, top_k) = _batch((x, ids, offset), offset.ndim), ids.shape[-2:]
    return DispatchOutput._make(
        jax.ShapeDtypeStruct((*batch, *shape), dtype)
        for shape, dtype in (
            ((tokens * top_k, x.shape[-1]), x.dtype),
            ((experts,), jnp.int32),
            ((tokens, top_k), jnp.int32),
        )
    )


def _combine_result(rows: Any, row_indices: Any, weights: Any, *, dtype: np.dtype, implementation: str | None) -> Any:
    batch = _batch((rows, row_indices, weights), rows.ndim - 2)
    return jax.ShapeDtypeStruct((*batch, row_indices.shape[-2], rows.shape[-1]), dtype)


def _implement(op: str, *arrays: jax.Array, implementation: str | None, site: Site, **options: Any) -> Any:
    backend, _ = registry.choose(implementation, site.platform, site.target)  # the matmuls warn of a fallback
    if not all(array.size for array in arrays) or options.get("experts") == 0:
        backend = None

    rank = arrays[0].ndim - 2
    batch = _batch(arrays, rank)
    stacked = [jnp.broadcast_to(x, batch + x.shape[rank:]).reshape(math.prod(batch), *x.shape[rank:]) for x in arrays]
    if backend is None or isinstance(kernel := getattr(backend, f"plan_{op}")(*stacked, **options), Unsupported):
        name, results = registry.REFERENCE, getattr(routing, op)(*stacked, **options)
    else:
        name, results = backend.name, kernel()
    site.report(KernelReport(op, name, (), {"x": describe(arrays[0])}))
    return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)


def _batch(arrays: Sequence[Any], rank: int) -> tuple[int, ...]:
    return tuple(jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays)))


_dispatch = Operation("dispatch", _dispatch_result, functools.partial(_implement, "dispatch"))
_combine = Operation("combine", _combine_result, functools.partial(_implement, "combine"))


def _fuse_into_dispatch(
    surroundings: Surroundings, x: Value, ids: Value, offset: Value, *, experts: int, implementation: str | None
) -> Fused | None:
    """Lets the dispatch kernel choose the experts, and runs the tokens' prologue just before it."""
    if surroundings.backend(implementation) is None or len(x.shape) != 2 or 0 in (*x.shape, *ids.shape, experts):
        return None
    known, (prologue, stored) = surroundings.known(ids, TopK), surroundings.prologue_of(x) or (None, [])
    if known and known.meaning.count != ids.shape[-1]:  # a reshape has dealt the ids out to other tokens
        known = None
    if known is None and prologue is None:
        return None
    names = prologue.names if prologue else ()
    choices = _Logits(known.arguments[0], known.meaning) if known else ids
    return Fused(
        _implement_fused, (prologue or x, choices, offset), names, [*(known.results if known else ()), *stored]
    )


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["choice"])
@dataclasses.dataclass(frozen=True)
class _Logits:
    values: Any
    choice: TopK


def _implement_fused(
    x: Any, ids: Any, offset: jax.Array, *, experts: int, implementation: str | None, site: Site
) -> Any:
    backend, _ = registry.choose(implementation, site.platform, site.target)
    assert backend is not None
    assert isinstance(backend, FusingBackend)
    x, *stored = backend.run_prologue(x) if isinstance(x, Prologue) else [x]
    chosen: Sequence[jax.Array] = ()
    if isinstance(ids, _Logits):
        logits = ids.values.reshape(len(x), -1)
        kernel = backend.plan_routed_dispatch(x[None], logits[None], offset[None], experts, ids.choice)
        if not isinstance(kernel, Unsupported):
            site.report(KernelReport("dispatch", backend.name, ("top_k", "softmax"), {"x": describe(x)}))
            return jax.tree.map(lambda result: result[0], kernel()), stored
        ids, _ = chosen = ids.choice(logits)
    return (
        _implement("dispatch", x, ids, offset, experts=experts, implementation=implementation, site=site),
        chosen,
        stored,
    )


FUSERS[_dispatch.primitive] = _fuse_into_dispatch
