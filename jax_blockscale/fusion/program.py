"""A `Program` is the fused part of an epilogue: element-wise steps on a matmul's accumulator and on operands.

The accumulator is `[..., M, N]`. Operands have its rank and broadcast with it. Axes count from the end, so a program
stays the same under `vmap`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.array.packed import Packed, packed_types
from jax_blockscale.formats import SPECS, Format

FLOAT32 = np.dtype(np.float32)

# A value's span is how many of the accumulator's columns one of its elements stands for.
ALL_COLUMNS, ONE_COLUMN, COLUMN_PAIR = 0, 1, 2
_SUMMED_ROWS = 8  # the rows of a summed result are padded to a multiple of this


class Step(NamedTuple):
    """A `Step` computes one value of a program from the earlier steps whose indices are `inputs`.

    Its `op` is a key of `operations.ELEMENTWISE`, or one of these:

    op           parameter
    accumulator  none: it is the first step
    operand      the operand's index
    coordinate   the axis along which it counts, in int32; None for an axis of size one
    slice        0 for the even columns of its input, 1 for the odd
    interleave   none: its two inputs become the even and the odd columns
    cast         none: it converts to `dtype`
    """

    op: str
    inputs: tuple[int, ...]
    dtype: np.dtype
    span: int
    parameter: Hashable = None


ACCUMULATOR = Step("accumulator", (), FLOAT32, ONE_COLUMN)


class Operand(NamedTuple):
    """An `Operand` describes an array that a program reads."""

    span: int
    transposed: bool = False  # whether the array's last two axes are swapped
    is_summed: bool = False  # whether the array is a summed `Result`, of which the program reads each row's total


class Result(NamedTuple):
    """A `Result` describes an array that a program writes: the value of one step, cast or quantized."""

    step: int
    dtype: np.dtype
    transposed: bool = False
    format: Format | None = None  # the format to quantize to, whose blocks must lie within a row
    tensor_scale: int | None = None  # the index of the operand that holds each row's tensor scale
    # Only the sum of each tile's columns is written, as `[tiles, rows]`. That takes a back end that `sums_rows`.
    is_summed: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """A `Program` is hashable and holds no array, so that it can be a static parameter of a primitive."""

    steps: tuple[Step, ...]
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    # `explain` shows these: the fused operations, and the operations that run after the kernel, with the reasons.
    names: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()

    @classmethod
    def cast(cls, dtype: np.dtype) -> Program:
        """Returns the program that only casts the accumulator to `dtype`."""
        return cls((ACCUMULATOR,), (), (Result(0, dtype),))

    @property
    def only_casts(self) -> bool:
        return len(self.steps) == 1 and all(r.format is None and not r.transposed for r in self.results)

    @property
    def quantizes(self) -> bool:
        return any(result.format for result in self.results)

    def preceded_by(self, op: str, operand: jax.Array, name: str) -> Program:
        """Returns this program applied to `op(accumulator, operand)`. `operand` becomes its last operand."""
        span = ALL_COLUMNS if operand.shape[-1] == 1 else ONE_COLUMN
        steps = (
            ACCUMULATOR,
            Step("operand", (), operand.dtype, span, 0),
            Step("cast", (1,), FLOAT32, span),
            Step(op, (0, 2), FLOAT32, ONE_COLUMN),
        )
        return self.after(Program(steps, (Operand(span),), (Result(3, FLOAT32),), (name,)))

    def after(self, first: Program) -> Program:
        """Returns this program applied to the last step of `first`, whose operands follow this one's."""

        def renumbered(step: Step) -> Step:
            if step.op != "operand" or not isinstance(step.parameter, int):
                return step
            return step._replace(parameter=len(self.operands) + step.parameter)

        shift = len(first.steps) - 1
        rest = (step._replace(inputs=tuple(i + shift for i in step.inputs)) for step in self.steps[1:])
        results = tuple(result._replace(step=result.step + shift) for result in self.results)
        steps, operands = (*map(renumbered, first.steps), *rest), (*self.operands, *first.operands)
        return Program(steps, operands, results, (*first.names, *self.names), self.outside)

    def masked(self) -> Program:
        """Returns this program with its results zeroed in some rows.

        The new program takes two more operands: a mask of the rows to keep, and a boolean False.
        """
        steps, first = list(self.steps), len(self.operands)
        steps += [Step("operand", (), np.dtype(bool), ALL_COLUMNS, first + i) for i in range(2)]
        row_mask, false = len(steps) - 2, len(steps) - 1
        results = []
        for result in self.results:
            _, _, dtype, span, _ = steps[result.step]
            steps.append(Step("cast", (false,), dtype, ALL_COLUMNS))
            steps.append(Step("select_n", (row_mask, len(steps) - 1, result.step), dtype, span))
            results.append(result._replace(step=len(steps) - 1))
        operands = (*self.operands, Operand(ALL_COLUMNS), Operand(ALL_COLUMNS))
        return dataclasses.replace(self, steps=tuple(steps), operands=operands, results=tuple(results))

    def result_types(self, shape: tuple[int, ...]) -> list[jax.ShapeDtypeStruct | Packed]:
        """Returns the results' types for an accumulator of `shape`. A quantized result lacks its tensor scale."""
        return [self._result_type(result, shape) for result in self.results]

    def _result_type(self, result: Result, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct | Packed:
        *batch, rows, columns = *shape[:-1], shape[-1] // self.steps[result.step].span
        if result.is_summed:
            padded = math.ceil(math.prod(shape[:-1]) / _SUMMED_ROWS) * _SUMMED_ROWS
            return jax.ShapeDtypeStruct((math.ceil(columns / TILE_N), padded), result.dtype)
        if result.format is None:
            matrix = (columns, rows) if result.transposed else (rows, columns)
            return jax.ShapeDtypeStruct((*batch, *matrix), result.dtype)
        return packed_types(SPECS[result.format], (*batch, rows, columns))._replace(tensor_scale=None)
