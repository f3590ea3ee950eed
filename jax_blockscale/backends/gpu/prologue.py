"""This module writes a prologue as C++ for the `RowTeam` of cc/kernels/common/prologue.cuh.

Only numbered names and entries of fusion/operations.py reach the source. Constants are passed as scalars.
"""

import jax

from jax_blockscale.backends.gpu.kernel import Kernel, Parameters, Pdl
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.fusion import functor
from jax_blockscale.fusion.operations import FLOATS, REDUCTIONS
from jax_blockscale.fusion.program import ONE_COLUMN, Step
from jax_blockscale.fusion.prologue import MAX_REDUCTIONS, RUN, Prologue

HEADER = "common/prologue.cuh"
_MOST_THREADS = 1024
STATIC_SHARED_BYTES = MAX_REDUCTIONS * 16 * 4  # in a matmul, each reduction takes a float for each of 16 warps
# Up to this many rows, each has as many threads as it can use. Beyond, smaller CTAs keep more loads in flight.
_FEW_ROWS, _RUNS_OF_MANY_ROWS = 256, 2


def kernel(prologue: Prologue) -> Kernel:
    """Returns the kernel that writes all of a prologue's results, with a CTA for each row."""
    runs = max(ceil_div(prologue.k, RUN * _MOST_THREADS), 1 if prologue.rows <= _FEW_ROWS else _RUNS_OF_MANY_ROWS)
    threads, parameters = round_up(ceil_div(prologue.k, RUN * runs), 32), Parameters()
    team = f"RowTeam<{threads}, {runs}>{{blockIdx.x, {parameters.integer(prologue.k)}, true}}"
    body = f"pdl_launch_dependents();\n  {declare(parameters, prologue, stores_x=True)}({team});"
    return Kernel(
        "jbs_prologue",
        [HEADER],
        body,
        prologue.rows,
        threads,
        parameters,
        max_carveout=prologue.rows <= _FEW_ROWS,
        pdl=Pdl.TRIGGERS_FIRST,
    )


def declare(parameters: Parameters, prologue: Prologue, stores_x: bool) -> str:
    """Passes a prologue's arrays, and returns its function of a team, which gives that team's row of activations.

    The function waits for the previous kernel, and then lets the next one start.
    """
    steps, pointers = prologue.steps, [*map(parameters.operand, prologue.operands)]

    def element(index: int) -> str:
        return f"v{index}[i]" if steps[index].span == ONE_COLUMN else f"v{index}"

    def statement(name: str, step: Step) -> str:
        wide = functor.wide(step.dtype)
        match step.op, step.parameter:
            case "constant", int(word):
                return f"const {wide} {name} = {parameters.integer(word, 'float' if step.dtype in FLOATS else 'int')};"
            case "operand", int(index):
                pointer, row = pointers[index], "team.row" if prologue.by_row[index] else "0"
                load = f"team.load({pointer}, {row})" if step.span == ONE_COLUMN else f"widen({pointer}[{row}])"
                return f"const auto {name} = {load};"
        if step.op in REDUCTIONS:
            combine, identity = REDUCTIONS[step.op]
            function = f"[](float a, float b) {{ return op::{combine}(a, b); }}"
            total = f"team.reduce(v{step.inputs[0]}, {identity}, {function})"
            return f"const float {name} = round_to<{step.dtype.name}>({total});"
        value = functor.expression(step, [*map(element, step.inputs)], steps[step.inputs[0]].dtype)
        if step.span != ONE_COLUMN:
            return f"const {wide} {name} = {value};"
        return f"const auto {name} = team.template map<{wide}>([&](int i) {{ return {value}; }});"

    # Only a prefetch may come before the wait. A gain would otherwise come from memory, and x from L2.
    shared = (name for name, x in zip(pointers, prologue.operands, strict=True) if x.size == prologue.k)
    lines = [*(f"team.prefetch({pointer});" for pointer in shared), "pdl_wait();", "pdl_launch_dependents();"]
    # The loads come first, so that they are in flight together.
    lines += (statement(f"v{index}", step) for index, step in sorted(enumerate(steps), key=lambda x: bool(x[1].inputs)))
    for index in prologue.results[not stores_x :]:
        result = parameters.result(jax.ShapeDtypeStruct(prologue.shape, steps[index].dtype))
        lines.append(f"team.store({result}, v{index});")
    return "\n    ".join(["[&](const auto& team) {", *lines, f"return v{prologue.results[0]};\n  }}"])
