"""Helpers for derivative rules, in which most inputs stand still."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad


def is_perturbed(tangent: Any) -> bool:
    return hasattr(tangent, "dtype") and not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.float0


def is_traced(tree: Any) -> bool:
    """If no array is, the call is eager, and cannot be differentiated."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def with_replaced(items: Sequence[Any], indices: Iterable[int], values: Iterable[Any]) -> list[Any]:
    replaced = dict(zip(indices, values, strict=True))
    return [replaced.get(index, item) for index, item in enumerate(items)]


def jvp_of_perturbed(
    function: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Any, Any]:
    """`jax.jvp` for tangents with symbolic zeros, for which nothing is computed."""
    leaves, tree = jax.tree.flatten(primals)
    directions = jax.tree.leaves(tangents)
    perturbed = [index for index, direction in enumerate(directions) if is_perturbed(direction)]

    def of_perturbed(*values: jax.Array) -> Any:
        return function(*jax.tree.unflatten(tree, with_replaced(leaves, perturbed, values)))

    def typed(result: jax.Array, change: Any) -> Any:
        """`jax.jvp` forgets the varying axes of an integer's tangent."""
        return change if is_perturbed(change) else zero_from_primal(result, symbolic_zeros=True)

    results, changes = jax.jvp(of_perturbed, [leaves[i] for i in perturbed], [directions[i] for i in perturbed])
    return results, jax.tree.map(typed, results, changes)
