"""An RMS norm between two matmuls needs no work of its own, since `(x * r * gain) @ w` is `((x * gain) @ w) * r`.

Here r is a function of a row's sum of squares. The first matmul's epilogue also writes `x * gain`, and each tile's sum
of squares. The second's adds those up, and multiplies by r. `x * gain` is rounded to bfloat16, which is as precise at
any scale whose squares float32 can hold. That is not so of float16, nor of other reductions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_blockscale.fusion.operations import REDUCTIONS
from jax_blockscale.fusion.program import ALL_COLUMNS, FLOAT32, ONE_COLUMN, Operand, Program, Result, Step
from jax_blockscale.fusion.prologue import Prologue, only_repeats

_BFLOAT16 = np.dtype(jnp.bfloat16)
_WIDE_RANGE = (FLOAT32, _BFLOAT16)
_MAX_FACTORS = 8


class _Factor(NamedTuple):
    step: int
    divides: bool = False


class Extended(NamedTuple):
    """An `Extended` program has further operands. The last are `leaves`: the prologue's operands and constants."""

    program: Program
    leaves: Sequence[Step]


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    """An `RmsNorm` is a prologue that multiplies x by gains, and by factors that depend on its row's sum of squares."""

    prologue: Prologue
    x: int  # this and the next are indices of the prologue's steps
    sum_of_squares: int
    gains: Sequence[_Factor]
    row_factors: Sequence[_Factor]

    @classmethod
    def of(cls, prologue: Prologue) -> RmsNorm | None:
        """Returns the norm that `prologue` is, or None if it is anything else."""
        steps = prologue.steps
        reductions = [index for index, step in enumerate(steps) if step.op in REDUCTIONS]
        if prologue.dtype != _BFLOAT16 or len(reductions) != 1:
            return None
        (total,) = reductions
        after_total = {total}
        for index, step in enumerate(steps):
            if not after_total.isdisjoint(step.inputs):
                after_total.add(index)

        squared = _squared_in(steps, steps[total])
        factors = _factors(steps, prologue.results[0], squared)
        x = next((each for each in factors if _before_casts(steps, each.step) == squared and not each.divides), None)
        if x is None or not after_total.isdisjoint(prologue.results[1:]):
            return None
        factors.remove(x)
        gains = [each for each in factors if each.step not in after_total]
        row_factors = [each for each in factors if each.step in after_total]
        if any(steps[each.step].span != ALL_COLUMNS for each in row_factors):
            return None
        return cls(prologue, x.step, total, gains, row_factors)

    def started_by(self, program: Program, result: Result, operand: int) -> Extended:
        """Returns the first matmul's program with more results. Its `result` is the prologue's `operand`.

        They are what the prologue stores for other operations, x times the gains, and x's sums of squares.
        """
        steps = _Steps(self.prologue, program)
        (leaf,) = (i for i, step in enumerate(self.prologue.steps) if (step.op, step.parameter) == ("operand", operand))
        steps.copies[leaf] = steps.add(Step("cast", (result.step,), result.dtype, ONE_COLUMN))
        stored = [Result(steps.copy(i), self.prologue.steps[i].dtype) for i in self.prologue.results[1:]]
        scaled = Result(steps.product(steps.in_float32(self.x), self.gains), _BFLOAT16)
        squares = Result(steps.in_float32(*self.prologue.steps[self.sum_of_squares].inputs), FLOAT32, is_summed=True)
        return steps.extended(results=(*program.results, *stored, scaled, squares), names=(*program.names, "next norm"))

    def finished_before(self, program: Program) -> Extended:
        """Returns the second matmul's program, after the row's factors. Its first further operand is the sums."""
        steps = _Steps(self.prologue, Program.cast(FLOAT32))
        steps.copies[self.sum_of_squares] = steps.read(FLOAT32, Operand(ALL_COLUMNS, is_summed=True))
        scaled = Result(steps.product(0, self.row_factors), FLOAT32)
        first, leaves = steps.extended(results=(scaled,), names=self.prologue.names)
        return Extended(program.after(first), leaves)


