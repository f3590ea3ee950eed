"""`Builder` turns an epilogue's equations into a program's steps.

Values that depend on the accumulator are translated going forward. Their other inputs are then followed backward,
through element-wise operations and broadcasts, to arrays that the kernel can read as they are.
"""

from typing import NamedTuple

import numpy as np

from jax_blockscale.fusion.graph import Equation, Value
from jax_blockscale.fusion.labels import COLUMN, PARITY, Labels, fitted, is_in_storage_order, reshaped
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
    """A `Builder` collects the steps and leaves of the equations that it is given, and the values that they fuse."""

    def __init__(self, accumulator: Value, labels: Labels, rank: int) -> None:
        self.steps = [ACCUMULATOR]
        self.leaves: list[Leaf] = []
        self.fused = {accumulator: Fused(0, fitted(labels, accumulator.shape))}
        self._rank, self._depth = rank, 0
        self._operand_steps: dict[tuple[Value, Labels, int], int] = {}

    def fuse(self, equation: Equation) -> None:
        """Fuses `equation`, or raises `Unfusable`. Each input must be fused, or independent of the accumulator."""
        first, output = equation.inputs[0], equation.outputs[0]
        if _is_elementwise(equation):
            outputs = [self._elementwise(equation)]
        elif _keeps_order(equation) or (equation.name == "broadcast_in_dim" and first.aval.size == output.aval.size):
            outputs = [self._reshape(first, output.shape)]
        elif equation.name == "transpose":
            outputs = [self._transpose(first, equation.params["permutation"])]
        elif equation.name == "slice":
            starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
            ranges = [*map(range, starts, limits, equation.params["strides"] or [1] * len(starts))]
            outputs = [self._slice(first, ranges)]
        elif equation.name == "unstack" and self.fused[first].labels[equation.params["axis"]] == PARITY:
            step, labels = self.fused[first]
            outputs = [Fused(self._take_alternate(step, i), tuple(x for x in labels if x != PARITY)) for i in range(2)]
        else:
            raise Unfusable("it is not an element-wise operation that kernels have")
        self.fused.update(zip(equation.outputs, outputs, strict=True))

    def _elementwise(self, equation: Equation) -> Fused:
        if reason := _unsupported_reason(equation):
            raise Unfusable(reason)
        own = [value for value in equation.inputs if value in self.fused]
        kinds = {(self.fused[value].labels, self.steps[self.fused[value].step].span) for value in own}
        if any(value.shape != equation.outputs[0].shape for value in own):
            raise Unfusable("it broadcasts the product")
        if len(kinds) > 1:
            raise Unfusable("it combines elements from different places")
        ((labels, span),) = kinds
        if PARITY in labels:
            raise Unfusable("its input is split into pairs; take the even and odd columns first")
        step = self._translate(equation, labels, span)
        if len(self.leaves) > MAX_OPERANDS:
            raise Unfusable(f"a kernel takes at most {MAX_OPERANDS} operands and constants")
        return Fused(step, labels)

    def _reshape(self, value: Value, shape: tuple[int, ...]) -> Fused:
        step, labels = self.fused[value]
        if (kept := reshaped(labels, value.shape, shape)) is not None:
            return Fused(step, kept)
        if self._has_pairs(value, len(labels) - 1) and shape == (*value.shape[:-1], value.shape[-1] // 2, 2):
            return Fused(step, fitted((*labels, PARITY), shape))
        raise Unfusable("it regroups the product's axes")

    def _transpose(self, value: Value, permutation: tuple[int, ...]) -> Fused:
        step, labels = self.fused[value]
        labels = tuple(labels[axis] for axis in permutation)
        if not is_in_storage_order(labels, self._rank):
            raise Unfusable("kernels swap only the last two axes")
        return Fused(step, labels)

    def _slice(self, value: Value, ranges: list[range]) -> Fused:
        step, labels = self.fused[value]
        sliced = [axis for axis, size in enumerate(value.shape) if ranges[axis] != range(size)]
        if not sliced:
            return self.fused[value]
        axis, size = sliced[0], value.shape[sliced[0]]
        takes_alternate = len(sliced) == 1 and ranges[axis] in (range(0, size, 2), range(1, size, 2))
        if takes_alternate and (labels[axis] == PARITY or self._has_pairs(value, axis)):
            return Fused(self._take_alternate(step, ranges[axis].start), fitted(labels, (*map(len, ranges),)))
        raise Unfusable("kernels take only the even or the odd ones of an even number of columns")

    def _has_pairs(self, value: Value, axis: int) -> bool:
        """Tells whether `axis` runs along all of the accumulator's columns, and their number is even."""
        step, labels = self.fused[value]
        is_whole = labels[axis : axis + 1] == (COLUMN,) and self.steps[step].span == ONE_COLUMN and PARITY not in labels
        return is_whole and value.shape[axis] % 2 == 0

    def _take_alternate(self, step: int, parity: int) -> int:
        """Adds a step that takes the even (`parity` 0) or odd (1) columns of `step`, and returns its index."""
        return self._add(Step("slice", (step,), self.steps[step].dtype, COLUMN_PAIR, parity))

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
        key = (value, labels, span if COLUMN in labels else ALL_COLUMNS)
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
            axis = labels[equation.params["dimension"]]
            coordinate = Step("coordinate", (), np.dtype(np.int32), span if axis == COLUMN else ALL_COLUMNS, axis)
            return self._cast(self._add(coordinate), value.aval.dtype)
        if (_is_elementwise(equation) or equation.name == "pvary") and not _unsupported_reason(equation):
            return self._translate(equation, labels, span)
        if (earlier := _labels_of_input(equation, labels)) is not None:
            return self._step_for(equation.inputs[0], earlier, span)
        return self._read(value, labels, span)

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


def _is_elementwise(equation: Equation) -> bool:
    return equation.name in (*ELEMENTWISE, *IDENTITIES, _CAST)


def _unsupported_reason(equation: Equation) -> str | None:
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


def _labels_of_input(equation: Equation, labels: Labels) -> Labels | None:
    """Returns the input's labels, given the output's, if the equation only rearranges or broadcasts it, or None."""
    if equation.name == "broadcast_in_dim":
        return fitted([labels[i] for i in equation.params["broadcast_dimensions"]], equation.inputs[0].shape)
    if equation.name == "transpose":
        return tuple(labels[i] for i in np.argsort(equation.params["permutation"]))
    if _keeps_order(equation):
        return reshaped(labels, equation.outputs[0].shape, equation.inputs[0].shape)
    return None


def _keeps_order(equation: Equation) -> bool:
    """Tells whether the equation changes only the shape, and leaves the elements in row-major order."""
    return equation.name == "squeeze" or (equation.name == "reshape" and equation.params["dimensions"] is None)
