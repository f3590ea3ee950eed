"""Builds entries: a checkpoint's tensors as `load` returns them, checked from the headers and not yet read."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed, packed_types
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.files.stored import Stored
from jax_blockscale.formats import SPECS, Format, Scale

UINT8, INT8 = np.dtype(np.uint8), np.dtype(np.int8)
MAX_BYTES_FOR_EMPTY = 2**22  # one stored scale may stand for any number of empty rows
_SCALE_DTYPES = {
    Scale.E8M0: (UINT8, Scale.E8M0.value),
    Scale.E4M3: (Scale.E4M3.value, UINT8),
    Scale.FLOAT32: (*checks.FLOAT_DTYPES, Scale.E8M0.value),
}


class Entry(NamedTuple):
    """An `Entry` is a tensor's type, and a function that reads it."""

    type: Any  # a `ShapeDtypeStruct`, or a `QuantizedArray` of them
    read: Callable[[], Any]  # returns a tree like `type`, of NumPy arrays
    has_one_scale: bool = False  # all rows have the same tensor scale in nvfp4, or the same scale in fp8_row

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.type, QuantizedArray)

    @property
    def nbytes(self) -> int:
        return total_nbytes(self.type)


def total_nbytes(types: Any) -> int:
    """Returns the size of a tree of `ShapeDtypeStruct`s."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(types))


class TensorScale(NamedTuple):
    """A `TensorScale` is a tensor scale that has not yet been read."""

    read: Callable[[], np.ndarray]  # float32 multipliers that broadcast to [..., rows]
    is_single: bool  # one value serves every row

    @classmethod
    def constant(cls, value: Any) -> "TensorScale":
        return cls(lambda: np.asarray(value, np.float32), is_single=True)

    @classmethod
    def stored(cls, tensor: Stored, rows_shape: tuple[int, ...], *, is_divisor: bool = False) -> "TensorScale":
        _check_dtype(tensor, checks.FLOAT_DTYPES, Format.NVFP4)
        spread = _over_rows(tensor, rows_shape)

        def read() -> np.ndarray:
            values = spread.read().astype(np.float32)
            if is_divisor and not np.all(np.isfinite(values) & (values > 0)):
                raise ValueError(f"{tensor.name} is a divisor, so it must be positive and finite, not {values.ravel()}")
            return 1 / values if is_divisor else values

        return cls(read, tensor.size == 1)


def plain(tensor: Stored) -> Entry:
    return Entry(jax.ShapeDtypeStruct(tensor.shape, tensor.dtype), tensor.read)


def quantized_type(
    format: Format, shape: tuple[int, ...], dtype: np.dtype, axis: int = -1, scale_dtype: Any = None
) -> QuantizedArray:
    """Returns a `QuantizedArray` of `ShapeDtypeStruct`s.

    `shape` has the blocked axis last. `scale_dtype` matters only to an integer format, as in `Spec.with_scales`.
    """
    leaves = packed_types(SPECS[format].with_scales(scale_dtype), shape)
    return storage.wrap(leaves, format, length=shape[-1], axis=axis, dtype=dtype)


def reordered(type: QuantizedArray) -> QuantizedArray:
    """Returns the type of such an array that has an order."""
    shape = storage.shape(type)
    order: Any = jax.ShapeDtypeStruct((*shape[:-2], shape[-1]), np.int32)
    return storage.with_order(type, order)


def type_like(q: QuantizedArray, format: Format) -> QuantizedArray:
    """Returns the type of a packed array in `format` that has the shape, the view and the dtype of `q`."""
    return storage.viewed_as(quantized_type(format, storage.shape(q), q.dtype), q)


def packed_type(q: QuantizedArray) -> QuantizedArray:
    """Returns the type that `q` has once it is unprepared."""
    matrices = quantized_type(q.format, storage.shape(q), q.dtype, scale_dtype=storage.spec(q).scale.value)
    type = storage.viewed_as(matrices, q)
    return type if q.order is None else reordered(type)


def quantized(
    type: QuantizedArray, read: Callable[[], tuple[np.ndarray, np.ndarray]], tensor_scale: TensorScale | None
) -> Entry:
    """Returns the entry of a quantized array.

    `read` returns the elements' bytes, which may end inside a block, and the scales as they are stored.
    """
    leaves = type.to_packed()

    if type.size == 0 and type.nbytes > MAX_BYTES_FOR_EMPTY:
        raise ValueError(f"it is empty, but its shape {type.shape} would take {type.nbytes} bytes of scales")

    def read_all() -> QuantizedArray:
        data, scales = read()
        if missing := leaves.data.shape[-1] - data.shape[-1]:
            data = np.pad(data.view(UINT8), [(0, 0)] * (data.ndim - 1) + [(0, missing)])
        scales = scales.view(UINT8) if leaves.scales.dtype == UINT8 else scales.astype(leaves.scales.dtype)
        by_row = None if tensor_scale is None else np.broadcast_to(tensor_scale.read(), data.shape[:-1])
        arrays: tuple[Any, ...] = data.view(UINT8), np.broadcast_to(scales, leaves.scales.shape), by_row
        return type._replace(Packed(*arrays))

    return Entry(type, read_all, tensor_scale is not None and tensor_scale.is_single)


def from_stored(type: QuantizedArray, data: Stored, scales: Stored, tensor_scale: TensorScale | None = None) -> Entry:
    """Returns the entry of a quantized array, after checking its tensors' dtypes and shapes against `type`."""
    format, spec, shape = type.format, SPECS[type.format], storage.shape(type)
    _check_dtype(data, (spec.element.dtype,) if spec.element.bits == 8 else (UINT8, INT8), format)
    _check_dtype(scales, _SCALE_DTYPES[spec.scale], format)
    _check_shape(data, data_shape(type), type)
    if spec.block is None:
        scales = _over_rows(scales, shape[:-1])
        scales = scales.reshaped((*scales.shape, 1))
    else:
        _check_shape(scales, spec.scales_shape(shape), type)
    entry = quantized(type, lambda: (data.read(), scales.read()), tensor_scale)
    return entry._replace(has_one_scale=scales.size == 1) if spec.block is None else entry


