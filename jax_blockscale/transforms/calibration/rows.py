"""This module has `Rows`, which holds a weight on the host while calibration rounds it, some rows at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import storage, trees
from jax_blockscale.array.packed import Packed, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.quantize.api import dequantize
from jax_blockscale.ops.quantize.prepare import repack, unprepare


class Rows:
    """`Rows` holds a quantized array's matrices as one list of rows. Without an `original`, they never change."""

    def __init__(self, name: str, array: QuantizedArray, original: Any) -> None:
        self.name, self._given, self._original = name, array, original
        self.array, self._order = storage.without_order(unboxed := trees.unboxed(array)), unboxed.order
        if self._order is not None and original is not None:
            raise ValueError(f"cannot calibrate {name}, since it has an order; quantize its original again")
        self.shape = storage.matrices(self.array).shape  # [..., N, K]
        # Rows that share a square block's scale each get a copy, which calibration leaves as it is.
        self.format = Format.FP8_1X128 if array.format is Format.FP8_128X128 else array.format
        self.is_done = np.full(math.prod(self.shape[:-1]), original is None)
        self.other_use: str | None = None  # how the model reads the weight, apart from multiplying by it

    def packed(self, rows: np.ndarray) -> Packed:
        packed: Packed = jax.tree.map(lambda leaf: leaf[rows], self._packed)
        return packed

    def update(self, rows: np.ndarray, packed: Packed) -> None:
        for leaf, new in zip(jax.tree.leaves(self._packed), jax.tree.leaves(packed), strict=True):
            leaf[rows] = new

    def values(self, rows: np.ndarray) -> jax.Array:
        stored = values_of(self.packed(rows), self.format, self.shape[-1])
        if self._order is None:
            return stored
        places = np.argsort(self._order).reshape(-1, self.shape[-1])
        return jnp.take_along_axis(stored, places[rows // self.shape[-2]], axis=1)

    def original_values(self, rows: np.ndarray) -> jax.Array:
        """Returns the rows as they were. The device gets the smallest box that holds them, and transposes it."""
        if self._original is None:
            return self.values(rows)
        factors, sizes = self._by_factor
        indices = np.unravel_index(rows, sizes)
        box = factors[tuple(slice(index.min(), index.max() + 1) for index in indices)]
        inside = np.ravel_multi_index([index - index.min() for index in indices], box.shape[: len(sizes)])
        return jnp.asarray(box).reshape(-1, self.shape[-1])[inside]

    def name_of(self, rows: np.ndarray) -> str:
        """Returns the weight's name, with the indices in its stack that all these rows share."""
        indices = np.unravel_index(rows, self.shape[:-1])[:-1]
        shared = [str(index[0]) if np.ptp(index) == 0 else ":" for index in indices]
        return f"{self.name}[{', '.join(shared)}]" if set(shared) - {":"} else self.name

    def result(self) -> QuantizedArray:
        """Returns the array with its new codes, placed, prepared and boxed as it was."""
        if self._original is None or not self.is_done.any():
            return self._given
        old = unprepare(self.array)
        leaves = storage.leaves(old)
        assert isinstance(leaves, Packed)
        new = self._packed._replace(scales=leaves.scales) if SPECS[self.format].has_float_scales else self._packed
        new = jax.tree.map(_like, new, leaves)
        q = repack(storage.with_leaves(old, new), storage.layout(self.array), None, storage.padded_shards(self.array))
        given, tree = jax.tree.flatten(self._given)
        result: QuantizedArray = jax.tree.unflatten(tree, map(_like, jax.tree.leaves(q), given))
        return result

    @functools.cached_property
    def _packed(self) -> Any:
        packed = storage.matrices(unprepare(self.array)).to_packed()
        scales = scales_by_row(jax.device_get(packed.scales), SPECS[self.array.format].block_rows, self.shape[-2])
        count, rank = len(self.is_done), len(self.shape) - 1
        return jax.tree.map(lambda x: np.array(x).reshape(count, *x.shape[rank:]), packed._replace(scales=scales))

    @functools.cached_property
    def _by_factor(self) -> tuple[np.ndarray, tuple[int, ...]]:
        """Returns the original with an axis for each factor of the matrices, and the sizes of those of the rows."""
        host: Any = on_host(dequantize([self._original])[0])
        matrices = storage.view(self.array).inverse()
        split = View(tuple((factor,) for axis in matrices.axes for factor in axis), matrices.source_rank).apply(host)
        return np.asarray(split)[None], (1, *split.shape[: split.ndim - len(matrices.axes[-1])])


def on_host(x: jax.Array | np.ndarray) -> np.ndarray:
    """Returns an array's values. One on an accelerator would keep them for life, so a copy of it is read."""
    is_there = isinstance(x, np.ndarray) or all(device.platform == "cpu" for device in x.devices())
    return np.asarray(x if is_there else x.copy())


@functools.partial(jax.jit, static_argnames=("format", "length"))
def values_of(packed: Packed, format: Format, length: int) -> jax.Array:
    """Returns the float32 values of packed rows."""
    values: jax.Array = dequantize(storage.wrap(packed, format, length=length, axis=-1, dtype=np.dtype(np.float32)))
    return values


def _like(new: np.ndarray | jax.Array, old: Any) -> jax.Array:
    placed: jax.Array = jax.device_put(
        new.reshape(old.shape), old.sharding if getattr(old, "committed", False) else None
    )
    return placed
