"""An epilogue's readers and writers, and what they ask of a tile.

The tile shape and the split of K are settled before, without regard to the epilogue. So a product has the
same bits whatever follows it, and a quantized result those of the float32 one.
"""

import dataclasses
import enum
from typing import Any, Generic, TypeVar

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.backends.gpu.epilogue.operands import Input, Output
from jax_blockscale.backends.gpu.epilogue.views import M
from jax_blockscale.backends.gpu.matmul.config import FRAGMENT_M, Tiling
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up

# For each element. A longer functor would take seconds to compile unrolled, and gain little.
MAX_UNROLLED_INSTRUCTIONS = 24
# A writer that goes straight to memory holds an address for each token of a chunk.
MAX_ADDRESSED_FRAGMENTS = 4

Config = TypeVar("Config", bound=Tiling)


class Reader(enum.StrEnum):
    HELD = "HeldReader"
    DIRECT = "DirectReader"
    TMA = "TmaReader"  # Hopper's


class Writer(enum.StrEnum):
    DIRECT = "DirectWriter"
    TRANSPOSING = "TransposingWriter"
    TMA = "TmaWriter"  # Hopper's
    QUANTIZING = "QuantizingWriter"


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Config]):
    config: Config
    readers: tuple[tuple[Reader, Input], ...]
    writers: tuple[tuple[Writer, Output], ...]
    shared_bytes: int

    @property
    def report(self) -> dict[str, Any]:
        """What `explain` shows."""
        readers, writers = ([kind.name.lower() for kind, _ in planned] for planned in (self.readers, self.writers))
        return {**dataclasses.asdict(self.config), "readers": readers, "writers": writers}


def unstaged_reader(input: Input) -> Reader:
    return Reader.DIRECT if input.operand is None or input.view.varies_along_m else Reader.HELD


def unstaged_writer(tiling: Tiling, output: Output) -> Writer:
    if output.spec:
        return Writer.QUANTIZING
    last = output.view.axes[-1]
    pairs_rows = last.source == M and last.divisor == 1 and last.size % 2 == 0 and not tiling.is_ragged
    return Writer.TRANSPOSING if pairs_rows else Writer.DIRECT


def holds_blocks(tiling: Tiling, outputs: list[Output]) -> bool:
    """Whether each block of a quantized result lies within one tile."""
    return not any(output.spec and tiling.warpgroups_n % _team_warpgroups(tiling, output) for output in outputs)


def quantizing_bytes(tiling: Tiling, outputs: list[Output]) -> int:
    """The sum of `QuantizingWriter::kSharedBytes`."""

    def of(output: Output) -> int:
        warpgroups = _team_warpgroups(tiling, output)
        rows, columns = tiling.chunk_fragments * FRAGMENT_M, warpgroups * tiling.wg_n_tiles * TILE_N // output.span
        return round_up(tiling.consumers // warpgroups * 2 * rows * (columns + 4) * 4, 1024)

    return sum(of(output) for output in outputs if output.spec)


def _team_warpgroups(tiling: Tiling, output: Output) -> int:
    return ceil_div(output.view.span, tiling.wg_n_tiles * TILE_N)
