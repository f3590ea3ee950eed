"""Defines `Context`, which is the interpreter as its rules see it."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from jax.extend import source_info_util

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.fusion.graph import Equation
from jax_blockscale.ops.quantize.api import bind_dequantize
from jax_blockscale.transforms import tracing
from jax_blockscale.transforms.options import Formats
from jax_blockscale.transforms.weight import Weight, is_weight, typed_as


class Context(abc.ABC):
    """A `Context` runs jaxprs on values that may be `Weight`s, and expands those that a rule cannot keep.

    With `is_linear` it fuses nothing, since JAX transposes a JVP rule and cannot transpose an epilogue.
    """

    def __init__(self, formats: Formats, is_linear: bool = False) -> None:
        self.formats, self.is_linear = formats, is_linear
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._names_used = 0

    @abc.abstractmethod
    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """Returns the outputs of a jaxpr. Those that are views of weights are still `Weight`s."""

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that was written for plain arrays, on pytrees that hold `Weight`s."""
        traced = tracing.trace(function, args, is_weight)
        return traced.unflatten(self.run(traced.jaxpr, traced.inputs))

    def for_tangents(self) -> Self:
        return type(self)(Formats(), is_linear=True)

    def call_shared(self, key: Hashable, make: Callable[[], Callable[..., Any]], inputs: Sequence[Any]) -> Any:
        """Calls the function that `make` made for an earlier layer with this `key`, so that JAX reuses its trace.

        A trace that holds a weight's name is not reused, since it would name the earlier layer's.
        """
        function, names_used = self._functions.pop(key, None) or make(), self._names_used
        outputs = function(*inputs)
        if names_used == self._names_used and not any(map(is_weight, outputs)):
            self._functions[key] = function
        return outputs

    def expanded(self, weight: Weight, where: str, reason: str) -> Any:
        """Returns a weight's values as a plain array. If it was packed, `explain` tells where, and why."""
        if not isinstance(q := weight.array, QuantizedArray):
            return q
        self._names_used += 1
        notes = (("weight", weight.name.path), ("at", where), ("reason", reason))
        return bind_dequantize(q, q.dtype, None, notes).astype(weight.dtype)

    def plain(self, equation: Equation, values: Sequence[Any], avals: Sequence[Any], reason: str) -> list[Any]:
        """Returns `values` with every weight expanded, for an equation that has them as `avals`."""
        if not any(map(is_weight, values)):
            return list(values)
        where = f"{equation.name}, {source_info_util.summarize(equation.source.source_info)}".rstrip(", ")
        return [
            typed_as(self.expanded(value, where, reason), aval) if is_weight(value) else value
            for value, aval in zip(values, avals, strict=True)
        ]

    def bind(self, equation: Equation, inputs: Sequence[Any], reason: str = "it is not a product") -> Sequence[Any]:
        """Runs an equation as it was traced, on expanded weights."""
        return equation.bind(self.plain(equation, inputs, [value.aval for value in equation.inputs], reason))
