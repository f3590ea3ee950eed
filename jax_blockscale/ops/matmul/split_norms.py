"""Moves each RMS norm between matmuls of few rows into their epilogues, as fusion/rms_norm.py describes.

It rewrites the equations of a region under `overlap`, before any of them is planned.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_blockscale.fusion import prologue
from jax_blockscale.fusion.graph import Equation, Value, needed_for
from jax_blockscale.fusion.program import ONE_COLUMN, Program, Result, Step
from jax_blockscale.fusion.rms_norm import RmsNorm
from jax_blockscale.ops.core.primitive import Operation
from jax_blockscale.ops.epilogue.lowering import whole_shape
from jax_blockscale.ops.matmul import lowering
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.overlap.fusers import Surroundings
from jax_blockscale.ops.overlap.region import Region, has_few_rows


@dataclasses.dataclass
class _Matmul:
    """A `_Matmul` is the arguments of a matmul's equation, with `Value`s as their leaves."""

    equation: Equation
    operands: MatmulOperands
    training: Any
    epilogue_operands: list[Any]
    program: Program

    @classmethod
    def of(cls, equation: Equation) -> _Matmul:
        operands, training, *epilogue_operands = equation.params["tree"].unflatten(equation.inputs)
        return cls(equation, operands, training, epilogue_operands, equation.params["program"])

    def can_sum_rows(self, surroundings: Surroundings) -> bool:
        operands, backend = self.operands, surroundings.backend(self.operands.options.implementation)
        if backend is None or not lowering.has_kernel(backend, operands) or not operands.takes_x_as_it_is:
            return False
        if whole_shape(operands.shape, jax.tree.leaves((operands.bias, self.epilogue_operands))) != operands.shape:
            return False
        return backend.sums_rows(operands.problem(self.program, self.epilogue_operands))

    @property
    def path_of_x(self) -> list[Equation]:
        """Returns the matmul's equation, and then those that only reshape its x, from last to first."""
        path = [self.equation]
        while (earlier := path[-1].inputs[0].producer) and earlier.keeps_values:
            path.append(earlier)
        return path

    def result_for(self, output: Value) -> Result:
        return self.program.results[self.equation.outputs.index(output)]

    def update_equation(self, taken_over: Sequence[Value] = ()) -> None:
        """Writes the arguments back. The program's further results are the values `taken_over`, and then new ones."""
        equation = self.equation
        equation.inputs, tree = jax.tree.flatten((self.operands, self.training, *self.epilogue_operands))
        equation.source = equation.source.replace(params=equation.params | {"tree": tree, "program": self.program})
        for value in taken_over:
            value.producer = equation
        outputs = [*equation.outputs, *taken_over]
        types = self.program.result_types(self.operands.shape)[len(outputs) :]
        equation.outputs = [*outputs, *(Value(each, equation) for each in types)]


def split_norms(region: Region, surroundings: Surroundings) -> None:
    """Splits every norm that reads the result of one matmul, and that only other matmuls read."""
    equations = (each for each in region.equations if each.name == "jbs_matmul" and has_few_rows(each.source))
    matmuls = {each.equation: each for each in map(_Matmul.of, equations) if each.can_sum_rows(surroundings)}
    readers: dict[Any, list[_Matmul]] = collections.defaultdict(list)
    for matmul in matmuls.values():
        readers[matmul.path_of_x[-1].inputs[0], matmul.operands.x.shape[-1]].append(matmul)

    for seconds in readers.values():
        x, paths = seconds[0].equation.inputs[0], [equation for each in seconds for equation in each.path_of_x]
        found = prologue.find(x, paths, region.users, region.constants, lambda _: False)
        if found is None or (norm := RmsNorm.of(found[0])) is None:
            continue
        operands, stored = norm.prologue.operands, found[1]
        results = (value for value in operands if value.producer in matmuls)
        if (latest := max(results, key=_position, default=None)) is None:
            continue
        if _can_start(region, first := matmuls[latest.producer], latest, norm, stored):
            scaled, sums = _start(region, first, latest, norm, stored)
            for second in seconds:
                _finish(region, second, norm, scaled, sums)


def _position(value: Value) -> int:
    return -1 if value.producer is None else value.producer.position


def _can_start(region: Region, first: _Matmul, output: Value, norm: RmsNorm, stored: Sequence[Value]) -> bool:
    """Tells whether the epilogue that gives `output` can go on to the norm that reads it."""
    result, (*rows, n), position = first.result_for(output), first.operands.shape, first.equation.position
    if result.transposed or first.program.steps[result.step].span != ONE_COLUMN:
        return False
    if (math.prod(rows), n) != (norm.prologue.rows, norm.prologue.k) or any(_position(x) < position for x in stored):
        return False
    # The matmul is to read the norm's other operands, so they must not wait for it or for a later operation.
    others = [value for value in norm.prologue.operands if value is not output]
    needed = needed_for(region.between(position, max(map(_position, others), default=0)), others, given=())
    return not any(each.source.primitive in Operation.by_primitive for each in needed)


def _start(region: Region, first: _Matmul, output: Value, norm: RmsNorm, stored: Sequence[Value]) -> Sequence[Value]:
    """Extends the first matmul, and returns its results for the second: the activations, and the sums."""
    operand = norm.prologue.operands.index(output)
    first.program, leaves = norm.started_by(first.program, first.result_for(output), operand)
    first.epilogue_operands += (_as_operand(region, first, norm, leaf) for leaf in leaves)
    first.update_equation(stored)
    return first.equation.outputs[-2:]


def _finish(region: Region, second: _Matmul, norm: RmsNorm, scaled: Value, sums: Value) -> None:
    if (bias := second.operands.bias) is not None:  # a kernel would add it before the row's factors
        second.program = second.program.preceded_by("add", bias, "bias")
        second.epilogue_operands.append(bias)
    second.program, leaves = norm.finished_before(second.program)
    second.epilogue_operands += (sums, *(_as_operand(region, second, norm, leaf) for leaf in leaves))
    x: Any = region.reshaped(scaled, second.operands.x.shape)
    second.operands = dataclasses.replace(second.operands, x=x, bias=None)
    second.update_equation()


def _as_operand(region: Region, matmul: _Matmul, norm: RmsNorm, leaf: Step) -> Value:
    """Returns an operand or a constant of the norm, in a shape that broadcasts with a matmul's result."""
    *rows, n = matmul.operands.shape
    if leaf.op == "constant":
        array = prologue.constant_of(leaf).reshape((1,) * len(matmul.operands.shape))
        return region.constant(jax.ShapeDtypeStruct(array.shape, array.dtype), array)
    assert isinstance(leaf.parameter, int)
    rows = rows if norm.prologue.by_row[leaf.parameter] else [1] * len(rows)
    return region.reshaped(norm.prologue.operands[leaf.parameter], (*rows, n if leaf.span == ONE_COLUMN else 1))
