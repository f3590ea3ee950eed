"""Chooses an epilogue's readers and writers, and how much of a tile it finishes at a time."""

import dataclasses

from jax_blockscale.backends.cuda.sm80.matmul.config import Config, OperandFormats
from jax_blockscale.backends.gpu.epilogue import operands
from jax_blockscale.backends.gpu.matmul import epilogue
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.gpu.sizes import divisors
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.fusion import functor


def plan(problem: MatmulProblem, config: Config, shared_limit: int) -> Plan[Config] | None:
    """Returns `config` with its epilogue's readers and writers, and with the largest chunk that fits.

    The result is None if this tile cannot quantize the results, or if no chunk fits in shared memory.
    """
    inputs, outputs = operands.inputs(problem.epilogue), operands.outputs(problem.epilogue)
    if not epilogue.holds_blocks(config, outputs):
        return None
    readers = tuple((epilogue.unstaged_reader(input), input) for input in inputs)
    writers = tuple((epilogue.unstaged_writer(config, output), output) for output in outputs)
    is_short = functor.instructions(problem.epilogue.program) <= epilogue.MAX_UNROLLED_INSTRUCTIONS
    for fragments in divisors(config.owned_fragments):
        chunked = dataclasses.replace(config, chunk_fragments=fragments, unrolls_chunks=is_short)
        shared_bytes = max(config.shared_bytes(OperandFormats.of(problem)), epilogue.quantizing_bytes(chunked, outputs))
        if fragments * config.wg_n_tiles <= epilogue.MAX_ADDRESSED_FRAGMENTS and shared_bytes <= shared_limit:
            return Plan(chunked, readers, writers, shared_bytes)
    return None
