"""`Builder` turns an epilogue's equations into a program's steps.

Values that depend on the accumulator are translated going forward. Their other inputs are then followed backward,
through element-wise operations and broadcasts, to arrays that the kernel can read as they are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_blockscale.array.view import size_of
from jax_blockscale.fusion.graph import Equation, Graph, Value, types_of
from jax_blockscale.fusion.labels import (
    COLUMN,
    ROW,
    Label,
    Labels,
    adjacent_columns,
    differ_only_in_ones,
    fitted,
    interleaved,
    reshaped,
    runs_along,
    whole,
    with_adjacent_columns,
)
from jax_blockscale.fusion.operations import DTYPES, ELEMENTWISE, IDENTITIES
from jax_blockscale.fusion.program import ACCUMULATOR, ALL_COLUMNS, COLUMN_PAIR, ONE_COLUMN, Step

# Each operand takes registers, and a level of the C++ compiler's template recursion.
MAX_OPERANDS = 64
# Operands are followed backward by recursion, so the start of a longer chain of operations runs before the kernel.
_MAX_DEPTH = 64

_CAST = "convert_element_type"


class Unfusable(Exception):
    """`Unfusable` is raised for an equation that a kernel cannot run. `explain` shows its message as the reason."""


class Fused(NamedTuple):
    """A `Fused` is a value inside the kernel: the index of the step that computes it, and its axes' labels."""

    step: int
    labels: Labels


class Leaf(NamedTuple):
    """A `Leaf` is an array that the kernel reads as an operand."""

    value: Value
    labels: Labels


