"""Lets the policies of `jax.checkpoint` save, or offload, what this package's kernels compute.

JAX's policies know only JAX's primitives. So a kernel's results pass through an identity, whose rule asks the policy
about a *stand-in*: the equation that would have computed them in plain JAX.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_blockscale.ops.core.autodiff import is_traced

Tree = TypeVar("Tree")

_REPLACED: contextvars.ContextVar[StandIn | None] = contextvars.ContextVar("replaced", default=None)


class StandIn(NamedTuple):
    """A `StandIn` holds what a policy is told of an equation."""

    primitive: Primitive
    avals: tuple[Any, ...]
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of_matmul(cls, x: Sequence[int], w: Sequence[int], dtype: Any) -> StandIn:
        """Returns the `dot_general` for operands of these shapes, unless their product is `replacing` an equation."""
        if (replaced := _REPLACED.get()) is not None:
            return replaced
        batch = [axis for axis in range(-min(len(x), len(w)), -2) if x[axis] == w[axis] != 1]
        contracted = (len(x) - 1,), (max(len(w) - 2, 0),)
        params = {
            "dimension_numbers": (contracted, tuple(tuple(len(shape) + axis for axis in batch) for shape in (x, w))),
            "precision": None,
            "preferred_element_type": dtype,
            "out_sharding": None,
        }
        avals = tuple(jax.core.ShapedArray(tuple(shape), dtype) for shape in (x, w))
        return cls(lax.dot_general_p, avals, tuple(params.items()))

    @classmethod
    def of_batched(cls, batch: int, m: int, k: int, n: int, dtype: Any) -> StandIn:
        """Returns a `dot_general` that has a batch axis, such as experts or heads, even if its size is one."""
        return cls.of_matmul((max(batch, 2), m, k), (max(batch, 2), k, n), dtype)

    def __repr__(self) -> str:
        return self.primitive.name


@contextlib.contextmanager
def replacing(equation: JaxprEqn) -> Iterator[None]:
    """Makes a model's own equation the stand-in of the product that is traced within."""
    avals = tuple(atom.aval for atom in equation.invars)
    token = _REPLACED.set(StandIn(equation.primitive, avals, tuple(equation.params.items())))
    try:
        yield
    finally:
        _REPLACED.reset(token)


def saveable(results: Tree, stand_in: StandIn) -> Tree:
    """Returns `results`, which a policy then treats as it would the outputs of `stand_in`.

    A policy does not see into a `custom_jvp`, so call this outside one, or in its rule.
    """
    if not is_traced(results):
        return results
    marked: Tree = jax.tree.map(functools.partial(_saveable.bind, stand_in=stand_in), results)
    return marked


def _ask_policy(policy: Callable[..., Any], unknown: Sequence[bool], instantiated: Sequence[bool], eqn: Any) -> Any:
    """Has JAX split a jitted identity in the equation's place, under the policy's answer for the stand-in."""
    primitive, avals, params = eqn.params["stand_in"]
    answer = False if any(unknown) else policy(primitive, *avals, **dict(params))
    if answer is False or answer is Recompute:  # the equation stays, since an inner checkpoint's policy may yet save it
        return None if any(unknown) else eqn, eqn, list(unknown), [True], [] if all(instantiated) else list(eqn.invars)
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(product)(eqn.invars[0].aval).eqns
    call = call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
    return partial_eval.partial_eval_jaxpr_custom_rules[call.primitive](_always(answer), unknown, instantiated, call)


@jax.jit
def product(x: jax.Array) -> jax.Array:
    """Returns `x` by way of one equation. `print_saved_residuals` shows this function's name."""
    copy: jax.Array = _identity.bind(x)
    return copy


@functools.cache
def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _define_identity(name: str) -> Primitive:
    primitive = Primitive(name)

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        return primitive.bind(*primals, **params), tangents[0]

    def batch(arrays: Any, axes: Any, **params: Any) -> Any:
        return primitive.bind(*arrays, **params), axes[0]

    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, lambda context, x, **_: [x])
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    ad.primitive_transposes[primitive] = lambda cotangent, x, **_: [cotangent]
    return primitive


_saveable, _identity = _define_identity("jbs_saveable"), _define_identity("jbs_identity")
partial_eval.partial_eval_jaxpr_custom_rules[_saveable] = _ask_policy