def _squared_in(steps: Sequence[Step], total: Step) -> int | None:
    """Returns the step whose squares a reduction adds in float32, or None if it is another reduction."""
    square = steps[_before_casts(steps, total.inputs[0])]
    inputs = {_before_casts(steps, index) for index in square.inputs}
    is_square = (square.op, square.parameter) in (("mul", None), ("square", None), ("integer_pow", 2))
    if (total.op, total.dtype) != ("reduce_sum", FLOAT32) or not is_square or square.dtype not in _WIDE_RANGE:
        return None
    x, *others = inputs
    return x if steps[x].span == ONE_COLUMN and not others else None


def _factors(steps: Sequence[Step], result: int, x: int | None) -> list[_Factor]:
    """Returns the steps whose product `result` is, but for rounding. `x` and the values for a whole row stay whole."""
    factors, pending = list[_Factor](), [_Factor(result)]
    while pending:
        factor = pending.pop()
        step = steps[index := _before_casts(steps, factor.step)]
        is_product = step.op in ("mul", "div") and step.dtype in _WIDE_RANGE and step.span == ONE_COLUMN
        if is_product and index != x and len(factors) + len(pending) < _MAX_FACTORS:
            first, second = step.inputs
            pending += _Factor(first, factor.divides), _Factor(second, factor.divides != (step.op == "div"))
        else:
            factors.append(factor._replace(step=_before_repeats(steps, factor.step)))
    return factors


def _before_repeats(steps: Sequence[Step], index: int) -> int:
    """Returns the step that this one only repeats along K."""
    while only_repeats(steps, steps[index]):
        (index,) = steps[index].inputs
    return index


def _before_casts(steps: Sequence[Step], index: int) -> int:
    """Returns the step that this one only repeats, widens or rounds to bfloat16."""
    while (step := steps[index]).dtype in _WIDE_RANGE and (step.op == "cast" or _subtracts_zero(steps, step)):
        index = step.inputs[0]
    return index


def _subtracts_zero(steps: Sequence[Step], step: Step) -> bool:
    """Tells whether a step subtracts a constant zero, which is the mean in Flax's `RMSNorm`."""
    if step.op != "sub":
        return False
    subtracted = steps[_before_repeats(steps, step.inputs[1])]
    return (subtracted.op, subtracted.parameter) == ("constant", 0)


class _Steps:
    """`_Steps` adds steps to a program. It copies those of a prologue as they are needed."""

    def __init__(self, prologue: Prologue, program: Program) -> None:
        self.copies: dict[int, int] = {}  # from the index of a prologue's step to that of the program's
        self._source, self._program = prologue.steps, program
        self._steps, self._operands, self._leaves = list(program.steps), list(program.operands), list[Step]()

    def add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def read(self, dtype: np.dtype, operand: Operand) -> int:
        self._operands.append(operand)
        return self.add(Step("operand", (), dtype, operand.span, len(self._operands) - 1))

    def in_float32(self, index: int) -> int:
        return self.add(Step("cast", (self.copy(index),), FLOAT32, self._source[index].span))

    def product(self, first: int, factors: Sequence[_Factor]) -> int:
        for index, divides in factors:
            first = self.add(Step("div" if divides else "mul", (first, self.in_float32(index)), FLOAT32, ONE_COLUMN))
        return first

    def extended(self, results: tuple[Result, ...], names: tuple[str, ...]) -> Extended:
        program = Program(tuple(self._steps), tuple(self._operands), results, names, self._program.outside)
        return Extended(program, self._leaves)

    def copy(self, index: int) -> int:
        if index not in self.copies:
            if (step := self._source[index]).inputs:
                self.copies[index] = self.add(step._replace(inputs=tuple(map(self.copy, step.inputs))))
            else:
                self._leaves.append(step)
                self.copies[index] = self.read(step.dtype, Operand(step.span))
        return self.copies[index]
