"""This module creates, checks and describes the arrays in which a `KVCache` or a `KVPool` stores its tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.packed import packed_types
from jax_blockscale.array.trees import OwnsArrays
from jax_blockscale.formats import SPECS, Format, as_activation_format
from jax_blockscale.ops.attention import api
from jax_blockscale.ops.kv_cache import paging
from jax_blockscale.ops.kv_cache.conditioning import KeyConditioning
from jax_blockscale.ops.kv_cache.encode import stored_format
from jax_blockscale.precision import Precision, PrecisionLike
from jax_blockscale.problems.attention import ROW_MULTIPLE, UNBOUNDED, AttentionOptions, KVArray


class KVArrays(OwnsArrays):
    """`KVArrays` is the base of the dataclasses that hold keys and values, each `[pages, heads, page size, channels]`.

    If they are `latent`, `_values` has the channels that keys and values share, and `_keys` has the others, which are
    never quantized.
    """

    # A subclass's fields are its pytree's children, then its static values, and last the conditioning.
    _children: ClassVar[tuple[str, ...]]
    _static: ClassVar[tuple[str, ...]]

    _keys: KVArray
    _values: KVArray
    format: Format | None
    head_dim: int
    value_dim: int
    latent: bool
    _conditioning: KeyConditioning | None

    @property
    def dtype(self) -> np.dtype:
        """Returns the dtype of the keys and values. With a format, that is the dtype that they stand for."""
        return self._keys.dtype

    @property
    def kv_heads(self) -> int:
        """Returns the number of key and value heads."""
        return self._keys.shape[-3]

    @property
    def nbytes(self) -> int:
        """Returns the bytes of memory that the keys and values take."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((self._keys, self._values)))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """Leaves out a conditioning that is None, for which Orbax would look in vain in a stored tree."""
        names = self._children + ("_conditioning",) * (self._conditioning is not None)
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return children, tuple(getattr(self, name) for name in self._static)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[Any]) -> Self:
        return cls(*children[: len(cls._children)], *static, *children[len(cls._children) :])

    def _with(self, keys: KVArray, values: KVArray, **fields: Any) -> Self:
        return dataclasses.replace(self, _keys=keys, _values=values, **fields)  # type: ignore[type-var]

    def _with_copied_pages(self, sources: ArrayLike, targets: ArrayLike) -> Self:
        sources, targets = checks.index_array(sources, "sources"), checks.index_array(targets, "targets")
        if sources.shape != targets.shape:
            raise ValueError(f"sources and targets must have one shape, not {sources.shape} and {targets.shape}")
        return self._with(*paging.copy_pages((self._keys, self._values), sources.ravel(), targets.ravel()))

    def _checked_tokens(self, key: Any, value: Any, *leading: int | None) -> tuple[jax.Array, jax.Array | None]:
        """Returns new keys and values, whose first axes must have the sizes `leading`. None allows any size."""
        if self.latent and value is not None:
            raise ValueError(f"value must be None, since latent values are the keys' first {self.value_dim} channels")
        key = checks.float_array(key, "key")
        value = None if self.latent else checks.float_array(value, "value")
        rows = (*(own if size is None else size for size, own in zip(leading, key.shape, strict=False)), self.kv_heads)
        is_value_right = value is None or value.shape == (*rows, self.value_dim)
        if key.ndim == len(leading) + 2 and key.shape == (*rows, self.head_dim) and is_value_right:
            return key, value

        sizes = ", ".join("T" if size is None else str(size) for size in (*leading, self.kv_heads))
        of_key, of_value = f"[{sizes}, {self.head_dim}]", f"[{sizes}, {self.value_dim}]"
        if value is None:
            raise ValueError(f"key must be {of_key}, but its shape is {key.shape}")
        wanted = f"both be {of_key}" if of_key == of_value else f"be {of_key} and {of_value}"
        raise ValueError(f"key and value must {wanted}, but their shapes are {key.shape} and {value.shape}")

    def _options(
        self,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        capacity: int,
        precision: PrecisionLike,
        implementation: str | None,
    ) -> AttentionOptions:
        """Returns the options of causal attention to these arrays."""
        return AttentionOptions(
            scale,
            UNBOUNDED if window is None else window - 1,
            0,
            api.checked_cap(soft_cap),
            capacity=capacity,
            implementation=implementation,
            precision=Precision.of(precision),
            value_size=self.value_dim,
            is_latent=self.latent,
        )

    def _check_dtypes(self, *indices: jax.Array | None) -> None:
        """Raises `TypeError` if a tree operation has cast the keys, the values, or these int32 leaves."""
        trees = self._keys, self._values, self._conditioning, indices
        keys, values, statistics, integers = ([leaf.dtype for leaf in jax.tree.leaves(tree)] for tree in trees)
        allowed = plain = [[dtype] for dtype in checks.FLOAT_DTYPES]
        if self.format is not None:
            allowed = [[leaf.dtype for leaf in jax.tree.leaves(packed_types(SPECS[self.format], (1, 1)))]]
        are_keys_right = keys in plain if self.latent and self.format is not None else keys == values
        are_others_right = {*integers} <= {np.dtype(np.int32)} and {*statistics} <= {np.dtype(np.float32)}
        if values not in allowed or not are_keys_right or not are_others_right:
            raise TypeError(
                f"the leaves of this cache were cast, to {', '.join(sorted({*map(str, keys + values + integers)}))}; "
                "leave caches and pools out when casting a tree, and choose their format and dtype in create"
            )

    def _described(self, *names: str) -> str:
        """Returns the `repr`, with those of the named attributes that have something to tell."""

        def told(name: str) -> Any:
            try:
                return getattr(self, name)
            except (AttributeError, IndexError, TypeError):  # tree operations put anything in the leaves
                return None

        usual = {"value_dim": self.head_dim, "latent": False}
        sizes = (f"{name.lstrip('_')}={told(name)}" for name in names if told(name) not in (None, usual.get(name)))
        stored = self.format or ("unquantized" if told("dtype") is None else self.dtype.name)
        return f"{type(self).__name__}({stored}, {', '.join(sizes)}{', conditioned' * bool(self._conditioning)})"


def empty_fields(
    pages: int, page_size: int, kv_heads: Any, head_dim: Any, format: Any, dtype: Any, value_dim: Any, latent: Any
) -> dict[str, Any]:
    """Returns the fields of `KVArrays` that hold zeros. It checks all arguments but the first two."""
    kv_heads, head_dim = checked_size(kv_heads, "kv_heads"), checked_size(head_dim, "head_dim")
    format, dtype = None if format is None else as_activation_format(format), checks.float_dtype(dtype, "dtype")
    if not isinstance(latent, bool):
        raise TypeError(f"latent must be True or False, not {latent!r}")
    if latent and value_dim is None:
        raise ValueError("latent=True needs a value_dim: the number of a key's first channels that are its value")
    value_dim = head_dim if value_dim is None else checked_size(value_dim, "value_dim")
    if latent and value_dim > head_dim:
        raise ValueError(f"latent values are part of the keys, so value_dim={value_dim} cannot exceed {head_dim=}")

    rows = (pages, kv_heads, page_size)
    keys = _zeros(rows, max(head_dim - value_dim, 1), None, dtype) if latent else _zeros(rows, head_dim, format, dtype)
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "latent": latent}
    return {"_keys": keys, "_values": _zeros(rows, value_dim, format, dtype), "format": format, **sizes}


def checked_size(value: Any, argument: str, least: int = 1) -> int:
    if not least <= (size := checks.integer(value, argument)) < UNBOUNDED:
        raise ValueError(f"{argument}={size} must be from {least} to {UNBOUNDED - 1}")
    return size


def _zeros(rows: tuple[int, ...], channels: int, format: Format | None, dtype: np.dtype) -> KVArray:
    shape = (*rows, channels + -channels % ROW_MULTIPLE)
    if format is None:
        return jnp.zeros(shape, dtype)
    format = stored_format(format, shape[-1])
    packed = jax.tree.map(jnp.zeros_like, packed_types(SPECS[format], shape))
    return storage.wrap(packed, format, length=shape[-1], axis=-1, dtype=dtype)
