"""A `Region` is the function under `overlap`, as a flat list of equations."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.lax import convert_element_type_p
from jax.sharding import Sharding

from jax_blockscale import _compat
from jax_blockscale.fusion.graph import (
    CALLS,
    Equation,
    Value,
    equations_named,
    inline,
    live_equations,
    located_at,
    types_of,
)
from jax_blockscale.ops.core import call
from jax_blockscale.ops.core.per_shard import jaxpr_of_whole

# Up to this many rows of x, a matmul is short enough for the gaps around it to count.
FEW_ROWS = {"jbs_matmul": 64, "jbs_ragged_dot": 512}
_LOOPS = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}

overlap_p = call.define_call("jbs_overlap")


class Region:
    """A `Region` inlines every call that derivatives alone needed, since it is made while lowering."""

    def __init__(self, jaxpr: Any, any_rows: bool) -> None:
        self.inputs = [*map(Value, jaxpr.in_avals)]
        self.constants: dict[Value, Any] = {}
        self.of_any_rows: set[Equation] = set()  # these take in their prologues whatever their size
        self._equations: list[Equation] = []
        self._casts: dict[Hashable, list[Value]] = {}
        self.results = self._inline(jaxpr, self.inputs, None, any_rows)
        self.equations, self.users = live_equations(self._equations, self.results)

    def constant(self, aval: Any, array: Any) -> Value:
        self.constants[value := Value(aval)] = array
        return value

    def reshaped(self, value: Value, shape: tuple[int, ...]) -> Value:
        if value.shape == shape:
            return value
        jaxpr = jax.make_jaxpr(lambda x: x.reshape(shape))(value.aval)
        return inline(jaxpr, [value], self.constant, lambda source, inputs: Equation.of(source, 0, inputs).outputs)[0]

    def between(self, first: int, last: int) -> Sequence[Equation]:
        """Returns the equations from one position to another, both included."""
        return self._equations[first : last + 1]

    def _inline(self, jaxpr: Any, inputs: Sequence[Value], caller: JaxprEqn | None, any_rows: bool) -> list[Value]:
        def add(source: JaxprEqn, inputs: list[Value]) -> list[Value]:
            return self._add(located_at(caller, source) if caller else source, inputs, any_rows)

        return inline(jaxpr, inputs, self.constant, add)

    def _add(self, source: JaxprEqn, inputs: list[Value], any_rows: bool) -> list[Value]:
        if source.primitive is overlap_p:
            return self._inline(source.params["jaxpr"], inputs, source, any_rows or source.params["any_rows"])
        # The layers of a large model go on sharing their calls' lowering.
        if (body := _body(source)) is not None and (any_rows or not has_only_large_products(body)):
            return self._inline(body, inputs, source, any_rows)
        # Two operations that each cast one value then share the cast, which a prologue stores for the second.
        cast = (
            (*inputs, source.params["new_dtype"], source.params["weak_type"])
            if source.primitive is convert_element_type_p
            else None
        )
        if cast in self._casts:
            return self._casts[cast]
        equation = Equation.of(_with_overlapped_bodies(source), len(self._equations), inputs)
        self._equations.append(equation)
        if cast:
            self._casts[cast] = equation.outputs
        if any_rows:
            self.of_any_rows.add(equation)
        return equation.outputs


def has_few_rows(equation: JaxprEqn) -> bool:
    """Tells whether a matmul's x, whose leaves are its first operands, is within `FEW_ROWS`."""
    return math.prod(types_of(equation.invars)[0].shape[:-1]) <= FEW_ROWS[equation.primitive.name]


def has_only_large_products(jaxpr: Any) -> bool:
    return {*map(has_few_rows, equations_named(FEW_ROWS, jaxpr.eqns))} == {False}


def _body(equation: JaxprEqn) -> Any:
    """Returns the jaxpr that may take a call's place, or None."""
    name, params = equation.primitive.name, equation.params
    if name == "jbs_per_shard":
        return jaxpr_of_whole(params["local"], types_of(equation.invars))
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    is_recomputed = name == "remat2" and params["differentiated"]  # its barrier keeps XLA from undoing that
    if name not in CALLS or equation.primitive is call.known_p or is_recomputed:
        return None
    return None if any(isinstance(each, Sharding) for each in shardings) else params[CALLS[name]]


def _with_overlapped_bodies(equation: JaxprEqn) -> JaxprEqn:
    """Returns a loop or a `cond` whose bodies are regions of their own, or any other equation as it is."""

    def bind(body: Any, *inputs: jax.Array) -> Any:
        jaxpr, constants = _compat.separate_consts(body)
        return overlap_p.bind(*constants, *inputs, jaxpr=jaxpr, any_rows=False)

    def overlapped(body: Any) -> Any:
        if not any(map(has_few_rows, equations_named(FEW_ROWS, body.eqns))):
            return body
        return jax.make_jaxpr(functools.partial(bind, body))(*body.in_avals)

    if (key := _LOOPS.get(equation.primitive.name)) is None:
        return equation
    bodies = equation.params[key]
    bodies = tuple(map(overlapped, bodies)) if isinstance(bodies, tuple) else overlapped(bodies)
    return equation.replace(params=equation.params | {key: bodies})
