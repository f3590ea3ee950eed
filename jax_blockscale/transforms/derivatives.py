"""These rules carry weights into functions with custom derivatives, and into those derivatives.

Each defines a new such function. Its rule has JAX differentiate the traced equation, which runs the model's own rule,
and intercepts that too.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_blockscale.fusion.graph import Equation
from jax_blockscale.ops.core.autodiff import jvp_of_perturbed
from jax_blockscale.transforms.context import Context
from jax_blockscale.transforms.weight import is_packed, is_weight

_RETURNED = "a function with a custom derivative returns it"


def _custom_jvp(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    @jax.custom_jvp
    def function(*inputs: Any) -> list[Any]:
        return _as_outputs(context, equation, context.run(equation.params["call_jaxpr"], inputs))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return jvp_of_perturbed(lambda *inputs: list(equation.bind(inputs)), tuple(primals), tuple(tangents))

        tangents = [_CONSTANT if is_packed(each) else each.array if is_weight(each) else each for each in tangents]
        outputs, output_tangents = context.for_tangents().call(jvp, primals, tangents)
        # Only the function itself quantizes its activations, so only it gives the same values as with no derivative.
        return function(*primals) if any(context.formats) else _as_outputs(context, equation, outputs), output_tangents

    function.defjvp(rule, symbolic_zeros=True)
    return function(*inputs)


def _custom_vjp(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    tags = [value.with_array(None) if is_weight(value) else None for value in inputs]

    @jax.custom_vjp
    def function(*inputs: Any) -> list[Any]:
        return _as_outputs(context, equation, context.run(equation.params["call_jaxpr"], inputs))

    def vjp(constants: list[Any], perturbed: list[Any]) -> Any:
        def of_perturbed(perturbed: list[Any]) -> list[Any]:
            return list(equation.bind([x if y is None else y for x, y in zip(constants, perturbed, strict=True)]))

        return jax.vjp(of_perturbed, perturbed)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        perturbed = [
            value if not is_packed(value) and jax.tree.leaves(primal)[0].perturbed else None
            for value, primal in zip(inputs, primals, strict=True)
        ]
        outputs, pullback = context.call(vjp, inputs, perturbed)
        return _as_outputs(context, equation, outputs), pullback

    def backward(pullback: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        cotangents = [ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents]
        (gradients,) = context.call(lambda pullback: pullback(cotangents), pullback)
        return tuple(
            gradient if tag is None or gradient is None else tag.with_array(gradient)
            for tag, gradient in zip(tags, gradients, strict=True)
        )

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*inputs)


def _as_outputs(context: Context, equation: Equation, outputs: Sequence[Any]) -> list[Any]:
    return context.plain(equation, outputs, [value.aval for value in equation.outputs], _RETURNED)


_CONSTANT = "no tangent"  # one leaf in the place of a packed weight's tangents, which are all zero

RULES = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
