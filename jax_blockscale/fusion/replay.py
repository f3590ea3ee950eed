"""Derivatives use a `Replay` of an epilogue's fused part, since a `Program` has lost the custom derivative rules."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.fusion import masking
from jax_blockscale.fusion.builder import Fused
from jax_blockscale.fusion.graph import Equation, Value, needed_for, run

# The derivatives of these primitives, and of those that only move elements, read none of their inputs.
_LINEAR = ("add", "sub", "neg", "convert_element_type", "copy", "name", "pvary", "stack", "concatenate")


@dataclasses.dataclass(frozen=True)
class Replay:
    """A `Replay` reruns the fused equations as traced. It holds no tracer, so it may outlive the trace that made it."""

    equations: Sequence[Equation]
    accumulator: Value
    traced: Sequence[Value]  # the tracers that the equations read
    constants: Mapping[Value, Any]
    results: Sequence[Value]
    fused: Mapping[Value, Fused]  # the values that the program computes, each with its step
    outers: Mapping[Value, int]  # the `outer` of each of those, which rowwise.py defines

    def __call__(
        self, targets: Sequence[Value], given: Mapping[Value, jax.Array], row_mask: jax.Array | None
    ) -> list[jax.Array]:
        """Computes the targets from the `given` arrays. With a `row_mask`, they are zero in rows where it is false."""
        known = {**self.constants, **given}
        equations = needed_for(self.equations, targets, known)
        if row_mask is None:
            run(equations, known)
        else:
            outers = {value: self.outers[value] for value in targets if value in self.outers}
            masking.run(equations, known, targets, outers, row_mask)
        return [known[value] for value in targets]

    def perturbed_by(self, values: Iterable[Value]) -> set[Value]:
        """Returns the values that have a tangent if these do."""
        perturbed = set(values)
        for equation in self.equations:
            if equation.name != "stop_gradient" and not perturbed.isdisjoint(equation.inputs):
                perturbed.update(x for x in equation.outputs if jnp.issubdtype(x.aval.dtype, jnp.inexact))
        return perturbed

    def read_by_derivative(self, perturbed: Collection[Value]) -> set[Value]:
        return {value for equation in self.equations for value in _read_by_derivative(equation, perturbed)}

    def residual(self, perturbed: Collection[Value]) -> Value | None:
        """Returns the latest one value from which the derivative can compute all that it reads of the accumulator.

        That is None where the equations are affine in the accumulator, with coefficients that are not `perturbed`.
        """
        read = self.read_by_derivative(perturbed)
        # Computing another output of a value's equation would overwrite the value.
        available = {x for x in self.fused if x.producer is None or len(x.producer.outputs) == 1}
        while True:
            inputs = (value for equation in needed_for(self.equations, read, available) for value in equation.inputs)
            if len(sources := available.intersection([*read, *inputs])) <= 1:
                return next(iter(sources), None)
            available.remove(max(sources, key=lambda value: value.producer.position if value.producer else -1))

    def checkpoint_names(self, values: Iterable[Value]) -> list[str]:
        """Returns the names that `checkpoint_name` gave to fused values among these, or on the way to them."""
        equations = needed_for(self.equations, values, ())
        return [each.params["name"] for each in equations if each.name == "name" and each.outputs[0] in self.fused]


def _read_by_derivative(equation: Equation, perturbed: Collection[Value]) -> Sequence[Value]:
    """Returns the inputs whose values the equation's derivative may read."""
    inputs = equation.inputs
    if equation.name in _LINEAR or equation.only_moves or not any(value in perturbed for value in equation.outputs):
        return ()
    if equation.name == "mul":
        return [value for value, other in zip(inputs, inputs[::-1], strict=True) if other in perturbed]
    if equation.name == "div" and inputs[1] not in perturbed:
        return inputs[1:]
    return inputs[:1] if equation.name == "select_n" else inputs
