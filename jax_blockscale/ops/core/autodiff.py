"""Helps to write JVP rules in which most tangents are symbolic zeros."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad, partial_eval

from jax_blockscale._compat import match_varying_axes
from jax_blockscale.sharding.types import sharded_as


def is_perturbed(tangent: Any) -> bool:
    """Returns whether `tangent` may be nonzero: it is an array, and neither a symbolic zero nor an integer's."""
    return hasattr(tangent, "dtype") and not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.float0


def is_traced(tree: Any) -> bool:
    """Returns whether any leaf is a tracer. If none is, the call is eager, and cannot be differentiated."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def with_replaced(items: Sequence[Any], indices: Iterable[int], values: Iterable[Any]) -> list[Any]:
    replaced = dict(zip(indices, values, strict=True))
    return [replaced.get(index, item) for index, item in enumerate(items)]


def without_dead_code(function: Callable[[], list[jax.Array]]) -> list[jax.Array]:
    """Returns `function()`, and binds only the equations that lead to it. That drops the primal half of a `jax.jvp`."""
    traced = jax.make_jaxpr(function)()
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return list(jax.core.eval_jaxpr(jaxpr, traced.consts))


def without_copies(function: Callable[[], Any]) -> Any:
    """Returns `function()`. Its backward pass keeps only the arrays that it closes over, and derives others again.

    A `scan` stacks each array that a backward pass keeps, unless it is one of the scan's own operands. So it would
    otherwise copy every layer's weight for the sake of a mere reshape or `stop_gradient`.
    """
    return jax.checkpoint(function, prevent_cse=False)()


def jvp_of_perturbed(
    function: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Any, Any]:
    """Works as `jax.jvp` does, but takes symbolic zeros among the tangents, and computes nothing for them."""
    leaves, tree = jax.tree.flatten(primals)
    tangent_leaves = jax.tree.leaves(tangents, is_leaf=lambda node: isinstance(node, ad.Zero))
    perturbed = [index for index, leaf in enumerate(tangent_leaves) if is_perturbed(leaf)]

    def of_perturbed(*values: jax.Array) -> Any:
        return function(*jax.tree.unflatten(tree, with_replaced(leaves, perturbed, values)))

    def typed(result: jax.Array, tangent: Any) -> Any:
        """Restores the varying axes of an integer's tangent, which `jax.jvp` forgets."""
        return tangent if is_perturbed(tangent) else zero_from_primal(result, symbolic_zeros=True)

    results, result_tangents = jax.jvp(
        of_perturbed, [leaves[i] for i in perturbed], [tangent_leaves[i] for i in perturbed]
    )
    return results, jax.tree.map(typed, results, result_tangents)


def cotangents_of(function: Callable[..., Any], leaves: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """Transposes a primitive, given a function that computes its results by other means."""
    linear = [index for index, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    given = {index: cotangent for index, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero}

    def of_linear(*values: jax.Array) -> list[jax.Array]:
        results = function(*with_replaced(leaves, linear, values))
        return [match_varying_axes(sharded_as(results[i], jax.typeof(x)), x)[0] for i, x in given.items()]

    transposed = jax.linear_transpose(of_linear, *(leaves[index].aval for index in linear))
    return with_replaced([None] * len(leaves), linear, transposed([*given.values()]))
