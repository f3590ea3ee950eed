"""This module chooses the loader of Hopper's 16-bit flash kernel, and declares what that loader reads."""

import enum
import math
from typing import cast

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.sm90.attention.scratch import KvScratch
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Buffer, TensorMap
from jax_blockscale.backends.gpu.matmul.operands import as_bfloat16

_ATOM_CHANNELS = 64  # the 16-bit channels in a swizzle atom
_PRODUCER_WARPS = 4
_MIN_BOX_ROWS = 8  # with smaller boxes, TMA cannot keep up


class Source(enum.Enum):
    """A `Source` is how the keys and values lie, which decides how a producer can read them."""

    IN_ORDER = enum.auto()  # one box of TMA's is a whole tile
    PAGES = enum.auto()  # a tile takes several boxes, from pages or a ring
    ROWS = enum.auto()  # each row must pass through registers

    @classmethod
    def of(cls, problem: Problem) -> "Source":
        if any(isinstance(kv, QuantizedArray) for kv in problem.operands[1:3]):
            return cls.ROWS
        if problem.operands.page_table is None and not problem.options.is_ring:
            return cls.IN_ORDER
        return cls.PAGES if _unbroken_slots(problem) % _MIN_BOX_ROWS == 0 else cls.ROWS


def _unbroken_slots(problem: Problem) -> int:
    """Returns the most keys that always lie together, if they start at a multiple of their number."""
    page_size = problem.operands.key.shape[2]
    return math.gcd(page_size, problem.keys) if problem.options.is_ring else page_size


def declare_tiles(d: Declarations, array: Buffer, rows: int, is_head_major: bool = False) -> str:
    """Declares the tensor map by which TMA copies `rows` tokens of one head of a 16-bit array, an atom at a time."""
    sequences, outer, inner, length = array.shape
    axes = [(inner, length), (outer, inner * length)]
    (heads, head_stride), (tokens, token_stride) = axes[::-1] if is_head_major else axes
    sizes, strides = (length, heads, tokens, sequences), (1, head_stride, token_stride, outer * inner * length)
    box = (_ATOM_CHANNELS, 1, rows, 1)
    return d.parameters.tensor_map(TensorMap(d.parameters.operand(array), 2, sizes, strides, box))


def declare_loader(d: Declarations, problem: Problem, c: FlashConfig, scratch: KvScratch | None) -> str:
    """Declares the operands, and returns the loader. XLA splits into terms what TMA is to copy."""

    def tensor_map(array: jax.Array, rows: int, is_head_major: bool = problem.options.is_cache) -> str:
        array = array if problem.terms == 1 else as_bfloat16(array.astype(jnp.float32))
        return declare_tiles(d, array, rows, is_head_major)

    operands, source, warp_rows = problem.operands, Source.of(problem), c.keys // _PRODUCER_WARPS
    queries = tensor_map(operands.query, c.queries, is_head_major=False)
    if source is Source.ROWS:
        keys, values = d.reader(operands.key), d.reader(operands.value, problem.value_size)
        gather = f"GatherLoader<C, F, {keys.type}, {values.type}>"
        members = f"{queries}, {keys}, {values}"
        if scratch is None:
            return f"{gather}{{{members}}}"
        maps = (declare_tiles(d, d.parameters.operands[name], warp_rows, True) for name in scratch.ARRAYS)
        return f"ScratchLoader<C, F, {gather}>{{{{{members}}}, {scratch.declare(d)}, {', '.join(maps)}}}"
    key, value = cast("tuple[jax.Array, jax.Array]", operands[1:3])
    if source is Source.IN_ORDER:
        return f"TmaLoader<C, F>{{{queries}, {tensor_map(key, c.keys)}, {tensor_map(value, c.keys)}}}"
    box = math.gcd(_unbroken_slots(problem), warp_rows)
    maps = (tensor_map(*each) for each in [(key, box), (value, box), (value, 1)])
    return f"PagedLoader<C, F, {box}>{{{queries}, {', '.join(maps)}}}"
