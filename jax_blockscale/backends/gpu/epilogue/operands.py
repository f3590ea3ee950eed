"""This module declares an epilogue's operands and results as the C++ objects of cc/kernels/common/epilogue."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jax_blockscale.array.packed import Packed
from jax_blockscale.backends.gpu.cpp import Object, default_quantizing
from jax_blockscale.backends.gpu.epilogue import views
from jax_blockscale.backends.gpu.epilogue.views import View
from jax_blockscale.backends.gpu.kernel import Parameters
from jax_blockscale.backends.interface import EpilogueProblem
from jax_blockscale.formats import SPECS, Spec
from jax_blockscale.fusion import functor
from jax_blockscale.fusion.program import Step


@dataclasses.dataclass(frozen=True)
class Input:
    """An `Input` is what an epilogue reads besides the accumulators: an array, or a coordinate (an iota)."""

    view: View
    dtype: np.dtype
    operand: int | None  # the index among the epilogue's operands, or None for a coordinate
    is_summed: bool = False  # as in the program's `Operand`; the view then has no axes


@dataclasses.dataclass(frozen=True)
class Output:
    """An `Output` is one of an epilogue's results, which may be quantized."""

    view: View  # the view of the values, or of the scale blocks if the result is quantized
    span: int  # the matmul's columns that one value stands for
    type: jax.ShapeDtypeStruct | Packed
    spec: Spec | None  # the result's format, if it is quantized
    tensor_scale: Input | None
    is_summed: bool = False  # as in the program's `Result`; the view then has no axes


def inputs(problem: EpilogueProblem) -> list[Input]:
    """Returns the epilogue's inputs, in the order in which the generated functor takes them."""

    def of(step: Step) -> Input:
        assert step.parameter is None or isinstance(step.parameter, int)
        if step.op == "operand" and step.parameter is not None:
            return _operand(problem, step.parameter)
        return Input(views.of_coordinate(problem, step.parameter, step.span), step.dtype, None)

    return [of(step) for step in functor.input_steps(problem.program).values()]


def outputs(problem: EpilogueProblem) -> list[Output]:
    found = []
    for result, type in zip(problem.program.results, problem.program.result_types(problem.shape), strict=True):
        span, spec = problem.program.steps[result.step].span, None if result.format is None else SPECS[result.format]
        if isinstance(type, Packed):
            assert spec is not None
            view = views.of_result(problem, type.scales.shape, span * spec.block_length(problem.n))
        elif result.is_summed:
            view = View(span, ())
        else:
            view = views.of_result(problem, type.shape, span, result.transposed)
        tensor_scale = None if result.tensor_scale is None else _operand(problem, result.tensor_scale)
        found.append(Output(view, span, type, spec, tensor_scale, result.is_summed))
    return found


def _operand(problem: EpilogueProblem, index: int) -> Input:
    array, (span, transposed, is_summed) = problem.operands[index], problem.program.operands[index]
    view = View(span, ()) if is_summed else views.of_array(problem, array.shape, span, transposed)
    return Input(view, array.dtype, index, is_summed)


class Declarations:
    """`Declarations` adds an epilogue's arrays to a kernel's parameters, and returns their C++ objects.

    `columns` is how many adjacent columns (along N) the kernel takes in one access.
    """

    def __init__(self, parameters: Parameters, operands: Sequence[jax.Array], columns: int) -> None:
        self._parameters, self._columns = parameters, columns
        self.operands = [parameters.operand(array) for array in operands]

    def view(self, view: View) -> str:
        return self._parameters.scalars(view.type, view.words)

    def input(self, input: Input) -> Object:
        if input.operand is None:
            return Object(f"Coordinate<{input.view.type}>", self.view(input.view))
        return self.array("Input", self.operands[input.operand], input.dtype, input.view)

    def output(self, output: Output) -> Object:
        if not isinstance(output.type, Packed):
            return self.array("Output", self._parameters.result(output.type), output.type.dtype, output.view)
        assert output.spec is not None
        spec, tensor_scale = output.spec, Object("NoTensorScale", "")
        if output.tensor_scale is not None:
            tensor_scale = self.input(output.tensor_scale)
        data, scales = (self._parameters.result(leaf) for leaf in (output.type.data, output.type.scales))
        type = f"QuantizedOutput<{default_quantizing(spec)}, {output.view.type}, {tensor_scale.type}>"
        return Object(type, f"{data}, {scales}, {self.view(output.view)}, {{{tensor_scale.members}}}")

    def array(self, template: str, pointer: str, dtype: np.dtype, view: View) -> Object:
        is_packed = str(view.is_packed(self._columns)).lower()
        return Object(f"{template}<{dtype.name}, {view.type}, {is_packed}>", f"{pointer}, {self.view(view)}")
