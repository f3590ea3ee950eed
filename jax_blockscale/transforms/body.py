"""A `Body` is a jaxpr as the interpreter runs it: with small calls of `jit` inlined, and without dead equations."""

import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn
from jax.sharding import Sharding

from jax_blockscale.fusion.graph import Equation, Value, equations_named, inline, live_equations, located_at, types_of
from jax_blockscale.transforms.equations import MOVES, PRODUCTS, open_jaxpr


class Body:
    """A `Body` has the equations of a jaxpr, of whose inputs those for which `are_weights` holds are weights."""

    def __init__(self, jaxpr: Any, are_weights: Sequence[bool]) -> None:
        self.inputs = [*map(Value, types_of(open_jaxpr(jaxpr).invars))]
        self.constants: dict[Value, Any] = {}
        self.equations: list[Equation] = []
        self._weights = {value for value, is_weight in zip(self.inputs, are_weights, strict=True) if is_weight}
        self.results = inline(jaxpr, self.inputs, self._constant, self._add)
        self.equations, self.users = live_equations(self.equations, self.results)

    def _add(self, source: JaxprEqn, inputs: list[Value]) -> list[Value]:
        takes_weight = not self._weights.isdisjoint(inputs)
        if takes_weight and _is_small_jit(source):
            return inline(
                source.params["jaxpr"],
                inputs,
                self._constant,
                lambda inner, own: self._add(located_at(source, inner), own),
            )
        equation = Equation.of(source, len(self.equations), inputs)
        self.equations.append(equation)
        if takes_weight and equation.name in MOVES:
            self._weights.update(equation.outputs)
        return equation.outputs

    def _constant(self, aval: Any, array: Any) -> Value:
        self.constants[value := Value(aval)] = array
        return value


def _is_small_jit(equation: JaxprEqn) -> bool:
    """Tells whether to inline a call, so that what follows its product can fuse.

    A call with several products stays one, since a model's layers then share its trace and its lowering.
    """
    if equation.primitive.name != "jit":
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    has_several = any(itertools.islice(equations_named(PRODUCTS, [equation]), 1, None))
    return not has_several and not any(isinstance(each, Sharding) for each in shardings)
