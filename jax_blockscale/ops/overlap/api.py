"""Defines `overlap`, and its primitive."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AxisType

from jax_blockscale import _compat
from jax_blockscale.backends import registry
from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.fusion.graph import has_effects
from jax_blockscale.ops.core import call
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.overlap.region import Region, has_only_large_products, overlap_p
from jax_blockscale.ops.overlap.schedule import Schedule
from jax_blockscale.sharding import types

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def overlap(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns `fn` with the gaps between its kernels closed, which is worth much where it has few tokens.

    Under `jit` on one NVIDIA GPU, each run of this package's operations becomes one custom call, in which a kernel
    fetches its weights while the one before it ends. What comes before a matmul becomes its `prologue`, where it can.
    Reshapes do not end a run, nor do slices of queries, keys and values, but other work by XLA does. `explain` gives
    each operation's `call`. Anywhere else, and in derivatives, `fn` runs as it is.

    Args:
        fn: a function that `jax.jit` can trace, and that returns a pytree of arrays.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.prepare(jbs.quantize(jnp.ones((32, 32)), "mxfp4", axis=0))
    >>> twice = overlap(lambda x, w: jbs.matmul(jbs.matmul(x, w), w))
    >>> jax.jit(twice)(jnp.ones(32), w)[0]
    Array(1024., dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")

    # A model may be an object, whose attributes are not the wrapper's to have.
    @functools.wraps(fn, updated=())
    def overlapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return run_overlapped(lambda: fn(*args, **kwargs))

    return overlapped


def run_overlapped(function: Callable[[], Result], any_rows: bool = False) -> Result:
    """Returns `function()`, under the primitive. With `any_rows`, even a large matmul takes in its prologue."""
    if _compat.is_eager():
        return function()
    jaxpr, operands, tree = call.traced(function)
    is_sharded = operands and types.is_partitioned(types.mesh_of(jaxpr.in_avals))
    if not operands or is_sharded or has_effects(jaxpr) or (not any_rows and has_only_large_products(jaxpr)):
        results = call.run(*operands, jaxpr=jaxpr)
    else:
        results = overlap_p.bind(*operands, jaxpr=jaxpr, any_rows=any_rows)
    result: Result = jax.tree.unflatten(tree, results)
    return result


def joins_calls(site: Site) -> bool:
    return isinstance(registry.choose(None, site.platform, site.target)[0], FusingBackend)


def implement(*operands: jax.Array, jaxpr: Any, any_rows: bool, site: Site) -> list[Any]:
    """Computes the primitive's results on one device, for a site that `joins_calls`."""
    return Schedule(Region(jaxpr, any_rows), site).run(operands)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    mesh = _compat.mesh_of_lowering(context, types.mesh_of(context.avals_in))
    shards = math.prod(types.sizes_of(mesh, AxisType.Auto, AxisType.Explicit).values())
    joins = joins_calls(site := Site("cuda")) and shards == 1
    function = functools.partial(implement, site=site) if joins else call.run
    return mlir.lower_fun(function)(context, *operands, **params)


def _batch(axis_data: Any, operands: Any, axes: Any, *, jaxpr: Any, any_rows: bool) -> Any:
    mapped, out_axes = call.batched(axis_data, jaxpr, axes)
    return run_overlapped(lambda: mapped(*operands), any_rows), out_axes


mlir.register_lowering(overlap_p, _lower, platform="cuda")
batching.fancy_primitive_batchers[overlap_p] = _batch
partial_eval.dce_rules[overlap_p] = call.without_unused
