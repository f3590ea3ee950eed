"""Builds the entry of an integer weight from what its layouts have in common: codes, and scales for groups of inputs.

Every such layout stores a code as an unsigned number, which for a symmetric weight is offset by half its range. It
packs codes into int32 words, lowest bits first. pack_quantized.py and qweight.py know which axes those words run along.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.files.stored import Stored
from jax_blockscale.checkpoints.layouts import entries
from jax_blockscale.checkpoints.layouts.entries import UINT8, Entry
from jax_blockscale.checkpoints.layouts.schemes import Block, Scheme
from jax_blockscale.formats import SPECS, Format, Scale

INT32 = np.dtype(np.int32)
_SCALE_DTYPES = (Scale.FLOAT16.value, Scale.BFLOAT16.value)
_STEP = 64  # rows that are reordered at once, which keeps the temporaries small
_FORMATS = {(spec.element.dtype.name, spec.block): format for format, spec in SPECS.items() if spec.is_integer}


class Weight(NamedTuple):
    """A `Weight` is an integer weight in a file, seen as `[..., N, K]`. Its codes have not yet been read."""

    block: Block
    shape: tuple[int, ...]
    read_codes: Callable[[], np.ndarray]  # uint8 [..., N, bytes], with the even code in the low nibble
    scales: Stored  # [..., N, groups]
    read_zero_points: Callable[[], np.ndarray | None]  # uint8 [..., N, groups], or None if the file has none
    g_idx: Stored | None  # [..., K]: the group of each input

    @property
    def group_size(self) -> int:
        return self.block.columns or max(self.shape[-1], 1)

    @property
    def groups_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], -(-self.shape[-1] // self.group_size))


def declared(scheme: Scheme, module: str, methods: Sequence[str]) -> list[Block]:
    """Returns the blocks of integers that the config declares, which must have one of these `methods`."""
    if scheme.method not in methods:
        raise ValueError(
            f"its integers need a quantization_config of {' or '.join(methods)} beside the file, "
            + (f"but the quant_method is {scheme.method}" if scheme.method else "and there is none")
        )
    return [block for block in scheme.blocks(module) if block.is_integer and block.rows == 1]


def choose(fitting: Sequence[Weight], blocks: Sequence[Block], tensors: Sequence[Stored | None]) -> Weight:
    """Returns the best of the readings that a weight's `tensors` allow, given that the config declares `blocks`."""
    if not fitting:
        shapes = ", ".join(f"{each.name.rpartition('.')[2]} {each.shape}" for each in tensors if each)
        config = " or ".join(dict.fromkeys(map(str, blocks))) or "no integers in groups"
        raise ValueError(f"{shapes} do not fit the config, which has {config}")
    # A last group that is cut short fits many sizes. Zero points serve a symmetric weight too.
    return min(fitting, key=lambda each: (each.shape[-1] % each.group_size > 0, not each.block.has_zero_points))


def type_of(weight: Weight, dtype: np.dtype) -> QuantizedArray:
    """Returns the type that holds a weight exactly. It reads `g_idx` and float32 scales, whose values decide that."""
    format = _format(weight)
    _check(weight)
    type = entries.quantized_type(format, weight.shape, dtype, scale_dtype=_scale_dtype(weight.scales, dtype))
    is_reordered = weight.g_idx is not None and np.any(np.diff(weight.g_idx.read()) < 0)
    return entries.reordered(type) if is_reordered else type


def entry(type: QuantizedArray, weight: Weight) -> Entry:
    """Returns the entry of a weight of this type. It repeats scales where the file's groups are the larger."""
    _check(weight)
    spec, length = storage.spec(type), weight.shape[-1]
    bits, block = spec.element.bits, spec.block_length(length)

    def read() -> QuantizedArray:
        data, zero_points, order = weight.read_codes(), weight.read_zero_points(), _order(weight)
        group_of_block = np.arange(spec.blocks(length)) * block // weight.group_size
        scales = weight.scales.read().astype(spec.scale.value).take(group_of_block, axis=-1)
        if spec.has_zero_points:
            assert zero_points is not None
            zero_points = zero_points.take(group_of_block, axis=-1)
        else:
            _check_symmetric(zero_points, bits)
            data, zero_points = with_offset_toggled(data, bits), None
        if type.order is not None:
            data = take_columns(data, bits, order)
        if length % block:
            data = with_padding(data, bits, length, spec.capacity(length), zero_points)
        columns = storage.with_leaves(storage.without_order(type), Packed.of(data, scales, zero_points=zero_points))
        return storage.with_order(columns, None if type.order is None else order)

    return Entry(type, read)


