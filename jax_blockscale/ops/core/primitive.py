"""Derives a JAX primitive, with all its rules, from an operation's result types and its implementation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jax_blockscale import _compat
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.reordered import OrderError
from jax_blockscale.backends import registry
from jax_blockscale.ops.core.report import KernelReport
from jax_blockscale.sharding import lowering, types
from jax_blockscale.sharding.axes import Axes
from jax_blockscale.sharding.shards import Shards


@dataclasses.dataclass(frozen=True)
class Site:
    """A `Site` tells an implementation where it is being lowered: for which platform, and on which shard."""

    platform: str
    # Set by `explain`: where reports go, and the back end whose hardware to assume.
    observe: Callable[[KernelReport], None] | None = None
    target: str | None = None
    shards: Shards = dataclasses.field(default_factory=Shards)
    is_joined: bool = False  # under `overlap`, where work that is left to XLA ends a run of kernels

    def report(self, report: KernelReport) -> None:
        if self.observe is not None:
            self.observe(report)

    def warn_of_fallback(self, reason: str | None) -> None:
        """Warns that the reference runs, if there is a `reason`. `explain` runs nothing, so it does not warn."""
        if reason and self.observe is None:
            registry.warn_of_fallback(reason)

    def refuse_or_warn(self, implementation: str | None, reason: str) -> None:
        """Handles a call that has no kernel: it raises if the caller named an `implementation`, and otherwise warns."""
        if implementation is not None:
            raise ValueError(f"implementation={implementation!r} cannot run this: {reason}")
        self.warn_of_fallback(reason)


class Operation:
    """An `Operation` is a JAX primitive with pytrees as its operands and its result. Calling it binds the primitive.

    Every leaf of every operand starts with the same number of batch axes, which broadcast. So `vmap` adds an axis of
    size one to an operand that is not mapped, and never copies it.

    Args:
        name: the primitive's name, without its prefix `jbs_`.
        result: `result(*operands, **options)` gives the result's shapes and dtypes.
        implement: `implement(*operands, **options, site)` computes a shard in JAX, custom calls included.
        axes: `axes(result, *operands, **options)` says how the operation may be sharded. Without it, every operand is
            gathered.
        instead: advice for the error that differentiating raises, unless derivative rules are set on `primitive`.
    """

    by_primitive: ClassVar[dict[Primitive, Operation]] = {}

    def __init__(
        self,
        name: str,
        result: Callable[..., Any],
        implement: Callable[..., Any],
        axes: Callable[..., Axes] | None = None,
        instead: str = "",
    ) -> None:
        self._name, self._result, self._axes, self._instead = name, result, axes, instead
        self.implement_trees = implement
        self.primitive = primitive = Primitive(f"jbs_{name}")
        self.by_primitive[primitive] = self

        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._refuse_derivative
        _compat.allow_custom_partitioning(primitive)
        for platform in (None, *registry.NATIVE_PLATFORMS):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform or "other"), platform=platform)

    def __call__(self, *operands: Any, **options: Hashable) -> Any:
        return self._bind(*varying_alike(operands), **options)

    def _bind(self, *operands: Any, **options: Hashable) -> Any:
        if any(is_quantized(node) and node.order is not None for node in jax.tree.leaves(operands, is_quantized)):
            raise OrderError(f"{self._name} does not take an array that has an order; dequantize it first")
        leaves, tree = jax.tree.flatten(operands)
        results = self.primitive.bind(*leaves, tree=tree, **options)
        return jax.tree.unflatten(jax.tree.structure(self._result(*operands, **options)), results)

    def implement(self, *leaves: jax.Array, tree: Any, site: Site, **options: Hashable) -> list[jax.Array]:
        return jax.tree.leaves(self.implement_trees(*tree.unflatten(leaves), **options, site=site))

    def _lower(self, platform: str, context: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
        def local(shards: Shards) -> lowering.Function:
            return functools.partial(self.implement, site=Site(platform, shards=shards), **params)

        _, axes = self._describe(context.avals_in, **params)
        function = lowering.on_shards(context, axes, local, functools.partial(self.primitive.bind, **params))
        return mlir.lower_fun(function, multiple_results=True)(context, *leaves)

    def _run_eagerly(self, *leaves: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _jitted(self.primitive, **params)(*leaves)

    def _describe(self, avals: Sequence[Any], tree: Any, **options: Hashable) -> tuple[list[Any], Axes]:
        operands = tree.unflatten(avals)
        result = self._result(*operands, **options)
        axes = self._axes(result, *operands, **options) if self._axes else Axes.replicated(operands, result)
        return jax.tree.leaves(result), axes

    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]:
        """Returns the results' types. They keep an operand's varying axes, so `shard_map` catches a missing `psum`."""
        results, axes = self._describe(avals, **params)
        specs, mesh = types.explicit_shards(axes, avals).result_specs(axes), types.mesh_of(avals)
        return [
            avals[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=NamedSharding(mesh, spec))
            for result, spec in zip(results, specs, strict=True)
        ]

    def _batch(
        self, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, **options: Hashable
    ) -> tuple[list[jax.Array], Sequence[int | None]]:
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
        operands = jax.tree.map(_with_one_batch_size, tree.unflatten(leading), is_leaf=is_quantized)
        results = jax.tree.leaves(self(*operands, **options))
        if not any(axis is not None and len(x) == len(results[0]) for x, axis in zip(leading, axes, strict=True)):
            return [result[0] for result in results], [None] * len(results)  # no mapped operand bears on them
        return results, [0] * len(results)

    def _refuse_derivative(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self._name} cannot be differentiated; {self._instead} instead")


@functools.lru_cache(maxsize=2048)
def _jitted(primitive: Primitive, **params: Hashable) -> Callable[..., list[jax.Array]]:
    """Returns one jitted function for each set of parameters, so that a repeated eager call compiles nothing."""
    return jax.jit(functools.partial(primitive.bind, **params))


def varying_alike(operands: Any) -> Any:
    """Returns a pytree in which each leaf varies over every manual mesh axis that any of them does."""
    leaves, tree = jax.tree.flatten(operands)
    return jax.tree.unflatten(tree, _compat.match_varying_axes(*leaves))


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedArray)


def with_rank(operand: Any, rank: int) -> Any:
    """Adds leading axes of size one to a plain or quantized array until it has `rank` axes."""
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, range(rank - operand.ndim)), operand)


def _with_one_batch_size(operand: Any) -> Any:
    """Broadcasts the first axis of an operand's leaves to one size, since `vmap` may map only some of them."""
    size = jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(operand)))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, size + leaf.shape[1:]), operand)
