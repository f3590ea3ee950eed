"""This module writes a program as a C++ functor on one row's pair of adjacent columns.

Only numbered names and entries of operations.py reach the source. No text or value of the caller's does.
"""

import collections
from collections.abc import Sequence

import numpy as np

from jax_blockscale.fusion.operations import ELEMENTWISE, FLOATS, HALVES, NARROW_FLOATS
from jax_blockscale.fusion.program import ALL_COLUMNS, FLOAT32, ONE_COLUMN, Program, Step


def lanes(span: int) -> int:
    """Returns how many elements a value of this `span` has for each pair of columns."""
    return 2 if span == ONE_COLUMN else 1


def input_steps(program: Program) -> dict[int, Step]:
    """Returns the steps that `Functor::apply` takes as arguments after the accumulator, in order, by index."""
    return {index: step for index, step in enumerate(program.steps) if step.op in ("operand", "coordinate")}


def instructions(program: Program) -> float:
    """Returns a rough count of the program's instructions for each element of the accumulator."""
    steps = (step for step in program.steps if step.op in ELEMENTWISE and step.span != ALL_COLUMNS)
    return sum(ELEMENTWISE[step.op].instructions / step.span for step in steps)


def source(program: Program) -> str:
    """Returns the C++ `Functor`. Its `apply` returns a `Tuple` of `Vector`s, which the writers still have to narrow."""
    writer = _Writer(program)
    parameters = ["Pair<float> in0"] + [
        f"Vector<{step.dtype.name}, {lanes(step.span)}> in{index}" for index, step in input_steps(program).items()
    ]
    results = []
    for result in program.results:
        step, dtype = program.steps[result.step], FLOAT32 if result.format else result.dtype
        values = ", ".join(writer.name(result.step, lane) for lane in range(lanes(step.span)))
        results.append(f"Vector<{wide(dtype)}, {lanes(step.span)}>{{{values}}}")
    statements = "".join(f"    {statement}\n" for statement in writer.statements())
    return f"""\
struct Functor {{
  __forceinline__ static auto apply({", ".join(parameters)}) {{
{statements}    return Tuple{{{", ".join(results)}}};
  }}
}};
"""


def expression(step: Step, inputs: Sequence[str], input_dtype: np.dtype) -> str:
    """Returns the C++ of a cast or an element-wise step, given its inputs' names and the type of the first."""
    template = "op::convert<{wide}>({0})" if step.op == "cast" else ELEMENTWISE[step.op].source
    types = {"type": step.dtype.name, "wide": wide(step.dtype), "input_type": input_dtype.name}
    value = template.format(*inputs, all=", ".join(inputs), parameter=step.parameter, **types)
    return f"round_to<{step.dtype.name}>({value})" if step.dtype in NARROW_FLOATS else value


def wide(dtype: np.dtype) -> str:
    """Returns the C++ type in which values of `dtype` are computed."""
    return "float" if dtype in FLOATS else dtype.name


class _Writer:
    """A `_Writer` writes a statement for each lane of each step whose name has been asked for."""

    def __init__(self, program: Program) -> None:
        self._steps = program.steps
        used = [*(i for step in program.steps for i in step.inputs), *(result.step for result in program.results)]
        self._uses = collections.Counter(used)
        is_16_bit = all(x.is_summed or (x.format is None and x.dtype in HALVES) for x in program.results)
        self._plus_tanh = "op::plus_coarse_tanh" if is_16_bit else "op::plus_tanh"
        self._needed: set[tuple[int, int]] = set()

    def name(self, index: int, lane: int) -> str:
        lane = min(lane, lanes(self._steps[index].span) - 1)
        self._needed.add((index, lane))
        return f"v{index}_{lane}"

    def statements(self) -> list[str]:
        """Returns the statements in order. They are written last to first, since each asks for its inputs' names."""
        backwards = [
            f"const {wide(self._steps[index].dtype)} v{index}_{lane} = {self._expression(index, lane)};"
            for index in reversed(range(len(self._steps)))
            for lane in (1, 0)
            if (index, lane) in self._needed
        ]
        return backwards[::-1]

    def _expression(self, index: int, lane: int) -> str:
        step = self._steps[index]
        match step.op, step.parameter:
            case "accumulator" | "operand" | "coordinate", _:
                return f"widen(in{index}[{lane}])"
            case "slice", int(parity):
                return self.name(step.inputs[0], parity)
            case "interleave", _:
                return self.name(step.inputs[lane], 0)
        if contracted := self._contracted(step, lane):
            return contracted
        return expression(step, [self.name(i, lane) for i in step.inputs], self._steps[step.inputs[0]].dtype)

    def _contracted(self, step: Step, lane: int) -> str | None:
        """Returns one expression, such as an FMA, for an addition and one of its inputs, or None if there is none.

        The compiler is not allowed to contract by itself, since it would choose differently from kernel to kernel, and
        a quantized result must come from the very bits that a float32 result has.
        """
        if step.op != "add" or step.dtype != FLOAT32:
            return None
        for inner_index, other in (step.inputs, step.inputs[::-1]):
            inner = self._steps[inner_index]
            if self._uses[inner_index] == 1 and inner.op in ("mul", "tanh"):
                inputs, offset = ", ".join(self.name(i, lane) for i in inner.inputs), self.name(other, lane)
                return f"fmaf({inputs}, {offset})" if inner.op == "mul" else f"{self._plus_tanh}({offset}, {inputs})"
        return None
