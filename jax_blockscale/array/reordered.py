"""This module defines `ReorderedArray`, whose blocks group columns that are not neighbours, as GPTQ's `desc_act` does.

It wraps an ordinary array of the stored columns. Its `_storage` raises, so code that knows nothing of the order cannot
reach the codes. Code that does know takes it apart by `storage.without_order`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import indexing
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import Metadata, Operations, QuantizedArray


class OrderError(ValueError):
    """`OrderError` is raised by an operation that cannot respect an array's order."""


NO_ORDER = "this operation does not take an array that has an order; dequantize it first"
ONE_ORDER = "the rows of a matrix share one order, but these rows would come from matrices that each have their own"


@jax.tree_util.register_pytree_with_keys_class
class ReorderedArray(QuantizedArray):
    """A `ReorderedArray` stores column `order[j]` of each of its matrices as column j."""

    __slots__ = ("_columns", "_order")

    def __init__(self, columns: QuantizedArray, order: jax.Array) -> None:
        self._columns, self._order = columns, order

    @property
    def order(self) -> jax.Array:
        return self._order

    @property
    def nbytes(self) -> int:
        return self._columns.nbytes + self._order.size * self._order.dtype.itemsize

    def to_packed(self) -> Packed:
        return self._columns.to_packed()

    def __getitem__(self, index: Any) -> QuantizedArray:
        if self._metadata.view is not None:
            return Operations.index_view(self, index)
        (leading, row), columns = indexing.split(index, self.shape, self.axis), self._columns[index]
        of_stack = tuple(entry for entry in leading if entry is not None)[: self._order.ndim - 1]
        if all(map(indexing.is_scalar, of_stack)):
            order, shape = self._order[of_stack], _order_shape(columns)
            return ReorderedArray(columns, order if order.shape == shape else jnp.broadcast_to(order, shape))
        if isinstance(row, slice) or (np.ndim(row) == 1 and not any(map(indexing.gathers, leading))):
            return ReorderedArray(columns, self._order[leading])
        raise OrderError(f"{ONE_ORDER}; index one matrix at a time, or dequantize the array")

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, reordered)"

    def __reduce__(self) -> tuple[Any, ...]:
        """Names no private module, so that pickles outlive the package's layout. Stored pickles call `_with_order`."""
        return operator.methodcaller("_with_order", self._order), (self._columns,)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        keys = map(jax.tree_util.GetAttrKey, ("columns", "order"))
        return list(zip(keys, (self._columns, self._order), strict=True)), ()

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._columns, self._order), ()

    @classmethod
    def tree_unflatten(cls, metadata: Any, leaves: Iterable[Any]) -> QuantizedArray:
        return cls(*leaves)

    @property
    def _storage(self) -> NoReturn:  # type: ignore[override]
        raise OrderError(NO_ORDER)

    @property
    def _metadata(self) -> Metadata:  # type: ignore[override]
        return self._columns._metadata

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        self._check_dtypes()
        if self._order.shape != (needed := _order_shape(self._columns)):
            raise OrderError(
                f"the order of this {self.format} array has shape {self._order.shape}, but its matrices need {needed}. "
                "Only a stack of such matrices can be mapped over. Shard them by partition_specs, and in shard_map not "
                "along the blocked axis, since the blocks of one shard take columns from all the others"
            )
        return self._columns._stored_shape

    def _check_dtypes(self) -> None:
        self._columns._check_dtypes()
        if isinstance(found := getattr(self._order, "dtype", None), np.dtype) and found not in _ORDER_DTYPES:
            raise TypeError(f"the order of this {self.format} array must be int32, not {found}: it has been cast")

    def _with_metadata(self, **changes: Any) -> QuantizedArray:
        return ReorderedArray(self._columns._with_metadata(**changes), self._order)


_ORDER_DTYPES = np.int32, jax.dtypes.float0  # the second is that of a tangent


def _order_shape(columns: QuantizedArray) -> tuple[int, ...]:
    shape = columns._stored_shape
    return (*shape[:-2], shape[-1])


Operations.with_order = ReorderedArray
