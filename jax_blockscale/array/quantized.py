"""This module defines `QuantizedArray`. The rest of the package reaches its private members through storage.py."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import jax
import numpy as np

from jax_blockscale.array import indexing, prepared, stored_view
from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout
from jax_blockscale.array.packed import Packed, packed_class, packed_types, scales_by_row
from jax_blockscale.array.padding import ShardPadding
from jax_blockscale.array.prepared import Prepared
from jax_blockscale.array.view import View
from jax_blockscale.formats import SPECS, Format, Spec, spec_of

WHAT_TO_CALL = (
    "To run code that was written for plain arrays, call it through jax_blockscale.intercept. Otherwise use that "
    "package's matmul, einsum, dot_general or take, or expand the array with its dequantize"
)


@dataclasses.dataclass(frozen=True)
class Metadata:
    """`Metadata` is the static part of a `QuantizedArray`, which its treedef holds."""

    format: Format
    axis: int  # -2 if the array is the `mT` of its stored matrices, and otherwise -1
    dtype: np.dtype
    # The shape is not stored. It comes from the leaves, so that it stays right under `vmap`, `scan` and `shard_map`.
    row_padding: ShardPadding
    length_padding: ShardPadding
    layout: Layout | None = None  # the prepared layout; None if the array is packed
    view: View | None = None  # any other way in which the array views its matrices, as stored_view.py has it
    has_float16_scales: bool = False  # an integer format's scales are otherwise bfloat16

    @property
    def spec(self) -> Spec:
        return spec_of(self.format, self.has_float16_scales)


class Operations:
    """`Operations` holds what `QuantizedArray`'s methods need from modules that import this one, and so set them."""

    index_view: ClassVar[Callable[..., QuantizedArray]]
    matmul: ClassVar[Callable[..., jax.Array]]
    repack: ClassVar[Callable[..., QuantizedArray]]
    with_order: ClassVar[Callable[..., QuantizedArray]]


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray:
    """A `QuantizedArray` is an array in a block-scaled format, made by `quantize` or `from_packed`.

    It is a pytree whose leading axes are its leaves' leading axes, so `vmap` and `scan` can map over them.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((64, 2)), "mxfp4", axis=0)
    >>> w
    QuantizedArray(mxfp4, shape=(64, 2), axis=-2, dtype=float32, nbytes=68)
    >>> jnp.ones((1, 64)) @ w
    Array([[64., 64.]], dtype=float32)
    """

    __slots__ = ("_metadata", "_storage")
    __array_ufunc__ = None  # makes NumPy leave `x @ q` to `__rmatmul__`
    _advice = WHAT_TO_CALL  # for `checks.array`, which cannot import this class

    def __init__(self, storage: Packed | Prepared, metadata: Metadata) -> None:
        self._storage, self._metadata = storage, metadata

    @classmethod
    def _wrap(cls, packed: Packed, format: Format, *, length: int, axis: int, dtype: np.dtype) -> QuantizedArray:
        spec = SPECS[format]
        rows = ShardPadding(1) if spec.block_rows == 1 else ShardPadding.of(packed.data.shape[-2], spec.block_rows)
        assert type(packed) is packed_class(spec)
        columns, is_float16 = (
            ShardPadding.of(length, spec.block or 1),
            spec.is_integer and packed.scales.dtype == np.float16,
        )
        return cls(packed, Metadata(format, axis, dtype, rows, columns, has_float16_scales=is_float16))

    @classmethod
    def _from_fields(cls, packed: Packed, fields: Mapping[str, Any]) -> QuantizedArray:
        format, axis = Format(fields["format"]), -1 if "view" in fields else fields["axis"]
        q = cls._wrap(packed, format, length=fields["length"], axis=axis, dtype=np.dtype(fields["dtype"]))
        return q._with_view(View.from_lists(fields["view"], q.shape)) if "view" in fields else q

    def _fields(self) -> dict[str, Any]:
        # A view takes the place of the axis, so that a release which knows no views fails instead of dropping it.
        order = {"axis": self.axis} if self._metadata.view is None else {"view": self._view.to_lists()}
        return {"format": self.format.value, "length": self._stored_shape[-1], **order, "dtype": self.dtype.name}

    @property
    def format(self) -> Format:
        """Returns the format of the elements and their scales."""
        return self._metadata.format

    @property
    def axis(self) -> Any:
        """Returns the blocked axis, counted from the end, or a tuple of the axes that are blocked as one."""
        if self._metadata.view is None:
            return self._metadata.axis
        axes = tuple(axis - self.ndim for axis in self._view.along(-1))
        return axes[0] if len(axes) == 1 else axes

    @property
    def dtype(self) -> np.dtype:
        """Returns the dtype that the array was made from, which `dequantize` gives by default."""
        return self._metadata.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the values that the array stands for, whatever its layout."""
        if self._metadata.view is not None:
            return self._view.shape
        shape = self._stored_shape
        return shape if self.axis == -1 else (*shape[:-2], shape[-1], shape[-2])

    @property
    def ndim(self) -> int:
        """Returns the number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """Returns the number of values, without padding."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Returns the number of bytes that the array takes, scales and padding included."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._storage if leaf is not None)

    @property
    def order(self) -> jax.Array | None:
        """Returns the place along the blocked axis of each stored column, if `from_packed` was given that."""
        return None

    @property
    def mT(self) -> QuantizedArray:
        """Returns the array with its last two axes swapped. No data moves."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the shape is {self.shape}")
        if self._metadata.view is not None:
            return self._with_view(self._view.transpose([*range(self.ndim - 2), -1, -2]))
        return self._with_metadata(axis=-3 - self.axis)

    @property
    def T(self) -> QuantizedArray:
        """Returns the transpose of a matrix. No data moves."""
        if self.ndim > 2:
            raise ValueError(f"T of shape {self.shape} would move the blocked axis; mT swaps the last two axes")
        return self.mT if self.ndim == 2 else self

    def to_packed(self) -> Packed:
        """Returns `(data, scales, tensor_scale)` of the stored matrices, as `from_packed` takes them.

        Those are `[..., rows, length]`, with the blocked axis last: `[heads * size, D]` for `[D, heads, size]`. The
        `uint4` formats give `(data, scales, zero_points)`.
        """
        packed = self._in_layout(None)._storage
        assert isinstance(packed, Packed)
        return packed

    def __getitem__(self, index: Any) -> QuantizedArray:
        """Indexes any axis but the blocked ones."""
        if self._metadata.view is not None:
            return Operations.index_view(self, index)
        leading, row = indexing.split(index, self.shape, self.axis)
        if indexing.is_whole(row):
            return jax.tree.map(lambda leaf: leaf[leading], self)

        *_, rows, length = self._stored_shape
        format, packed = self.format, self.to_packed()
        scales = packed.scales
        scale_row = indexing.block_index(row, SPECS[format].block_rows, rows)
        if scale_row is None and SPECS[format].block_rows > 1:
            format, scales, scale_row = Format.FP8_1X128, scales_by_row(scales, SPECS[format].block_rows, rows), row
        packed = jax.tree.map(
            lambda leaf: leaf[*leading, row], Packed.of(packed.data, None, packed.tensor_scale, packed.zero_points)
        )
        packed = packed._replace(scales=scales[*leading, scale_row])
        axis = -1 if indexing.is_scalar(row) else self.axis
        return self._wrap(packed, format, length=length, axis=axis, dtype=self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[QuantizedArray]:
        return (self[i] for i in range(len(self)))

    def __matmul__(self, other: Any) -> jax.Array:
        return Operations.matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return Operations.matmul(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # `__jax_array__` would bring this advice to `jnp.dot` too, but `x @ q` calls it before `__rmatmul__`.
        raise TypeError(f"a QuantizedArray is not expanded implicitly. {WHAT_TO_CALL}")

    def _refuse_arithmetic(self, *args: Any) -> NoReturn:
        raise TypeError(f"a QuantizedArray has no arithmetic but @. {WHAT_TO_CALL}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_arithmetic
    __pow__ = __rpow__ = __neg__ = __pos__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_arithmetic

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if hasattr(QuantizedArray, name):  # its own error, such as that of a leaf without a shape, says more
                return object.__getattribute__(self, name)
            is_of_arrays = not name.startswith("_") and (name == "at" or hasattr(np.ndarray, name))
            advice = f". {WHAT_TO_CALL}" if is_of_arrays else ""
            raise AttributeError(f"'QuantizedArray' object has no attribute {name!r}{advice}", name=name, obj=self)

    def __repr__(self) -> str:
        try:
            size = f"shape={self.shape}, axis={self.axis}, dtype={self.dtype}, nbytes={self.nbytes}"
        except (AttributeError, TypeError, ValueError):  # tree operations put anything in the leaves
            size = repr(self.tree_flatten()[0])
        return f"QuantizedArray({self.format}, {size}{', prepared' if self._is_prepared else ''})"

    def __getstate__(self) -> dict[str, Any]:
        """Returns the packed form, so that pickles outlive the prepared layout. Stored pickles hold these keys."""
        return {**self.to_packed()._asdict(), **self._fields()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        q = self._from_fields(Packed.of(*map(state.get, (*Packed._fields, "zero_points"))), state)
        self._storage, self._metadata = q._storage, q._metadata

    def __copy__(self) -> QuantizedArray:
        return self._with_metadata()

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedArray:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Metadata]:
        keys = _leaf_keys(self._metadata.spec, self._layout, self._metadata.view)
        return list(zip(keys, self._storage, strict=True)), self._metadata

    def tree_flatten(self) -> tuple[Packed | Prepared, Metadata]:
        return self._storage, self._metadata

    @classmethod
    def tree_unflatten(cls, metadata: Metadata, leaves: Iterable[Any]) -> QuantizedArray:
        kind = packed_class(SPECS[metadata.format]) if metadata.layout is None else Prepared
        return cls(kind(*leaves), metadata)

    @property
    def _layout(self) -> Layout | None:
        return self._metadata.layout

    @property
    def _is_prepared(self) -> bool:
        return self._layout is not None

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        """Returns the shape with the blocked axis last. Every operation asks for it, so it also checks the leaves."""
        self._check_dtypes()
        spec, shape, metadata = SPECS[self.format], self._storage[0].shape, self._metadata
        needs_rows = metadata.axis == -2 or spec.block_rows > 1
        if len(shape) < (3 if self._is_prepared else 1 + needs_rows):
            raise ValueError(f"only the axes before the last two of this {self.format} array can be mapped over")
        if self._is_prepared:
            *leading, row_tiles, k_tiles, _ = shape
            rows = self._unpadded(row_tiles * TILE_N, metadata.row_padding, spec.block_rows, TILE_N)
            return (*leading, rows, self._unpadded(k_tiles * TILE_K, metadata.length_padding, spec.block or 1))
        if spec.block_rows > 1:
            self._unpadded(shape[-2], metadata.row_padding, spec.block_rows, 1)
        return (
            *shape[:-1],
            self._unpadded(shape[-1] * 8 // spec.element.bits, metadata.length_padding, spec.block or 1),
        )

    @property
    def _view(self) -> View:
        """Returns the array as a view of its stored matrices, which have the blocked axis last."""
        view = stored_view.TRANSPOSED if self._metadata.axis == -2 else self._metadata.view
        return stored_view.restored(view, self._stored_shape)

    def _with_view(self, view: View) -> QuantizedArray:
        stored = stored_view.stored(view)
        if stored == stored_view.TRANSPOSED:
            return self._with_metadata(axis=-2, view=None)
        return self._with_metadata(axis=-1, view=stored)

    def _check_dtypes(self) -> None:
        """Refuses leaves that were cast. Tangents, specs and whatever else holds no numbers may stand in for them."""
        dtypes = _leaf_dtypes(self._metadata.spec, self._is_prepared)
        for name, leaf, dtype in zip(self._storage._fields, self._storage, dtypes, strict=True):
            found = getattr(leaf, "dtype", None)
            if isinstance(found, np.dtype) and found not in (dtype, jax.dtypes.float0):
                raise TypeError(
                    f"the {name} of this {self.format} array must be {dtype}, not {found}: a cast has changed its "
                    "values. When casting a tree, leave quantized arrays as they are, by giving jax.tree.map "
                    "is_leaf=lambda x: isinstance(x, QuantizedArray)"
                )

    def _unpadded(self, stored: int, padding: ShardPadding, block: int, padded_to: int | None = None) -> int:
        """Returns the size of an axis without its padding, and refuses leaves that were split inside a block or tile.

        `padded_to` is the multiple that each shard is stored in, where that may be less than `padding.multiple`.
        """
        if padding.shard_size is None:
            size, is_whole = stored, stored % padding.multiple == 0
        else:
            count, rest = divmod(stored, padding.shard_size + -padding.shard_size % (padded_to or padding.multiple))
            size, is_whole = count * padding.shard_size, rest == 0 and (count == 1 or padding.shard_size % block == 0)
        if not is_whole:
            raise ValueError(
                f"the leaves of this {self.format} array have been cut or joined inside a block or a tile; pad it so "
                f"that each shard has a multiple of {block}, and shard it with device_put or partition_specs"
            )
        return size

    def _in_layout(self, layout: Layout | None) -> QuantizedArray:
        """Returns the array in `layout`, or packed for None. Each shard is repacked where it lies."""
        self._check_dtypes()
        return self if layout == self._layout else Operations.repack(self, layout, "reference")

    def _replace(self, storage: Packed | Prepared, **changes: Any) -> QuantizedArray:
        return QuantizedArray(storage, dataclasses.replace(self._metadata, **changes))

    def _with_metadata(self, **changes: Any) -> QuantizedArray:
        return self._replace(self._storage, **changes)

    def _with_order(self, order: jax.Array) -> QuantizedArray:
        return Operations.with_order(self, order)


Operand = jax.Array | QuantizedArray


@functools.cache
def _leaf_keys(spec: Spec, layout: Layout | None, view: View | None) -> list[Any]:
    """Names the leaves for what their bytes mean, so that a tool which restores by name refuses any other."""
    names = (
        [f"{name}_{layout}_v{prepared.VERSION}" for name in Prepared._fields] if layout else packed_class(spec)._fields
    )
    types = [spec.element.dtype.name, spec.scale.value.name] if spec.is_integer else []
    order = [] if view is None else ["order", *map(str, view.order())]
    return [jax.tree_util.GetAttrKey("_".join([name, *types, *order])) for name in names]


@functools.cache
def _leaf_dtypes(spec: Spec, is_prepared: bool) -> tuple[np.dtype | None, ...]:
    if is_prepared:
        return np.dtype(np.uint8), np.dtype(np.uint32), np.dtype(np.uint32)
    return tuple(None if leaf is None else leaf.dtype for leaf in packed_types(spec, (0, 0)))


def check_quantized(q: object, argument: str = "q") -> QuantizedArray:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{argument} must be a QuantizedArray, from quantize or from_packed, not {type(q).__name__}")
    q._check_dtypes()
    return q
