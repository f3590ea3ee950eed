"""This module has `KVCache`, the public face of the quantized KV cache."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.backends import registry
from jax_blockscale.formats import Format
from jax_blockscale.ops.attention import api
from jax_blockscale.ops.attention.attend import attend
from jax_blockscale.ops.kv_cache import paging
from jax_blockscale.ops.kv_cache.append import append
from jax_blockscale.ops.kv_cache.arrays import KVArrays, checked_size, empty_fields
from jax_blockscale.ops.kv_cache.conditioning import (
    KeyConditioning,
    conditioned_keys,
    conditioned_queries,
    for_storage,
    mean_of,
    uncentred,
)
from jax_blockscale.ops.kv_cache.encode import without_derivative
from jax_blockscale.precision import PrecisionLike
from jax_blockscale.problems.attention import AttentionOperands, KVArray
from jax_blockscale.problems.kv_pages import MAX_LENGTH
from jax_blockscale.problems.kv_store import KVStore


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache(KVArrays):
    """A `KVCache` holds the keys and values of a batch of sequences, in a block-scaled format.

    `create` makes one. It is a pytree and is never changed: its methods return another.

    >>> cache = KVCache.create(batch=1, capacity=8, kv_heads=1, head_dim=2, format="mxfp4")
    >>> cache = cache.append(jnp.zeros((1, 2, 1, 2)), jnp.array([[[[1.0, 2.0]], [[3.0, 6.0]]]]))
    >>> cache.attend(jnp.ones((1, 1, 1, 2)))
    Array([[[[2., 4.]]]], dtype=float32)
    """

    _children = ("lengths", "page_table", "_keys", "_values", "_held")
    _static = ("format", "capacity", "head_dim", "window", "num_pages", "value_dim", "latent")

    lengths: jax.Array  # [batch]: the tokens appended, whether or not they fitted
    page_table: jax.Array | None  # [batch, pages for the capacity]
    _keys: KVArray  # `KVStore` describes these three arrays
    _values: KVArray
    _held: jax.Array
    format: Format | None
    capacity: int
    head_dim: int
    window: int | None
    num_pages: int | None  # static, so that it shows when a tree operation has cut the pool
    value_dim: int
    latent: bool
    _conditioning: KeyConditioning | None = None  # with a copy for each sequence, so that all leaves index alike

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_dim: int,
        format: Format | str | None,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        value_dim: int | None = None,
        latent: bool = False,
        window: int | None = None,
        page_size: int | None = None,
        num_pages: int | None = None,
        conditioning: KeyConditioning | None = None,
    ) -> KVCache:
        """Returns an empty cache.

        Args:
            batch: the number of sequences.
            capacity: the most tokens that a sequence holds.
            kv_heads: the number of key and value heads.
            head_dim: the number of channels in a key.
            format: a `Format` or its name; None stores `dtype`.
            dtype: bfloat16, float16 or float32, for whatever is not quantized.
            value_dim: the number of channels in a value; by default, `head_dim`.
            latent: the values are the keys' first `value_dim` channels, as in `KVPool.create`.
            window: how many keys a query sees, its own included. The cache is then a ring, whose `capacity` must cover
                the window and one append.
            page_size: stores tokens in a pool of pages of this many, which `page_table` maps.
            num_pages: the size of the pool; by default, enough for every sequence. Each starts with an equal share,
                and -1 in the rest of its table.
            conditioning: makes the keys lose less in a 4-bit format.

        >>> KVCache.create(batch=2, capacity=64, kv_heads=4, head_dim=64, format="mxfp4").nbytes
        34816
        >>> KVCache.create(batch=2, capacity=8, kv_heads=1, head_dim=64, format="mxfp8", page_size=4).page_table
        Array([[0, 1],
               [2, 3]], dtype=int32)
        """
        options = {"window": window, "page_size": page_size, "num_pages": num_pages}
        batch, capacity = checked_size(batch, "batch", least=0), checked_size(capacity, "capacity")
        window, page_size, num_pages = (None if n is None else checked_size(n, name) for name, n in options.items())
        if window is not None and window > capacity:
            raise ValueError(f"window={window} needs a capacity of at least that, not {capacity}")
        if num_pages is not None and page_size is None:
            raise ValueError(f"num_pages={num_pages} needs a page_size")

        table = None
        if page_size is not None:
            columns = jnp.arange(-(-capacity // page_size), dtype=jnp.int32)[None]
            num_pages = num_pages or batch * columns.size
            share = min(num_pages // max(batch, 1), columns.size)
            table = jnp.where(columns < share, jnp.arange(batch, dtype=jnp.int32)[:, None] * share + columns, -1)
        pages = num_pages or batch, page_size or capacity
        fields = empty_fields(*pages, kv_heads, head_dim, format, dtype, value_dim, latent)
        return cls(
            lengths=jnp.zeros(batch, jnp.int32),
            page_table=table,
            _held=jnp.zeros((batch, 2), jnp.int32),
            capacity=capacity,
            window=window,
            num_pages=num_pages,
            _conditioning=for_storage(conditioning, (batch, kv_heads, head_dim), latent),
            **fields,
        )

    @property
    def page_size(self) -> int | None:
        """Returns the number of tokens in a page, or None if the cache is not paged."""
        return None if self.page_table is None else self._keys.shape[-2]

    def append(
        self,
        key: ArrayLike,
        value: ArrayLike | None,
        lengths: ArrayLike | None = None,
        *,
        implementation: str | None = None,
    ) -> KVCache:
        """Quantizes and adds `[batch, T, kv_heads, head_dim]` tokens: all T, or each sequence's first `lengths`.

        The append is in place where `jit` is given the cache as a donated argument. Tokens that do not fit, or that
        would overwrite another sequence's, are not stored, and their sequence attends to NaN until `replace` shortens
        it. `value` has `value_dim` channels, or is None if the cache is latent.

        >>> cache = KVCache.create(batch=2, capacity=8, kv_heads=1, head_dim=32, format="mxfp8")
        >>> tokens = jnp.ones((2, 3, 1, 32))
        >>> cache.append(tokens, tokens, lengths=[3, 1]).lengths
        Array([3, 1], dtype=int32)
        """
        batch = self._checked_batch()
        key, value = self._checked_tokens(key, value, batch, None)
        api.check_tokens(key, "key")
        if lengths is None and self.window is None and key.shape[1] > self.capacity:
            raise ValueError(
                f"{key.shape[1]} tokens cannot fit a capacity of {self.capacity}; create a larger cache, or if they "
                "are padded, give their lengths"
            )
        registry.check_known(implementation, "implementation")
        counts = api.checked_lengths(lengths, "lengths", batch)
        key, value = without_derivative("append", (conditioned_keys(self._conditioning, key), value))
        store = append(self._store(), key, value, counts, self.value_dim, implementation)
        return self._with(store.keys, store.values, lengths=store.lengths, _held=store.held)

    def attend(
        self,
        query: ArrayLike,
        *,
        query_lengths: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        logits_soft_cap: float | None = None,
        precision: PrecisionLike = None,
        implementation: str | None = None,
    ) -> jax.Array:
        """Computes causal attention for `[batch, T, heads, head_dim]` queries, which are the last tokens appended.

        With `query_lengths`, only that many of each sequence's first queries count, and the rest give zeros. The other
        arguments are those of `dot_product_attention`.

        >>> cache = KVCache.create(batch=1, capacity=8, kv_heads=1, head_dim=1, format=None)
        >>> cache = cache.append(jnp.zeros((1, 2, 1, 1)), jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1))
        >>> cache.attend(jnp.ones((1, 2, 1, 1))).ravel()  # the first query sees only the first value
        Array([2., 3.], dtype=float32)
        """
        query = checks.float_array(query, "query")
        api.check_query(query, self._checked_batch(), self.kv_heads, self.head_dim)
        registry.check_known(implementation, "implementation")
        query, factor = api.with_scale(query, scale)
        sinks, mean = api.checked_sinks(sinks, query.shape[2]), mean_of(self._conditioning)
        operands = AttentionOperands(
            conditioned_queries(self._conditioning, query, logits_soft_cap),
            self._keys,
            self._values,
            sinks=sinks if mean is None else None,
            query_lengths=api.checked_lengths(query_lengths, "query_lengths", len(query)),
            key_lengths=self.lengths,
            page_table=self.page_table,
            held=self._held,
        )
        options = self._options(factor, self.window, logits_soft_cap, self.capacity, precision, implementation)
        output = attend(operands, options)
        return (output if mean is None or sinks is None else uncentred(output, mean, query, factor, sinks)).out

    def replace(self, *, lengths: ArrayLike | None = None, page_table: ArrayLike | None = None) -> KVCache:
        """Returns the same storage with other lengths or pages: to reuse a slot, drop tokens, or share a prefix.

        A table entry that is not in the pool, such as -1, ends its sequence's room. So does a page that the sequence
        shares, unless it is the sequence with the most tokens in that page; see `copy_pages`.

        >>> cache = KVCache.create(batch=1, capacity=8, kv_heads=1, head_dim=1, format=None)
        >>> cache = cache.append(jnp.zeros((1, 2, 1, 1)), jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1))
        >>> cache.replace(lengths=[1]).attend(jnp.ones((1, 1, 1, 1))).ravel()  # the second token is dropped
        Array([2.], dtype=float32)
        """
        given, table = api.checked_lengths(lengths, "lengths", self._checked_batch()), self.page_table
        if page_table is not None:
            if self.page_table is None:
                raise ValueError("page_table needs a cache that was created with a page_size")
            if (table := checks.index_array(page_table, "page_table")).shape != self.page_table.shape:
                raise ValueError(f"page_table must have the shape {self.page_table.shape}, not {table.shape}")
        lengths = self.lengths if given is None else given.clip(0, MAX_LENGTH)
        held = paging.held_with(self._store(), lengths, table)
        return dataclasses.replace(self, lengths=lengths, page_table=table, _held=held)

    def copy_pages(self, sources: ArrayLike, targets: ArrayLike) -> KVCache:
        """Copies the pages `sources` over the pages `targets`, so that a fork has its own copy of a part-filled page.

        Both are page numbers, in one shape. A pair with a number outside the pool, such as -1, is skipped. All sources
        are read before any target is written, and the last pair that names a target wins. The lengths and the table
        stay as they are. The copy is in place where `jit` is given the cache as a donated argument.

        >>> cache = KVCache.create(batch=2, capacity=4, kv_heads=1, head_dim=1, format=None, page_size=4, num_pages=3)
        >>> cache = cache.append(jnp.ones((2, 1, 1, 1)), jnp.full((2, 1, 1, 1), 3.0), lengths=[1, 0])
        >>> cache.copy_pages([0], [1]).replace(lengths=[1, 1]).attend(jnp.ones((2, 1, 1, 1))).ravel()
        Array([3., 3.], dtype=float32)
        """
        self._checked_batch()
        if self.page_table is None:
            raise ValueError("copy_pages needs a cache that was created with a page_size")
        return self._with_copied_pages(sources, targets)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle, and fills in the fields that pickles of earlier versions lack."""
        vars(self).update({"num_pages": None, "value_dim": state["head_dim"], "latent": False} | state)
        if "num_pages" not in state and self.page_table is not None:
            vars(self)["num_pages"] = self._keys.shape[-4]

    def __repr__(self) -> str:
        sizes = "capacity", "head_dim", "value_dim", "latent", "window"
        return self._described(*sizes, "_batch", "kv_heads", "page_size", "nbytes")

    @property
    def _batch(self) -> int:
        return self.lengths.shape[-1]

    def _checked_batch(self) -> int:
        """Returns the number of sequences, having checked that no tree operation has damaged the leaves."""
        self._check_dtypes(self.lengths, self.page_table, self._held)
        pool = jax.tree.leaves(self._keys)[0]
        if self.page_table is not None and self.lengths.ndim <= 1 and (pool.ndim, len(pool)) != (4, self.num_pages):
            raise TypeError(
                f"the leaves of this paged cache were indexed by batch, which cut its pool of {self.num_pages} pages; "
                "reorder sequences with replace(lengths=cache.lengths[order], page_table=cache.page_table[order]), "
                "and fork them with copy_pages"
            )
        if self.lengths.ndim != 1:
            raise ValueError(f"this is a stack of caches, with lengths {self.lengths.shape}; use vmap or scan over it")
        return len(self.lengths)

    def _store(self) -> KVStore:
        arrays = self.lengths, self._held, self._keys, self._values, self.page_table
        return KVStore(*arrays, self.format, self.capacity, is_ring=self.window is not None)
