"""The array type."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jax_blockscale.array import indexing, tiling
from jax_blockscale.array.layouts import TILE_DEPTH, TILE_ROWS, Layout
from jax_blockscale.array.packed import Packed, scales_by_row
from jax_blockscale.array.tiling import Tiled
from jax_blockscale.formats import SPECS, Format


@dataclasses.dataclass(frozen=True)
class _Static:
    format: Format
    axis: int
    dtype: np.dtype
    # Unused rows and elements at the end of the storage. Sizes themselves come from the leaves, so they
    # stay right under `vmap` and `scan`.
    padding: tuple[int, int]
    layout: Layout | None = None  # if it is prepared


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray:
    """An array in a block-scaled format, made by `quantize` or `from_packed`.

    It is a pytree whose leading axes are its leaves' leading axes, so `vmap` and `scan` can map over them.
    """

    __slots__ = ("_static", "_storage")
    __array_ufunc__ = None  # makes NumPy hand `x @ q` over to us

    def __init__(self, storage: Packed | Tiled, static: _Static) -> None:
        self._storage, self._static = storage, static

    @classmethod
    def _wrap(cls, packed: Packed, format: Format, *, length: int, axis: int, dtype: np.dtype) -> QuantizedArray:
        return cls(packed, _Static(format, axis, dtype, (0, SPECS[format].capacity(length) - length)))

    @property
    def format(self) -> Format:
        return self._static.format

    @property
    def axis(self) -> int:
        """The blocked axis: -1 or -2."""
        return self._static.axis

    @property
    def dtype(self) -> np.dtype:
        """The dtype that it was made from, and that `dequantize` returns."""
        return self._static.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._stored_shape
        return shape if self.axis == -1 else (*shape[:-2], shape[-1], shape[-2])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory it takes, scales and padding included."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._storage if leaf is not None)

    @property
    def mT(self) -> QuantizedArray:
        """The last two axes swapped. No data moves."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the shape is {self.shape}")
        return self._replace(self._storage, axis=-3 - self.axis)

    @property
    def T(self) -> QuantizedArray:
        """The transpose of a matrix. No data moves."""
        if self.ndim > 2:
            raise ValueError(f"T of shape {self.shape} would move the blocked axis; mT swaps the last two axes")
        return self.mT if self.ndim == 2 else self

    def to_packed(self) -> Packed:
        """`(data, scales, tensor_scale)` with the blocked axis last, as `from_packed` takes them."""
        packed = self._unprepared()._storage
        assert isinstance(packed, Packed)
        return packed

    def __getitem__(self, index: Any) -> QuantizedArray:
        """Indexes any axis but the blocked one."""
        leading, row = indexing.split(index, self.shape, self.axis)
        if indexing.is_whole(row):
            return jax.tree.map(lambda leaf: leaf[leading], self)

        *_, rows, length = self._stored_shape
        format, (data, scales, tensor_scale) = self.format, self.to_packed()
        scale_row = indexing.block_index(row, SPECS[format].block_rows, rows)
        if scale_row is None:
            format, scales, scale_row = Format.FP8_1X128, scales_by_row(scales, SPECS[format].block_rows, rows), row
        at = (*leading, row)
        packed = Packed(data[at], scales[*leading, scale_row], None if tensor_scale is None else tensor_scale[at])
        axis = -1 if indexing.is_scalar(row) else self.axis
        return self._wrap(packed, format, length=length, axis=axis, dtype=self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[QuantizedArray]:
        return (self[i] for i in range(len(self)))

    def __matmul__(self, other: Any) -> jax.Array:
        from jax_blockscale.ops.matmul import matmul  # ops imports this module

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        from jax_blockscale.ops.matmul import matmul

        return matmul(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a QuantizedArray is not expanded implicitly; call dequantize")

    def __repr__(self) -> str:
        try:
            size = f"shape={self.shape}, axis={self.axis}, dtype={self.dtype}, nbytes={self.nbytes}"
        except (AttributeError, TypeError, ValueError):  # tree operations put anything in the leaves
            size = repr(self._storage)
        return f"QuantizedArray({self.format}, {size}{', prepared' if self._is_prepared else ''})"

    def __reduce__(self) -> tuple[Callable[..., QuantizedArray], tuple[Any, ...]]:
        """Pickles hold the packed form, so they outlive the prepared layout."""
        meta = (self.format.value, self.shape[self.axis], self.axis, self.dtype.name)
        return _unpickle, (*self.to_packed(), *meta)

    def __copy__(self) -> QuantizedArray:
        return self._replace(self._storage)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedArray:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Static]:
        return list(zip(_LEAF_KEYS[self._layout], self._storage, strict=True)), self._static

    def tree_flatten(self) -> tuple[Packed | Tiled, _Static]:
        return self._storage, self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Iterable[Any]) -> QuantizedArray:
        return cls(Packed(*leaves) if static.layout is None else Tiled(*leaves), static)

    @property
    def _layout(self) -> Layout | None:
        return self._static.layout

    @property
    def _is_prepared(self) -> bool:
        return self._layout is not None

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        """The shape with the blocked axis last."""
        spec, (unused_rows, unused_length) = SPECS[self.format], self._static.padding
        shape = self._storage[0].shape
        needs_rows = self.axis == -2 or spec.block_rows > 1
        if len(shape) < (3 if self._is_prepared else 1 + needs_rows):
            raise ValueError(f"only the axes before the last two of this {self.format} array can be mapped over")
        if self._is_prepared:
            *leading, row_tiles, k_tiles, _ = shape
            return (*leading, row_tiles * TILE_ROWS - unused_rows, k_tiles * TILE_DEPTH - unused_length)
        return (*shape[:-1], shape[-1] * 8 // spec.element.bits - unused_length)

    def _prepared(self, layout: Layout | None, arrange: tiling.ToTiles = tiling.to_tiles) -> QuantizedArray:
        """In `layout`, or packed for None."""
        if layout == self._layout:
            return self
        if layout is None:
            return self._unprepared()
        *_, rows, length = self._stored_shape
        tiled = tiling.tile(self.to_packed(), SPECS[self.format], layout, arrange)
        padding = (-rows % TILE_ROWS, tiled.tiles.shape[-2] * TILE_DEPTH - length)
        return self._replace(tiled, padding=padding, layout=layout)

    def _unprepared(self, arrange: tiling.FromTiles = tiling.from_tiles) -> QuantizedArray:
        if self._layout is None:
            return self
        *_, rows, length = self._stored_shape
        packed = tiling.untile(self._storage, SPECS[self.format], self._layout, rows, length, arrange)
        return self._wrap(packed, self.format, length=length, axis=self.axis, dtype=self.dtype)

    def _replace(self, storage: Packed | Tiled, **changes: Any) -> QuantizedArray:
        return QuantizedArray(storage, dataclasses.replace(self._static, **changes))


_LEAF_KEYS: dict[Layout | None, list[Any]] = {
    None: [jax.tree_util.GetAttrKey(name) for name in Packed._fields],
    **{
        layout: [jax.tree_util.GetAttrKey(f"{name}_{layout}_v{tiling.VERSION}") for name in Tiled._fields]
        for layout in Layout
    },
}


def _unpickle(
    data: jax.Array, scales: jax.Array, tensor_scale: jax.Array | None, format: str, length: int, axis: int, dtype: str
) -> QuantizedArray:
    """Stored pickles name this function: keep its place and its arguments."""
    packed = Packed(data, scales, tensor_scale)
    return QuantizedArray._wrap(packed, Format(format), length=length, axis=axis, dtype=np.dtype(dtype))


def check_quantized(q: object, argument: str = "q") -> QuantizedArray:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{argument} must be a QuantizedArray, from quantize or from_packed, not {type(q).__name__}")
    return q
