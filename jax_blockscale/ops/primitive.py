"""Derives a JAX primitive, with all its rules, from an operation's shape and its implementation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jax_blockscale._compat import is_partitioned, match_varying_axes
from jax_blockscale.backends import registry
from jax_blockscale.ops.report import KernelReport


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an operation is being compiled."""

    platform: str
    # Set by `explain`: where reports go, and the back end whose hardware to assume.
    observe: Callable[[KernelReport], None] | None = None
    target: str | None = None
    is_partitioned: bool = False  # by XLA, over several devices

    def report(self, report: KernelReport) -> None:
        if self.observe is not None:
            self.observe(report)

    def warn_of_fallback(self, reason: str | None) -> None:
        """`explain` runs nothing, so it does not warn."""
        if reason and self.observe is None:
            registry.warn_of_fallback(reason)


class Operation:
    """A primitive with pytrees as its operands and its result.

    Every leaf of every operand starts with the same number of batch axes, which broadcast. So `vmap` adds
    an axis of size one to an operand that is not mapped, and never copies it.

    `result(*operands, **options)` gives the result's shapes and dtypes.
    `implement(*operands, **options, site)` computes it in JAX, custom calls included.
    `instead` tells a caller who wants a derivative what to do.
    """

    by_primitive: ClassVar[dict[Primitive, Operation]] = {}

    def __init__(self, name: str, result: Callable[..., Any], implement: Callable[..., Any], instead: str) -> None:
        self._name, self._result, self._implement, self._instead = name, result, implement, instead
        self._primitive = primitive = Primitive(f"jbs_{name}")
        self.by_primitive[primitive] = self

        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._refuse_derivative
        for platform in (None, *registry.NATIVE_PLATFORMS):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform or "other"), platform=platform)

    def __call__(self, *operands: Any, **options: Hashable) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        results = self._primitive.bind(*match_varying_axes(*leaves), tree=tree, **options)
        return jax.tree.unflatten(jax.tree.structure(self._result(*operands, **options)), results)

    def implement(self, *leaves: jax.Array, tree: Any, site: Site, **options: Hashable) -> list[jax.Array]:
        return jax.tree.leaves(self._implement(*tree.unflatten(leaves), **options, site=site))

    def _lower(self, platform: str, context: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
        implement = functools.partial(self.implement, site=Site(platform, is_partitioned=is_partitioned(context)))
        return mlir.lower_fun(implement, multiple_results=True)(context, *leaves, **params)

    def _run_eagerly(self, *leaves: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(self._primitive.bind, **params))(*leaves)

    def _abstract_eval(self, *avals: Any, tree: Any, **options: Hashable) -> list[Any]:
        results = jax.tree.leaves(self._result(*tree.unflatten(avals), **options))
        if any(axis is not None for aval in avals for axis in aval.sharding.spec):
            raise ValueError(f"{self._name} does not take operands sharded over explicit mesh axes; use shard_map")
        return [_like(avals[0], result.shape, result.dtype) for result in results]

    def _batch(
        self, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, **options: Hashable
    ) -> tuple[list[jax.Array], list[int]]:
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
        results = jax.tree.leaves(self(*map(_with_one_batch_size, tree.unflatten(leading)), **options))
        return results, [0] * len(results)

    def _refuse_derivative(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self._name} cannot be differentiated; {self._instead} instead")


def result_type(operands: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """The type that an operation on `operands` gives a result."""
    return _like(jax.typeof(match_varying_axes(*jax.tree.leaves(operands))[0]), shape, dtype)


def with_rank(operand: Any, rank: int) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape((1,) * (rank - operand.ndim) + leaf.shape), operand)


def _like(aval: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Updating an operand's type keeps its varying axes, so `shard_map` still catches a missing `psum`."""
    return aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=aval.sharding.update(spec=PartitionSpec()))


def _with_one_batch_size(operand: Any) -> Any:
    """For an operand of which only some leaves are mapped."""
    size = jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(operand)))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, size + leaf.shape[1:]), operand)
