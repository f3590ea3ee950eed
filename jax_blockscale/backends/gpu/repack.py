"""This module writes the GPU kernel that repacks a weight between the packed layout and a prepared one."""

import math
from typing import Any

from jax_blockscale.array.bit_layouts import TILE_N, VECTOR_WORDS, Shuffle
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters

_THREADS = 128


def kernel(shuffle: Shuffle, data: Any, scale_bytes: Any, tiles: Any, to_prepared: bool) -> Kernel:
    """Returns the kernel that repacks `data` and `scale_bytes` to `tiles`, or the other way unless `to_prepared`.

    The sources are arrays, and the destinations only their types. If the format has no scale bytes, `scale_bytes` is
    neither an operand nor a result. Each thread moves one row pair (cc/kernels/common/format/repack.cuh).
    """
    parameters, k_tiles = Parameters(), tiles.shape[-2]
    declare_packed = parameters.operand if to_prepared else parameters.result
    declare_prepared = parameters.result if to_prepared else parameters.operand
    pointers = (
        declare_packed(data),
        declare_packed(scale_bytes) if scale_bytes.shape[-1] else "nullptr",
        declare_prepared(tiles),
    )
    count = math.prod(tiles.shape[:-1])
    sizes = parameters.scalars("Pair<u32>", (count, k_tiles))

    def word(array: str, index: int) -> str:
        return f"{array}[{index // VECTOR_WORDS}][{index % VECTOR_WORDS}]"

    moves = "".join(
        f"    {word('result', to)} |= rotate_left({word('source', origin)}, {rotation}) & {mask:#x};\n"
        for to, origin, rotation, mask in shuffle.moves
    )
    shape = cpp.designated(
        words=shuffle.words, scale_bytes=scale_bytes.shape[-1] // k_tiles, interleaved=shuffle.interleaved
    )
    body = f"""const u64 row_pair = u64(blockIdx.x) * {_THREADS} + threadIdx.x;
  if (row_pair / kTileRowPairs >= {sizes}[0]) return;
  repack_row_pair<{int(to_prepared)}>({shape}, {sizes}[1], row_pair, {", ".join(f"(u8*){name}" for name in pointers)},
                   [](const auto& source, auto& result) {{
{moves}  }});"""
    blocks = -(-count * (TILE_N // 2) // _THREADS)
    name = "jbs_to_tiles" if to_prepared else "jbs_from_tiles"
    return Kernel(name, ["common/format/repack.cuh"], body, blocks, _THREADS, parameters)
