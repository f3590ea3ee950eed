"""Plans and writes the kernel of cc/kernels/common/apply.cuh, which runs an epilogue on any NVIDIA GPU."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_blockscale.backends.cuda import arrays, compiler, views
from jax_blockscale.backends.cuda.launch import MAX_SIZE, Launch, Parameters
from jax_blockscale.backends.interface import EpilogueProblem
from jax_blockscale.fusion import functor
from jax_blockscale.fusion.program import ONE_COLUMN

NAME = "jbs_apply_epilogue"
_RUN_CHANNELS, _THREADS = 8, 256


def run(problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array], architecture: str) -> Any:
    text, parameters, blocks = source(problem, y)
    launch = Launch(NAME, compiler.cubin(text, architecture), (blocks, 1, 1), _THREADS, 0, parameters)
    return problem.unflatten(launch(y, *operands))


def source(problem: EpilogueProblem, y: Any) -> tuple[str, Parameters, int]:
    """The kernel, its parameters and its number of blocks. All of the product's rows are tokens."""
    outputs = arrays.outputs(problem)
    runs = -(-max(output.view.span * _columns(output.view) for output in outputs) // _RUN_CHANNELS)
    row_threads = min(1 << (runs - 1).bit_length(), _THREADS)
    row_blocks = -(-runs // row_threads)
    blocks = row_blocks * -(-problem.tokens * row_threads // _THREADS)
    if max(problem.tokens, problem.channels, blocks) > MAX_SIZE:
        raise ValueError(
            f"the epilogue kernel takes up to {MAX_SIZE} rows and columns; split this {problem.shape} array"
        )

    parameters = Parameters()
    pointer = parameters.operand(y)
    declare = arrays.Declarations(parameters, problem, _RUN_CHANNELS)
    product = declare.array("Input", pointer, y.dtype, views.of_array(problem, y.shape, ONE_COLUMN))
    inputs = ", ".join(str(declare.input(input)) for input in arrays.inputs(problem))
    results = ", ".join(str(declare.output(output)) for output in outputs)
    rows = parameters.scalars("Rows", (problem.tokens, problem.channels, row_threads, row_blocks))
    text = f"""\
#include "common/apply.cuh"
#include "common/operations.cuh"
#include "common/quantizer.cuh"

namespace jbs {{
{functor.source(problem.program)}
{parameters.scalars_struct}
static_assert(kRunChannels == {_RUN_CHANNELS} && kApplyThreads == {_THREADS});

extern "C" __global__ __launch_bounds__(kApplyThreads) void {NAME}({parameters.declaration}) {{
  apply_to_run<Functor>(site_of({rows}, blockIdx.x, threadIdx.x), {product}, Tuple{{{inputs}}}, Tuple{{{results}}});
}}
}}
"""
    return text, parameters, blocks


def _columns(view: views.View) -> int:
    return next(axis.size for axis in view.axes if axis.source == views.CHANNEL)