class Builder:
    """A `Builder` collects the steps and leaves of the equations that it is given, and the values that they fuse.

    The graph's argument has these `axes` of an accumulator of `rank` axes, whose others have size one.
    """

    def __init__(self, graph: Graph, axes: Sequence[int], rank: int, has_row_mask: Callable[[], bool]) -> None:
        sizes = dict(zip(axes, graph.argument.shape, strict=True))
        self.steps = [ACCUMULATOR]
        self.leaves: list[Leaf] = []
        self.fused = {graph.argument: Fused(0, tuple(map(whole, axes, graph.argument.shape)))}
        self._graph, self._has_row_mask, self._depth = graph, has_row_mask, 0
        self._shape = tuple(sizes.get(axis, 1) for axis in range(-rank, 0))
        self._operand_steps: dict[tuple[Value, Labels, int], int] = {}

    def shape(self, span: int) -> tuple[int, ...]:
        """Returns the accumulator's shape, with one column for each element of a value of this `span`."""
        return (*self._shape[:-1], self._shape[-1] // max(span, 1))

    def fuse(self, equation: Equation) -> None:
        """Fuses `equation`, or raises `Unfusable`. Each input must be fused, or independent of the accumulator."""
        first, output = equation.inputs[0], equation.outputs[0]
        if is_elementwise(equation):
            outputs = [self._elementwise(equation)]
        elif equation.keeps_order:
            outputs = [self._reshape(first, output.shape)]
        elif equation.name == "transpose":
            step, labels = self.fused[first]
            outputs = [Fused(step, tuple(labels[axis] for axis in equation.params["permutation"]))]
        elif equation.name == "slice":
            starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
            ranges = [*map(range, starts, limits, equation.params["strides"] or [1] * len(starts))]
            outputs = [self._slice(first, ranges)]
        elif (
            equation.name == "unstack"
            and len(equation.outputs) == 2
            and self._has_pairs(first, equation.params["axis"])
        ):
            axis = equation.params["axis"]
            halves = (self._take_alternate(first, axis, parity) for parity in range(2))
            outputs = [Fused(step, labels[:axis] + labels[axis + 1 :]) for step, labels in halves]
        elif (axis := joined_axis(equation.source)) is not None:
            outputs = [self._interleave(equation, axis)]
        else:
            raise Unfusable("it is not an element-wise operation that kernels have")
        self.fused.update(zip(equation.outputs, outputs, strict=True))

    def _elementwise(self, equation: Equation) -> Fused:
        if reason := unsupported_reason(equation):
            raise Unfusable(reason)
        if any(value.shape != equation.outputs[0].shape for value in equation.inputs if value in self.fused):
            raise Unfusable("it broadcasts the product")
        labels, span = self._place_of_inputs(equation)
        step = self._translate(equation, labels, span)
        self._check_operands()
        return Fused(step, labels)

    def _interleave(self, equation: Equation, axis: int) -> Fused:
        """Adds a step that joins two values for each pair of columns, along `axis` of the equation's output."""
        labels, span = self._place_of_inputs(equation)
        if span != COLUMN_PAIR:
            raise Unfusable("kernels join only what they compute from the even and the odd columns")
        inputs = tuple(self._step_for(value, labels, span) for value in equation.inputs)
        self._check_operands()
        step = self._add(Step("interleave", inputs, equation.outputs[0].aval.dtype, ONE_COLUMN))
        return Fused(
            step, interleaved((*labels[:axis], (), *labels[axis:]) if equation.name == "stack" else labels, axis)
        )

    def _place_of_inputs(self, equation: Equation) -> tuple[Labels, int]:
        """Returns the labels and the span that the equation's fused inputs share."""
        own = (self.fused[value] for value in equation.inputs if value in self.fused)
        place, *others = {(labels, self.steps[step].span) for step, labels in own}
        if others:
            raise Unfusable("it combines elements from different places")
        return place

    def _check_operands(self) -> None:
        if len(self.leaves) > MAX_OPERANDS:
            raise Unfusable(f"a kernel takes at most {MAX_OPERANDS} operands and constants")

    def _reshape(self, value: Value, shape: tuple[int, ...]) -> Fused:
        step, labels = self.fused[value]
        if (moved := reshaped(labels, value.shape, shape)) is None:
            raise Unfusable("it cuts the product's axes unevenly")
        # masking.py cannot follow the rows through an operand that has only some factors of them.
        if runs_along(moved, ROW) and whole(ROW, self._shape[ROW]) not in moved and self._has_row_mask():
            raise Unfusable("it splits or merges the rows of a ragged product")
        return Fused(step, moved)

    def _slice(self, value: Value, ranges: list[range]) -> Fused:
        sliced = [axis for axis, size in enumerate(value.shape) if ranges[axis] != range(size)]
        if not sliced:
            return self.fused[value]
        axis, size = sliced[0], value.shape[sliced[0]]
        takes_alternate = len(sliced) == 1 and ranges[axis] in (range(0, size, 2), range(1, size, 2))
        if takes_alternate and self._has_pairs(value, axis):
            return self._take_alternate(value, axis, ranges[axis].start)
        raise Unfusable("kernels take only the even or the odd ones of an even number of columns")

    def _has_pairs(self, value: Value, axis: int) -> bool:
        """Tells whether elements 2i and 2i + 1 along `axis` are a pair of the accumulator's columns."""
        step, labels = self.fused[value]
        return self.steps[step].span == ONE_COLUMN and adjacent_columns(labels[axis]) % 2 == 0

    def _take_alternate(self, value: Value, axis: int, parity: int) -> Fused:
        """Adds a step that takes the even (`parity` 0) or odd (1) columns of `value`, which lie along `axis`."""
        step, labels = self.fused[value]
        taken = self._add(Step("slice", (step,), self.steps[step].dtype, COLUMN_PAIR, parity))
        return Fused(taken, with_adjacent_columns(labels, axis, adjacent_columns(labels[axis]) // 2))

    def _translate(self, equation: Equation, labels: Labels, span: int) -> int:
        inputs = tuple(self._step_for(value, fitted(labels, value.shape), span) for value in equation.inputs)
        dtype = equation.outputs[0].aval.dtype
        if equation.name not in ELEMENTWISE:
            return self._cast(inputs[0], dtype)
        parameter = ELEMENTWISE[equation.name].parameter
        widest = max(self.steps[i].span for i in inputs)
        return self._add(Step(equation.name, inputs, dtype, widest, parameter and equation.params[parameter]))

    def _step_for(self, value: Value, labels: Labels, span: int) -> int:
        """Returns the step that gives `value`, adding it if need be, for a use with these `labels` and `span`."""
        if value in self.fused:
            return self.fused[value].step
        key = (value, labels, span if runs_along(labels, COLUMN) else ALL_COLUMNS)
        if key not in self._operand_steps:
            self._depth += 1
            self._operand_steps[key] = self._follow(*key) if self._depth < _MAX_DEPTH else self._read(*key)
            self._depth -= 1
        return self._operand_steps[key]

    def _follow(self, value: Value, labels: Labels, span: int) -> int:
        """Returns a step that computes `value` from its producer's inputs, or else one that reads it from memory."""
        equation = value.producer
        if value.body_result is not None:
            return self._step_for(value.body_result, labels, span)
        if equation is None:
            return self._read(value, labels, span)
        if equation.name == "iota":
            return self._cast(self._count_along(labels[equation.params["dimension"]], span), value.aval.dtype)
        if (is_elementwise(equation) or equation.name == "pvary") and not unsupported_reason(equation):
            return self._translate(equation, labels, span)
        if (earlier := self._labels_of_input(equation, labels, span)) is not None:
            return self._step_for(equation.inputs[0], earlier, span)
        return self._read(value, labels, span)

    def _labels_of_input(self, equation: Equation, labels: Labels, span: int) -> Labels | None:
        """Returns the input's labels, given the output's, if the equation only rearranges or broadcasts it, or None."""
        if equation.name == "broadcast_in_dim":
            return fitted([labels[i] for i in equation.params["broadcast_dimensions"]], equation.inputs[0].shape)
        if equation.name == "transpose":
            return tuple(labels[i] for i in np.argsort(equation.params["permutation"]))
        if not equation.keeps_order:
            return None
        before, after = equation.inputs[0].shape, equation.outputs[0].shape
        # An array that has the accumulator's own axes can be read as it is, which what it was regrouped from may not.
        is_ready = all(self._is_whole(label, span) for label in labels) and not differ_only_in_ones(before, after)
        return None if is_ready else reshaped(labels, after, before)

    def _count_along(self, label: Label, span: int) -> int:
        """Returns a step that counts along an axis with `label`. A kernel counts only along the accumulator's own."""
        span = span if runs_along([label], COLUMN) else ALL_COLUMNS
        if self._is_whole(label, span):
            return self._add(Step("coordinate", (), np.dtype(np.int32), span, label[0].axis if label else None))
        indices = jnp.arange(size_of(label), dtype=np.int32)
        return self._read(self._graph.constant(jax.typeof(indices), indices), (label,), span)

    def _is_whole(self, label: Label, span: int) -> bool:
        """Tells whether an axis with `label` is one of the accumulator's own, or has size one."""
        return not label or label == whole(label[0].axis, self.shape(span)[label[0].axis])

    def _read(self, value: Value, labels: Labels, span: int) -> int:
        self.leaves.append(Leaf(value, labels))
        return self._add(Step("operand", (), value.aval.dtype, span, len(self.leaves) - 1))

    def _cast(self, step: int, dtype: np.dtype) -> int:
        return (
            step if self.steps[step].dtype == dtype else self._add(Step("cast", (step,), dtype, self.steps[step].span))
        )

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1


def joined_axis(equation: JaxprEqn) -> int | None:
    """Returns the axis along which an equation stacks two arrays, or None if it does something else."""
    parameter = {"stack": "axis", "concatenate": "dimension"}.get(equation.primitive.name)
    if parameter is None or len(equation.invars) != 2:
        return None
    axis, (first, second, output) = equation.params[parameter], types_of((*equation.invars, *equation.outvars))
    return axis if output.shape[axis] == 2 and first.shape == second.shape else None


def is_elementwise(equation: Equation) -> bool:
    return equation.name in (*ELEMENTWISE, *IDENTITIES, _CAST)


def unsupported_reason(equation: Equation) -> str | None:
    """Returns why kernels cannot run an element-wise equation, or None if they can."""
    first, output = equation.inputs[0].aval, equation.outputs[0].aval
    for value in (*equation.inputs, *equation.outputs):
        if value.aval.dtype not in DTYPES:
            return f"kernels do not compute in {value.aval.dtype}"
    if equation.name == "bitcast_convert_type" and first.shape != output.shape:
        return "it changes the number of elements"
    if equation.params.get("accuracy") is not None or equation.params.get("out_dtype") is not None:
        return "it asks for an accuracy or a type of its own"
    return None
