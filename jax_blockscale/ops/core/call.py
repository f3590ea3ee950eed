"""Defines primitives that call a traced function, and that mean something more only when they are lowered.

Differentiating one runs its function in its place. So it needs no rule for what the function does.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_blockscale import _compat
from jax_blockscale.ops.core.autodiff import cotangents_of, is_perturbed, jvp_of_perturbed


def traced(function: Callable[..., Any], *args: jax.Array) -> tuple[Any, list[Any], Any]:
    """Traces `function(*args)`. Returns a jaxpr with no constants, the operands for it, and the results' tree."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, constants = _compat.separate_consts(closed)
    return jaxpr, [*constants, *args], jax.tree.structure(shapes)


def run(*operands: Any, jaxpr: Any, **_: Any) -> list[Any]:
    return list(jaxpr_as_fun(jaxpr)(*operands))


def define_call(name: str) -> Primitive:
    """Returns a primitive with a parameter `jaxpr`. Every rule runs that jaxpr, and ignores any other parameter."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (list(jaxpr.out_avals), jaxpr.effects))
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = _jvp, _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    return primitive


def batched(axis_data: Any, jaxpr: Any, axes: Sequence[int | None]) -> tuple[Callable[..., Any], Sequence[int | None]]:
    """Returns the function that maps a jaxpr over these axes of its operands, and the axes of its results."""
    mapped, out_axes = _compat.batch_jaxpr(jaxpr, axis_data, tuple(axes))
    return jaxpr_as_fun(mapped), out_axes


def without_unused(used: Sequence[bool], *others: Any) -> tuple[list[bool], Any]:
    """Removes a call's unused results, and the operands that only those need. JAX takes it as a rule of DCE."""
    equation = others[-1]  # newer versions of JAX pass the liveness of mutable inputs before it
    if not any(used):
        return [False] * len(equation.invars), None
    jaxpr, needed = partial_eval.dce_jaxpr(equation.params["jaxpr"].jaxpr, used)
    return needed, equation.replace(
        invars=[*itertools.compress(equation.invars, needed)],
        outvars=[*itertools.compress(equation.outvars, used)],
        params=equation.params | {"jaxpr": _compat.close_jaxpr(jaxpr)},
        effects=jaxpr.effects,
    )


def _batch(axis_data: Any, operands: Any, axes: Any, *, jaxpr: Any, **_: Any) -> Any:
    mapped, out_axes = batched(axis_data, jaxpr, axes)
    return mapped(*operands), out_axes


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, **_: Any) -> tuple[list[Any], list[Any]]:
    results, changes = jvp_of_perturbed(functools.partial(run, jaxpr=jaxpr), tuple(primals), tuple(tangents))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [change if is_perturbed(change) else zero for change, zero in zip(changes, zeros, strict=True)]


def _transpose(cotangents: Any, *operands: Any, jaxpr: Any, **_: Any) -> list[Any]:
    return cotangents_of(functools.partial(run, jaxpr=jaxpr), operands, cotangents)


known_p = define_call("jbs_known")


def known_as(meaning: Hashable, function: Callable[..., Any], *args: jax.Array) -> Any:
    """Returns `function(*args)`, which must close over no tracer.

    Within `overlap`, an operation that reads the results and knows this `meaning` may compute them in its own kernel.
    """
    if _compat.is_eager():
        return function(*args)
    jaxpr, operands, tree = traced(function, *args)
    return jax.tree.unflatten(tree, known_p.bind(*operands, jaxpr=jaxpr, meaning=meaning, arguments=len(args)))
