"""This module writes the kernel of cc/kernels/common/epilogue/standalone.cuh, which runs an unfused epilogue."""

from collections.abc import Sequence

import jax

from jax_blockscale.backends.gpu.epilogue import operands as epilogue_operands
from jax_blockscale.backends.gpu.epilogue import views
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters
from jax_blockscale.backends.interface import EpilogueProblem
from jax_blockscale.fusion import functor
from jax_blockscale.fusion.program import ONE_COLUMN

_RUN_LENGTH, _THREADS = 8, 256


def kernel(problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> Kernel:
    """Returns the kernel that runs the epilogue on `y`. The problem has no batch axes, so all rows count as M."""
    outputs = epilogue_operands.outputs(problem)
    runs = -(-max(output.view.span * _columns(output.view) for output in outputs) // _RUN_LENGTH)
    row_threads = min(1 << (runs - 1).bit_length(), _THREADS)
    row_blocks = -(-runs // row_threads)
    blocks = row_blocks * -(-problem.m * row_threads // _THREADS)
    if max(problem.m, problem.n) > MAX_SIZE:
        raise ValueError(
            f"the epilogue kernel takes up to {MAX_SIZE} rows and columns; split this {problem.shape} array"
        )

    parameters = Parameters()
    pointer = parameters.operand(y)
    declare = epilogue_operands.Declarations(parameters, operands, _RUN_LENGTH)
    y_input = declare.array("Input", pointer, y.dtype, views.of_array(problem, y.shape, ONE_COLUMN))
    inputs = ", ".join(str(declare.input(input)) for input in epilogue_operands.inputs(problem))
    results = ", ".join(str(declare.output(output)) for output in outputs)
    rows = parameters.struct("Rows", m=problem.m, n=problem.n, row_threads=row_threads, row_blocks=row_blocks)
    headers = ["common/epilogue/standalone.cuh", "common/epilogue/operations.cuh", "common/epilogue/quantizer.cuh"]
    body = f"""static_assert(kRunLength == {_RUN_LENGTH} && kApplyThreads == {_THREADS});
  apply_to_run<Functor>(site_of({rows}, blockIdx.x, threadIdx.x), {y_input}, Tuple{{{inputs}}}, Tuple{{{results}}});"""
    return Kernel("jbs_apply_epilogue", headers, body, blocks, _THREADS, parameters, functor.source(problem.program))


def _columns(view: views.View) -> int:
    return next(axis.size for axis in view.axes if axis.source == views.N)