def word_count(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def as_bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(UINT8)


def unpack(data: np.ndarray, bits: int) -> np.ndarray:
    """Gives each of the 4- or 8-bit codes along the last axis a byte of its own."""
    if bits == 8:
        return data
    return np.stack([data & 0xF, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Undoes `unpack`. An odd count of 4-bit codes ends in a nibble of zeros."""
    if bits == 8:
        return codes
    data = codes[..., ::2].copy()
    data[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return data


def with_offset_toggled(data: np.ndarray, bits: int) -> np.ndarray:
    """Turns packed codes that are offset by half their range into two's complement, and back."""
    return data ^ np.uint8(0x88 if bits == 4 else 0x80)


def take_columns(data: np.ndarray, bits: int, columns: np.ndarray) -> np.ndarray:
    """Reorders packed codes `[..., N, bytes]` by each matrix's own `columns`, `[..., K]`."""
    taken = np.empty((*data.shape[:-1], -(-columns.shape[-1] * bits // 8)), UINT8)
    for matrix in np.ndindex(columns.shape[:-1]):
        source, target = np.atleast_2d(data[matrix], taken[matrix])
        for start in range(0, len(source), _STEP):
            rows = slice(start, start + _STEP)
            target[rows] = pack(unpack(source[rows], bits).take(columns[matrix], axis=-1), bits)
    return taken


def with_padding(
    data: np.ndarray, bits: int, length: int, capacity: int, zero_points: np.ndarray | None = None
) -> np.ndarray:
    """Returns the first `length` packed codes of each row, and then the code of zero up to `capacity`."""
    start = length // 2 if bits == 4 else length  # the first byte that may hold padding
    tail = np.zeros((*data.shape[:-1], capacity - start * 8 // bits), UINT8)
    if zero_points is not None:
        tail[...] = zero_points[..., -1:]
    if length * bits % 8:
        tail[..., 0] = data[..., start] & 0xF
    return np.concatenate([data[..., :start], pack(tail, bits)], axis=-1)


def _format(weight: Weight) -> Format:
    """Returns the format with the weight's elements and the largest blocks that divide its groups."""
    element, size = weight.block.element, weight.group_size
    if not (blocks := [block or 0 for own, block in _FORMATS if own == element]):
        kind = f"{weight.block.bits}-bit integers{' with zero points' if weight.block.has_zero_points else ''}"
        raise ValueError(f"it has {kind}, but only 4-bit integers and symmetric 8-bit ones are read")
    if dividing := [block for block in blocks if size % block == 0]:
        return _FORMATS[element, max(dividing)]
    if size < weight.shape[-1]:
        raise ValueError(f"it has groups of {size}, but only multiples of {min(blocks)} and whole channels are read")
    return _FORMATS[element, min(blocks)]


def _check(weight: Weight) -> None:
    entries.check_stored(weight.scales, checks.FLOAT_DTYPES, weight.groups_shape)
    if weight.g_idx is not None:
        entries.check_stored(weight.g_idx, (INT32, np.dtype(np.int64)), (*weight.shape[:-2], weight.shape[-1]))
    if 0 in weight.shape and math.prod(filter(None, weight.shape)) > entries.MAX_BYTES_FOR_EMPTY:
        raise ValueError(f"it is empty, but its other axes are too long: {weight.shape}")


def _scale_dtype(scales: Stored, preferred: np.dtype) -> np.dtype:
    """Returns a 16-bit dtype that holds every one of the scales exactly."""
    if scales.dtype in _SCALE_DTYPES:
        return scales.dtype
    values = scales.read()
    for dtype in sorted(_SCALE_DTYPES, key=lambda each: each != preferred):
        with np.errstate(over="ignore"):
            if np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True):
                return dtype
    raise ValueError(
        f"{scales.name} has {scales.dtype} values that neither float16 nor bfloat16 holds, and the integer formats "
        "have 16-bit scales; to accept the rounding, cast the file's scales"
    )


def _order(weight: Weight) -> Any:
    """Returns the inputs in the order of their groups."""
    columns = np.arange(weight.shape[-1], dtype=INT32)
    if weight.g_idx is None:
        return columns
    groups = weight.g_idx.read()
    if np.any(np.sort(groups) != columns // weight.group_size):
        raise ValueError(f"{weight.g_idx.name} does not put {weight.group_size} inputs in each group")
    return np.argsort(groups, kind="stable").astype(INT32)


def _check_symmetric(zero_points: np.ndarray | None, bits: int) -> None:
    if zero_points is not None and (others := zero_points[zero_points != 1 << bits - 1]).size:
        raise ValueError(
            f"it has a zero point of {others[0]}, but a symmetric weight's are {1 << bits - 1}; "
            "the config's sym or checkpoint_format is wrong"
        )
