"""This module chooses a fused epilogue's readers and writers, and fits them into the kernel's shared memory."""

import dataclasses

import numpy as np

from jax_blockscale.array.packed import Packed
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats
from jax_blockscale.backends.gpu.epilogue import operands
from jax_blockscale.backends.gpu.epilogue.operands import Input, Output
from jax_blockscale.backends.gpu.epilogue.views import View
from jax_blockscale.backends.gpu.matmul import epilogue
from jax_blockscale.backends.gpu.matmul.config import FRAGMENT_M
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, Reader, Writer
from jax_blockscale.backends.gpu.sizes import divisors, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.fusion import functor

# The pipeline gives up stages to a writer down to these depths. The first is for a TMA writer, which is only faster,
# and is one less where stages are larger: in a promoting kernel, or with a plain weight. The second is for a quantizing
# writer, which is needed.
_STAGES_WITH_STAGING, _STAGES_WITH_QUANTIZING = 4, 3
MAX_SUMMED_ROWS = 64  # as in cc/kernels/sm90/matmul/row_sums.cuh


def plan(problem: MatmulProblem, config: Config, shared_limit: int) -> Plan[Config] | None:
    """Returns the plan for `config` with the problem's epilogue, or None if its tile cannot quantize the results."""
    inputs, outputs = operands.inputs(problem.epilogue), operands.outputs(problem.epilogue)
    if not epilogue.holds_blocks(config, outputs):
        return None
    formats = OperandFormats.of(problem)
    if any(input.is_summed for input in inputs):
        shared_limit -= round_up(4 * MAX_SUMMED_ROWS, 1024)  # the totals are in static shared memory
    # A chunk's values are in registers beside all the accumulators, and four consumers have few to spare.
    if config.consumers == 4:
        most_fragments, most_instructions = 2, 0
    else:
        most_fragments = 8 // config.wg_n_tiles if config.moves_registers and config.consumers == 2 else 4
        most_instructions = epilogue.MAX_UNROLLED_INSTRUCTIONS
    is_short = functor.instructions(problem.epilogue.program) <= most_instructions
    chunkings = (
        dataclasses.replace(config, chunk_fragments=fragments, stage_chunks=chunks, unrolls_chunks=is_short)
        for fragments in divisors(config.owned_fragments)
        if fragments <= most_fragments
        for chunks in divisors(config.owned_fragments // fragments)
    )
    # Among the plans that stage the most operands, take the largest chunk, and then the most chunks to a stage.
    plans = filter(None, (_fit(chunking, inputs, outputs, formats, shared_limit) for chunking in chunkings))
    best = max(plans, key=lambda plan: sum(kind is Reader.TMA for kind, _ in plan.readers), default=None)
    return _with_direct_epilogue(best) if best and not config.swap_ab and is_short else best


def _with_direct_epilogue(plan: Plan[Config]) -> Plan[Config]:
    """Returns `plan` with cc/kernels/sm90/matmul/epilogue_direct.cuh as its epilogue, if that can serve it."""
    (kind, output), *others = plan.writers
    if plan.readers or others or kind is not Writer.TMA or output.span != 1:
        return plan
    assert not isinstance(output.type, Packed)
    config = dataclasses.replace(plan.config, direct_epilogue=True, chunk_fragments=8, stage_chunks=1)
    return dataclasses.replace(plan, config=config) if output.type.dtype.itemsize == 2 else plan


def _fit(
    config: Config, inputs: list[Input], outputs: list[Output], formats: OperandFormats, shared_limit: int
) -> Plan[Config] | None:
    """Returns the plan for one size of chunk, or None if the writers cannot take it. It may give up pipeline stages."""
    stage_bytes = formats.stage_bytes(config)

    def fits(writer_bytes: int, stages: int) -> bool:
        shallow = dataclasses.replace(config, stages=min(stages, config.stages))
        return shallow.shared_bytes(stage_bytes, writer_bytes) <= shared_limit

    writer_bytes = epilogue.quantizing_bytes(config, outputs) + _summing_bytes(config, outputs)
    if not fits(writer_bytes, _STAGES_WITH_QUANTIZING):
        return None
    writers = []
    for output in outputs:
        kind = epilogue.unstaged_writer(config, output)
        if config.tma_store and not isinstance(output.type, Packed) and _suits_tma(output.view, output.type.dtype):
            staging = _tiles_bytes(config, config.block_m, output.span, output.type.dtype.itemsize)
            if fits(writer_bytes + staging, _STAGES_WITH_STAGING - (config.promotes or formats.is_plain)):
                kind, writer_bytes = Writer.TMA, writer_bytes + staging
        if kind in (Writer.DIRECT, Writer.TRANSPOSING) and config.chunk_fragments > epilogue.MAX_ADDRESSED_FRAGMENTS:
            return None
        writers.append((kind, output))

    stages = next(stages for stages in range(config.stages, 0, -1) if fits(writer_bytes, stages))
    config = dataclasses.replace(config, stages=stages)
    readers = _readers(config, inputs, room=stage_bytes)
    return Plan(config, readers, tuple(writers), config.shared_bytes(stage_bytes, writer_bytes))


def _summing_bytes(config: Config, outputs: list[Output]) -> int:
    """Returns the sum of `SummingWriter::kSharedBytes`."""
    floats = config.consumers * 2 * config.chunk_fragments * config.wg_n_tiles * FRAGMENT_M * 4
    return sum(round_up(4 * floats, 1024) for output in outputs if output.is_summed)


def _readers(config: Config, inputs: list[Input], room: int) -> tuple[tuple[Reader, Input], ...]:
    """Returns each input with its reader. The inputs that TMA stages share `room`, the bytes of one stage."""
    readers = []
    for input in inputs:
        kind = epilogue.unstaged_reader(input)
        if input.operand is not None and _suits_tma(input.view, input.dtype):
            staged = _tiles_bytes(config, config.chunk_m(config.stage_chunks), input.view.span, input.dtype.itemsize)
            if staged <= room:
                kind, room = Reader.TMA, room - staged
        readers.append((kind, input))
    return tuple(readers)


def _suits_tma(view: View, dtype: np.dtype) -> bool:
    """Says whether TMA can copy an array. Its rows must be a multiple of 16 bytes."""
    return view.is_row_major and dtype.itemsize <= 4 and view.axes[-1].size * dtype.itemsize % 16 == 0


def _tiles_bytes(config: Config, rows: int, span: int, element_bytes: int) -> int:
    return round_up(config.block_n // span * rows * element_bytes, 1024)
