"""Finds a weight's format from the dtypes and shapes of its elements and scales."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_blockscale import checks
from jax_blockscale.checkpoints.files.stored import Stored
from jax_blockscale.checkpoints.layouts.entries import INT8, UINT8, shape_over_rows
from jax_blockscale.checkpoints.layouts.schemes import USUAL_BLOCKS, Block
from jax_blockscale.formats import E4M3, E5M2, SPECS, Format, Scale

_MX_FORMATS = {"fp4": Format.MXFP4, "fp6_e2m3": Format.MXFP6_E2M3, "fp6_e3m2": Format.MXFP6_E3M2}
_TILE_ROWS, _TILE_COLUMNS = 128, 4  # one tile of cuBLAS's swizzled layout of scales


class Known(NamedTuple):
    """`Known` holds what the rest of a checkpoint says about one weight. None stands for unknown."""

    blocks: Sequence[Block]
    is_inputs_first: bool | None  # the file has it as [E, K, N]
    is_swizzled: bool | None
    has_power_of_two_scales: bool


class Reading(NamedTuple):
    """A `Reading` is one interpretation of a weight's elements and scales, both seen with the blocked axis last."""

    block: Block
    format: Format | None  # the format that holds the values exactly, if there is one
    shape: tuple[int, ...]
    data: Stored
    scales: Stored
    is_swizzled: bool = False

    @property
    def extent(self) -> tuple[int, int]:
        """Returns the rows and columns of a block, clipped to the size of the matrix."""
        rows, columns = (max(size, 1) for size in self.shape[-2:])
        if self.block.columns is None:
            return rows if self.scales.shape[-2] == 1 else 1, columns
        return min(self.block.rows, rows), min(self.block.columns, columns)

    def read_scales(self) -> np.ndarray:
        """Reads the scales, and repeats them where the file's blocks are larger than the format's."""
        assert self.format is not None
        spec, scales = SPECS[self.format], self.scales.read()
        if scales.dtype == UINT8 and spec.has_float_scales:
            scales = scales.view(Scale.E8M0.value)
        elif scales.dtype.itemsize > 1 and spec.is_mx:
            floats, scales = scales, scales.astype(Scale.E8M0.value)
            if not np.array_equal(scales.astype(floats.dtype), floats):
                raise ValueError(f"{self.scales.name} must hold powers of two, as the config's scale_fmt says")
        if self.is_swizzled:
            scales = _unswizzled(scales)
        if spec.block is None:
            return scales
        (rows, columns), (row_count, column_count) = self.extent, spec.scales_shape(self.shape)[-2:]
        scales = scales.take(np.arange(row_count) * spec.block_rows // rows, axis=-2)
        return scales.take(np.arange(column_count) * spec.block // columns, axis=-1)


def choose(data: Stored, scales: Stored, known: Known) -> Reading:
    """Returns the one reading that the tensors allow. Blocks that the config declares come before the usual ones."""
    if len(scales.shape) == len(data.shape) + 2 and scales.shape[-3::2] == (1, 1):  # ModelOpt's [rows, 1, columns, 1]
        scales = scales.reshaped((*scales.shape[:-3], scales.shape[-2]))
    readings = _readings_for(known.blocks, data, scales, known)
    if not readings:
        readings = _readings_for(USUAL_BLOCKS, data, scales, known)
        # A last block that is cut short fits many sizes, so it is no evidence against a config.
        readings = [each for each in readings if not known.blocks or _has_whole_blocks(each)]
    if not readings:
        raise ValueError(
            f"{scales.name} has shape {scales.shape}, which beside {data.dtype} {data.shape} is an unknown scheme"
            + "".join(f"; the config has {block}" for block in known.blocks[:1])
        )
    if not (held := [reading for reading in readings if reading.format]):
        raise ValueError(f"{readings[0].block}, in {scales.dtype}, are an unknown scheme")
    first = held[0]
    for other in held:
        if (first.block.element, first.extent) != (other.block.element, other.extent):
            raise ValueError(f"it may be {first.block} or {other.block}, and no quantization_config says which")
        if first.is_swizzled != other.is_swizzled:
            raise ValueError(
                f"ModelOpt did not record whether it swizzled {scales.name}; in the quantization_config of a "
                'config.json beside the file, set checkpoint_weight_scale_layout to "linear" or "swizzled"'
            )
    return first


def _readings_for(blocks: Sequence[Block], data: Stored, scales: Stored, known: Known) -> list[Reading]:
    """Returns the readings along one axis: the last, unless a stack is known or shown to be stored inputs first."""
    stored = [reading for block in blocks for reading in _fits(block, data, scales, known)]
    if known.is_inputs_first is False:
        return stored
    # A scale for each output is [E, 1, N], [E, N] or [E, N, 1]. Scales of blocks are always transposed too.
    swapped = [reading for block in blocks for reading in _fits(block, data.transposed(), scales, known)]
    swapped = [reading for reading in swapped if reading.block.columns is None]
    if stored and swapped and not known.is_inputs_first and scales.shape == data.shape[:-1]:
        raise ValueError(f"its matrices are square, so {scales.name} may scale their rows or their columns")
    if len(scales.shape) == len(data.shape):
        swapped += (each for block in blocks for each in _fits(block, data.transposed(), scales.transposed(), known))
    return (swapped or stored) if known.is_inputs_first else (stored or swapped)


def _fits(block: Block, data: Stored, scales: Stored, known: Known) -> Iterator[Reading]:
    """Yields the readings with this `block` that the tensors' dtypes and shapes allow."""
    bits = block.bits
    dtypes = (E4M3.dtype, E5M2.dtype) if block.element == "fp8" else (UINT8, INT8)
    if data.dtype not in dtypes or data.shape[-1] * 8 % bits:
        return
    *leading, rows, columns = shape = (*data.shape[:-1], data.shape[-1] * 8 // bits)
    format = _format(block, data.dtype, scales.dtype, known)
    if block.columns is None:
        if (over_rows := shape_over_rows(scales, shape[:-1])) is not None:
            yield Reading(block, format, shape, data, scales.reshaped((*over_rows, 1)))
        return
    rows, columns = -(-rows // block.rows), -(-columns // block.columns)
    may_be_swizzled = not leading and block.rows == 1 and block.columns <= 32 and scales.dtype.itemsize == 1
    if scales.shape == (*leading, rows, columns) and not (may_be_swizzled and known.is_swizzled):
        yield Reading(block, format, shape, data, scales)
    tiles = (rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS)
    if scales.shape == tiles and may_be_swizzled and known.is_swizzled is not False:
        yield Reading(block, format, shape, data, scales, is_swizzled=True)


def _format(block: Block, data: np.dtype, scales: np.dtype, known: Known) -> Format | None:
    """Returns the format whose blocks divide `block`, and whose scales can hold values of the dtype `scales`."""
    is_e8m0, is_float = scales in (UINT8, Scale.E8M0.value), scales in checks.FLOAT_DTYPES
    columns = block.columns or 0
    if block.rows.bit_count() > 1:  # no tool writes such blocks, so the config is more likely damaged
        return None
    if data == E4M3.dtype and columns % 128 == 0 and (is_e8m0 or is_float):
        return Format.FP8_ROW if not columns else Format.FP8_1X128 if block.rows % 128 else Format.FP8_128X128
    if not columns:
        return None
    if columns % 32 == 0 and (is_e8m0 or (is_float and known.has_power_of_two_scales)):
        mxfp8 = Format.MXFP8_E4M3 if data == E4M3.dtype else Format.MXFP8_E5M2
        return mxfp8 if block.element == "fp8" else _MX_FORMATS.get(block.element)
    is_nvfp4 = block.element == "fp4" and columns % 16 == 0 and scales in (UINT8, Scale.E4M3.value)
    return Format.NVFP4 if is_nvfp4 else None


def _has_whole_blocks(reading: Reading) -> bool:
    return all(size % extent == 0 for size, extent in zip(reading.shape[-2:], reading.extent, strict=True))


def _unswizzled(scales: np.ndarray) -> np.ndarray:
    """Undoes cuBLAS's layout. Each tile of 128 x 4 scales is contiguous, with rows 32 apart next to each other."""
    rows, columns = scales.shape
    tiles = scales.reshape(rows // _TILE_ROWS, columns // _TILE_COLUMNS, 32, _TILE_ROWS // 32, _TILE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(rows, columns)
