"""This module defines a fused epilogue's readers and writers, and what they need of a tile.

The tile shape and the split of K are settled first, and the epilogue changes neither the split nor the order of any
sum. So a matmul has the same bits whatever follows it, and a quantized result comes from the bits of the float32 one.
"""

import dataclasses
import enum
from typing import Any, Generic, TypeVar

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.backends.gpu.epilogue.operands import Input, Output
from jax_blockscale.backends.gpu.epilogue.views import M
from jax_blockscale.backends.gpu.matmul.config import FRAGMENT_M, Tiling
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up

# This limit counts a functor's instructions for each element. A longer functor would take seconds to compile unrolled,
# and gain little.
MAX_UNROLLED_INSTRUCTIONS = 24
# A writer that goes straight to memory holds an address for each row of a chunk, which limits the chunk's fragments.
MAX_ADDRESSED_FRAGMENTS = 4

Config = TypeVar("Config", bound=Tiling)


class Reader(enum.StrEnum):
    """A `Reader` is a way to bring an epilogue's operand to the accumulators. Its value is the C++ template's name."""

    HELD = "HeldReader"  # holds an operand that does not vary along M in registers
    DIRECT = "DirectReader"  # reads global memory at the point of use
    TMA = "TmaReader"  # stages the operand through the mainloop's pipeline; only on Hopper
    SUMMING = "SummingReader"  # adds up what a `SummingWriter` stored; only on Hopper


class Writer(enum.StrEnum):
    """A `Writer` is a way to store an epilogue's result. Its value is the C++ template's name."""

    DIRECT = "DirectWriter"  # stores straight from registers
    TRANSPOSING = "TransposingWriter"  # stores two rows in one access, where M is the last axis in memory
    TMA = "TmaWriter"  # stores through shared memory and TMA; only on Hopper
    QUANTIZING = "QuantizingWriter"  # gathers each scale block through shared memory, and quantizes it
    SUMMING = "SummingWriter"  # stores only the sum of each row of a weight tile; only on Hopper


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Config]):
    """A `Plan` is a kernel's final configuration, with a reader for each input and a writer for each output."""

    config: Config
    readers: tuple[tuple[Reader, Input], ...]
    writers: tuple[tuple[Writer, Output], ...]
    shared_bytes: int

    @property
    def report(self) -> dict[str, Any]:
        """Returns what `explain` shows."""
        readers, writers = ([kind.name.lower() for kind, _ in planned] for planned in (self.readers, self.writers))
        return {**dataclasses.asdict(self.config), "readers": readers, "writers": writers}


def unstaged_reader(input: Input) -> Reader:
    """Returns the reader for an input that TMA does not stage in shared memory."""
    if input.is_summed:
        return Reader.SUMMING
    return Reader.DIRECT if input.operand is None or input.view.varies_along_m else Reader.HELD


def unstaged_writer(tiling: Tiling, output: Output) -> Writer:
    """Returns the writer for an output that TMA does not store."""
    if output.spec:
        return Writer.QUANTIZING
    if output.is_summed:
        return Writer.SUMMING
    last = output.view.axes[-1]
    pairs_rows = last.source == M and last.divisor == 1 and last.size % 2 == 0 and not tiling.is_ragged
    return Writer.TRANSPOSING if pairs_rows else Writer.DIRECT


def holds_blocks(tiling: Tiling, outputs: list[Output]) -> bool:
    """Says whether each scale block of a quantized result lies within one output tile."""
    return not any(output.spec and tiling.warpgroups_n % _team_warpgroups(tiling, output) for output in outputs)


def quantizing_bytes(tiling: Tiling, outputs: list[Output]) -> int:
    """Returns the shared memory that the quantizing writers take: the sum of `QuantizingWriter::kSharedBytes`."""

    def of(output: Output) -> int:
        warpgroups = _team_warpgroups(tiling, output)
        rows, columns = tiling.chunk_fragments * FRAGMENT_M, warpgroups * tiling.wg_n_tiles * TILE_N // output.span
        return round_up(tiling.consumers // warpgroups * 2 * rows * (columns + 4) * 4, 1024)

    return sum(of(output) for output in outputs if output.spec)


def _team_warpgroups(tiling: Tiling, output: Output) -> int:
    """Returns how many warpgroups along N hold one scale block of `output`, and so quantize it together."""
    return ceil_div(output.view.span, tiling.wg_n_tiles * TILE_N)
