"""This module has `KVPool`, the pages that `ragged_paged_attention` stores into and attends to."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale.formats import Format
from jax_blockscale.ops.kv_cache.arrays import KVArrays, checked_size, empty_fields
from jax_blockscale.ops.kv_cache.conditioning import KeyConditioning, for_storage
from jax_blockscale.problems.attention import KVArray


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class KVPool(KVArrays):
    """A `KVPool` is pages of keys and values in a block-scaled format, for `ragged_paged_attention`.

    It knows no sequences: its caller decides which pages each has. `create` makes one. It is a pytree and is never
    changed: calls return another, in the same memory where `jit` is given the pool as a donated argument.

    >>> KVPool.create(num_pages=8, page_size=16, kv_heads=2, head_dim=64, format="mxfp4")
    KVPool(mxfp4, num_pages=8, page_size=16, kv_heads=2, head_dim=64, nbytes=17408)
    """

    _children = ("_keys", "_values")
    _static = ("format", "head_dim", "value_dim", "latent")

    _keys: KVArray
    _values: KVArray
    format: Format | None
    head_dim: int
    value_dim: int
    latent: bool
    _conditioning: KeyConditioning | None = None

    @classmethod
    def create(
        cls,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        format: Format | str | None,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        value_dim: int | None = None,
        latent: bool = False,
        conditioning: KeyConditioning | None = None,
    ) -> KVPool:
        """Returns a pool of zeros.

        Args:
            num_pages: the number of pages.
            page_size: the number of tokens in a page.
            kv_heads: the number of key and value heads.
            head_dim: the number of channels in a key.
            format: a `Format` or its name; None stores `dtype`.
            dtype: bfloat16, float16 or float32, for whatever is not quantized.
            value_dim: the number of channels in a value; by default, `head_dim`.
            latent: the values are the keys' first `value_dim` channels, which are stored once (MLA). The other
                channels, which carry RoPE, stay in `dtype`.
            conditioning: makes the keys lose less in a 4-bit format.

        >>> KVPool.create(1, 1, 1, 576, "mxfp4", value_dim=512, latent=True).nbytes  # 512 * (1/2 + 1/32) + 64 * 2
        400
        """
        sizes = checked_size(num_pages, "num_pages"), checked_size(page_size, "page_size")
        fields = empty_fields(*sizes, kv_heads, head_dim, format, dtype, value_dim, latent)
        return cls(**fields, _conditioning=for_storage(conditioning, (kv_heads, head_dim), latent))

    @property
    def num_pages(self) -> int:
        """Returns the number of pages."""
        return self._keys.shape[-4]

    @property
    def page_size(self) -> int:
        """Returns the number of tokens in a page."""
        return self._keys.shape[-2]

    def copy_pages(self, sources: ArrayLike, targets: ArrayLike) -> KVPool:
        """Copies the pages `sources` over the pages `targets`, so that a fork has its own copy of a part-filled page.

        Both are page numbers, in one shape. A pair with a number outside the pool, such as -1, is skipped. All sources
        are read before any target is written, and the last pair that names a target wins.

        >>> import jax_blockscale as jbs
        >>> x, pool = jnp.ones((1, 1, 1)), KVPool.create(2, 4, 1, 1, None)
        >>> _, pool = jbs.ragged_paged_attention(x, x, 3 * x, pool, [1], [[0]], [0, 1])
        >>> out, _ = jbs.ragged_paged_attention(x, x, 5 * x, pool.copy_pages([0], [1]), [2], [[1]], [0, 1])
        >>> out.ravel()
        Array([4.], dtype=float32)
        """
        self._check()
        return self._with_copied_pages(sources, targets)

    def __repr__(self) -> str:
        return self._described("num_pages", "page_size", "kv_heads", "head_dim", "value_dim", "latent", "nbytes")

    def _check(self) -> None:
        """Raises if a tree operation has cast, stacked or indexed the leaves."""
        self._check_dtypes()
        if self._keys.ndim != 4:
            raise ValueError(
                f"a pool's leaves have 4 axes, but this one's have {self._keys.ndim}; if it is a stack of pools, use "
                "vmap or scan over it"
            )
