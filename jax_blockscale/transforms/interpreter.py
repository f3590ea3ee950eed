"""Defines `Interpreter`, which runs a jaxpr on packed weights."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array.reordered import OrderError
from jax_blockscale.fusion.graph import Equation, Value
from jax_blockscale.transforms import calls, derivatives, epilogues, equations, moves, operations, products
from jax_blockscale.transforms.body import Body
from jax_blockscale.transforms.context import Context
from jax_blockscale.transforms.epilogues import Chain
from jax_blockscale.transforms.weight import MustExpand, is_packed, is_weight, typed_as

_RULES = calls.RULES | derivatives.RULES | operations.RULES


class Interpreter(Context):
    """An `Interpreter` runs each equation as it was traced, unless a `Weight` is among its inputs."""

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        body = Body(jaxpr, [*map(is_weight, inputs)])
        known = body.constants | dict(zip(body.inputs, inputs, strict=True))
        fused: set[Equation] = set()
        waiting: dict[Equation, tuple[Equation, Chain]] = {}  # each product, by the last equation of its epilogue

        for equation in body.equations:
            if equation not in fused:
                inputs = [known[value] for value in equation.inputs]
                if equation.name not in equations.PRODUCTS or not any(map(is_weight, inputs)):
                    with equation.location():
                        known.update(zip(equation.outputs, self._apply(equation, inputs), strict=True))
                    continue
                alone = Chain([], *equation.outputs)
                chain = alone if self.is_linear else epilogues.choose(equation, body.users, fused)
                fused.update(chain.equations)
                waiting[(equation, *chain.equations)[-1]] = equation, chain
            if equation in waiting:
                product, chain = waiting.pop(equation)
                with product.location():
                    known[chain.result] = self._multiply(product, chain, known)
        return [known[value] for value in body.results]

    def _apply(self, equation: Equation, inputs: Sequence[Any]) -> Sequence[Any]:
        if not any(map(is_weight, inputs)):
            return equation.bind(inputs)
        with equation.source.ctx.manager:
            if equation.name in _RULES:
                return _RULES[equation.name](self, equation, inputs)
            if equation.name not in equations.MOVES:
                return self.bind(equation, inputs)
            try:
                return moves.move(equation, inputs)
            except (MustExpand, OrderError) as reason:
                return self.bind(equation, inputs, str(reason))

    def _multiply(self, product: Equation, chain: Chain, known: dict[Value, Any]) -> Any:
        """Runs a product by a weight, and returns the result of the `chain` that is its epilogue."""
        (output,), inputs = product.outputs, _with_narrow_activations(product, known)
        steps = (*epilogues.operand_equations(chain, known), *chain.equations)

        def epilogue(y: jax.Array) -> Any:
            values = collections.ChainMap({output: typed_as(y, output.aval)}, known)
            for step in steps:
                values.update(zip(step.outputs, self.bind(step, [values[each] for each in step.inputs]), strict=True))
            return values[chain.result]

        dtype = chain.result.aval.dtype
        options = {"out_dtype": dtype if jnp.issubdtype(dtype, jnp.floating) else None}
        options["epilogue"] = epilogue if chain.equations else None
        try:
            with product.source.ctx.manager:
                return products.multiply(self, product, inputs, **options)
        except (MustExpand, OrderError) as reason:
            return epilogue(*self.bind(product, [known[value] for value in product.inputs], str(reason)))


def _with_narrow_activations(product: Equation, known: Mapping[Value, Any]) -> list[Any]:
    """Returns a product's inputs, without a cast of bfloat16 activations to the float32 of a packed weight.

    That cast adds no precision, and would rule out the fastest kernels.
    """
    inputs = [known[value] for value in product.inputs]
    for side, value in enumerate(product.inputs[:2]):
        cast = value.producer
        if is_packed(inputs[1 - side]) and value.aval.dtype == jnp.float32 and cast and cast.name == equations.CAST:
            (narrow,) = cast.inputs
            if narrow.aval.dtype == jnp.bfloat16 and narrow in known and not is_weight(known[narrow]):
                inputs[side] = known[narrow]
    return inputs
