"""A `Graph` is a traced function as a flat list of equations, any subset of which can be run."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jax_blockscale._compat import NamedAxisEffect

# An *annotated call* matters only to differentiation. This table gives the parameter that holds the body of each.
# Such a call fuses whole or not at all, so that one which stays outside the kernel keeps its derivative rule.
_ANNOTATED_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}
# These call one jaxpr, once, on all their inputs.
CALLS = {"jit": "jaxpr", "jbs_overlap": "jaxpr", "jbs_known": "jaxpr", **_ANNOTATED_CALLS}
# These matter only to JAX's transformations.
_ANNOTATIONS = ("copy", "name", "stop_gradient", "pvary", "jbs_saveable", "jbs_identity")
_REARRANGEMENTS = ("reshape", "squeeze", "transpose")
_MOVES = (*_REARRANGEMENTS, "broadcast_in_dim", "slice", "split", "unstack", "rev")
# Outside `jit`, JAX 0.11 cannot differentiate these on explicit mesh axes. `Graph` inlines the `jit` that
# `jnp.maximum` has, so they are given one again.
_JITTED = {"max": jax.jit(lax.max, inline=True), "min": jax.jit(lax.min, inline=True)}


@dataclasses.dataclass(eq=False)
class Value:
    """A `Value` is an array in a graph: its argument, a constant, or an output of an equation."""

    aval: Any
    producer: Equation | None = None  # the equation that computes it; None for the argument and for constants
    body_result: Value | None = None  # for an annotated call's output, the result of the call's inlined body

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


@dataclasses.dataclass(eq=False)
class Equation:
    """An `Equation` is a jaxpr equation, with its `position` in the graph and `Value`s for its variables."""

    source: JaxprEqn
    position: int
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, source: JaxprEqn, position: int, inputs: list[Value]) -> Equation:
        """Returns the equation with new values as its outputs."""
        equation = cls(source, position, inputs)
        equation.outputs = [Value(aval, equation) for aval in types_of(source.outvars)]
        return equation

    @property
    def name(self) -> str:
        return self.source.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.source.params

    @property
    def only_rearranges(self) -> bool:
        """Tells whether the output has each of the input's elements once."""
        is_unit_broadcast = self.name == "broadcast_in_dim" and self.inputs[0].aval.size == self.outputs[0].aval.size
        return is_unit_broadcast or self.name in _REARRANGEMENTS

    @property
    def keeps_order(self) -> bool:
        """Tells whether the equation changes only the shape, and leaves the elements in row-major order."""
        return (
            self.only_rearranges
            and self.name != "transpose"
            and (self.name != "reshape" or self.params["dimensions"] is None)
        )

    @property
    def keeps_values(self) -> bool:
        """Tells whether the output has the input's elements in the same order."""
        return self.keeps_order or self.name in _ANNOTATIONS

    @property
    def only_moves(self) -> bool:
        """Tells whether the equation only rearranges, repeats or drops elements, and does no arithmetic."""
        return self.name in _MOVES

    @property
    def has_own_derivative(self) -> bool:
        return self.name in _ANNOTATED_CALLS

    @property
    def has_effects(self) -> bool:
        return has_effects(self.source)

    def location(self) -> contextlib.AbstractContextManager[Any]:
        """Makes errors and profiles refer to the equation's own line and named scopes."""
        info = self.source.source_info
        name_stack = source_info_util.current_name_stack() + info.name_stack
        return source_info_util.user_context(info.traceback, name_stack=name_stack)

    def bind(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Computes the outputs from arrays for the inputs."""
        primitive = self.source.primitive
        with self.source.ctx.manager:
            outputs = _JITTED.get(self.name, primitive.bind)(*inputs, **primitive.get_bind_params(self.params))
        return outputs if primitive.multiple_results else [outputs]


def types_of(variables: Any) -> list[Any]:
    return [variable.aval for variable in variables]


def has_effects(jaxpr_or_equation: Any) -> bool:
    """Tells whether it has any effect but that of naming a mapped axis."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in jaxpr_or_equation.effects)


def equations_named(names: Container[str], equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields the equations of these primitives, in calls and loops too."""
    for equation in equations:
        if equation.primitive.name in names:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_named(names, inner.eqns)


def ranges_taken(equation: JaxprEqn) -> list[list[range]]:
    """Returns the range of each axis of the input that each output of a `slice`, `split` or `unstack` takes."""
    params, whole = equation.params, [*map(range, types_of(equation.invars)[0].shape)]
    if equation.primitive.name == "slice":
        strides = params["strides"] or [1] * len(whole)
        return [[*map(range, params["start_indices"], params["limit_indices"], strides)]]
    axis = params["axis"]
    bounds = itertools.accumulate(params.get("sizes", [1] * len(whole[axis])), initial=0)
    return [[*whole[:axis], range(*each), *whole[axis + 1 :]] for each in itertools.pairwise(bounds)]


def located_at(call: JaxprEqn, equation: JaxprEqn) -> JaxprEqn:
    """Gives an inlined equation the call's place in the source. Its own is that of whichever call was traced first."""
    name_stack = call.source_info.name_stack + equation.source_info.name_stack
    return equation.replace(source_info=call.source_info.replace(name_stack=name_stack))


def live_equations(
    equations: Sequence[Equation], results: Iterable[Value]
) -> tuple[list[Equation], dict[Value, list[Equation | None]]]:
    """Returns the equations that matter, and each value's readers from last to first. None stands for the caller."""
    users: dict[Value, list[Equation | None]] = collections.defaultdict(list)
    for value in results:
        users[value].append(None)
    live = []
    for equation in reversed(equations):
        if equation.has_effects or any(value in users for value in equation.outputs):
            live.append(equation)
            for value in equation.inputs:
                users[value].append(equation)
    return live[::-1], users


def run(equations: Iterable[Equation], known: dict[Value, Any]) -> None:
    """Runs the equations in order on the `known` arrays, and adds their outputs to `known`."""
    for equation in equations:
        known.update(zip(equation.outputs, equation.bind([known[value] for value in equation.inputs]), strict=True))


def needed_for(
    equations: Sequence[Equation], targets: Iterable[Value], given: Container[Value], *, effects: bool = False
) -> list[Equation]:
    """Returns the equations that lead from the `given` values to the targets and, if asked, to every effect."""
    live, needed = set(targets), []
    for equation in reversed(equations):
        missing = (value for value in equation.outputs if value not in given)
        if (effects and equation.has_effects) or not live.isdisjoint(missing):
            needed.append(equation)
            live.update(equation.inputs)
    return needed[::-1]


def inline(
    closed: Any,
    arguments: Sequence[Value],
    constant: Callable[[Any, Any], Value],
    add: Callable[[JaxprEqn, list[Value]], list[Value]],
) -> list[Value]:
    """Returns a jaxpr's results. `constant(aval, array)` and `add(equation, inputs)` make the values on the way."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = {var: constant(var.aval, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        return constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    for source in jaxpr.eqns:
        values.update(zip(source.outvars, add(source, [*map(read, source.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


class Graph:
    """A `Graph` traces a `function` of one array, and inlines every `jit`. `known` holds the arrays computed so far."""

    def __init__(self, function: Callable[[jax.Array], Any], aval: Any) -> None:
        # JAX caches traces by function, and `function` may close over something that has since changed.
        traced, shapes = jax.make_jaxpr(lambda y: function(y), return_shape=True)(aval)
        self.equations: list[Equation] = []
        self.known: dict[Value, Any] = {}
        self.argument = Value(aval)
        self.results = self._inline(traced, [self.argument])
        self.result_tree = jax.tree.structure(shapes)
        self.constants = dict(self.known)
        self._drop_unused()

    def needed_for(self, targets: Iterable[Value], given: Container[Value], *, effects: bool) -> list[Equation]:
        return needed_for(self.equations, targets, given, effects=effects)

    def run(self, equations: Iterable[Equation]) -> None:
        run(equations, self.known)

    def constant(self, aval: Any, array: Any) -> Value:
        self.known[value := Value(aval)] = array
        return value

    def _drop_unused(self) -> None:
        live, kept = set(self.results), []
        for equation in reversed(self.equations):
            if equation.has_effects or not live.isdisjoint(equation.outputs):
                kept.append(equation)
                live.update(equation.inputs, (value.body_result for value in equation.outputs if value.body_result))
        self.equations = kept[::-1]

    def _inline(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        return inline(closed, arguments, self.constant, self._add)

    def _add(self, source: JaxprEqn, inputs: list[Value]) -> list[Value]:
        if source.primitive.name == "jit":
            return self._inline(source.params["jaxpr"], inputs)
        body = None if source.effects else _ANNOTATED_CALLS.get(source.primitive.name)
        inner = self._inline(source.params[body], inputs) if body else [None] * len(source.outvars)
        equation = Equation(source, len(self.equations), inputs)
        equation.outputs = [Value(var.aval, equation, same) for var, same in zip(source.outvars, inner, strict=True)]
        self.equations.append(equation)
        return equation.outputs