def data_shape(type: QuantizedArray) -> tuple[int, ...]:
    """Returns the shape of an array's elements as bytes in a file, which does not pad the last block."""
    *rows, length = storage.shape(type)
    return (*rows, -(-length * SPECS[type.format].element.bits // 8))


def shape_over_rows(tensor: Stored, rows_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns the shape in which a tensor broadcasts to `rows_shape`, if it is one value, one a matrix or one a row."""
    rank = len(rows_shape)
    for known in range(rank + 1):
        leading = rows_shape[:known]
        if tensor.shape[:known] == leading and tensor.size == math.prod(leading):
            return leading + (1,) * (rank - known)
    return None


def _over_rows(tensor: Stored, rows_shape: tuple[int, ...]) -> Stored:
    if (shape := shape_over_rows(tensor, rows_shape)) is None:
        wanted = f"one value, one a matrix or one for each row {rows_shape}"
        raise ValueError(f"{tensor.name} has shape {tensor.shape}, which is not {wanted}")
    return tensor.reshaped(shape)


def check_stored(tensor: Stored, dtypes: Sequence[np.dtype], shape: tuple[int, ...]) -> None:
    """Checks that a tensor has one of these dtypes, and this shape."""
    if tensor.dtype not in dtypes:
        raise ValueError(f"{tensor.name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if tensor.shape != shape:
        raise ValueError(f"{tensor.name} has shape {tensor.shape}, but needs {shape}")


def _check_dtype(tensor: Stored, dtypes: tuple[np.dtype, ...], format: Format) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{tensor.name} is {tensor.dtype}, but {format} needs {' or '.join(map(str, dtypes))}")


def _check_shape(tensor: Stored, shape: tuple[int, ...], type: QuantizedArray) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{tensor.name} has shape {tensor.shape}, but {type.format} {type.shape} needs {shape}")
