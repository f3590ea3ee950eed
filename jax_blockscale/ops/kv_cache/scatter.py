"""This module writes tokens into one leaf of a cache, in place if the cache is donated."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale import _compat

# The XLA of earlier versions widens all of a bfloat16 array to scatter into it on a CPU.
_WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11, 2)


def write_tokens(leaf: jax.Array, tokens: jax.Array, pages: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns a `[pages, heads, page size, ...]` leaf with `[B, T, heads, ...]` tokens at `[B, T]` pages and slots.

    A token whose page is past the leaf's last is left out.
    """
    if not (leaf.size and tokens.size):
        return leaf
    if leaf.dtype == jnp.bfloat16 and _WIDENS_BFLOAT16:
        operands = _compat.match_varying_axes(leaf, tokens, pages, slots)
        return lax.platform_dependent(*operands, cpu=_one_by_one, default=_scatter)
    return _scatter(leaf, tokens, pages, slots)


def _scatter(leaf: jax.Array, tokens: jax.Array, pages: jax.Array, slots: jax.Array) -> jax.Array:
    # Indexing the heads too spares XLA a transposed copy of the leaf.
    index = (pages[..., None], jnp.arange(leaf.shape[1])[None, None], slots[..., None])
    return leaf.at[index].set(tokens, mode="drop")


@jax.custom_batching.custom_vmap
def _one_by_one(leaf: jax.Array, tokens: jax.Array, pages: jax.Array, slots: jax.Array) -> jax.Array:
    """Writes bfloat16 tokens in a loop, which does not widen the leaf as a scatter would."""
    # As bfloat16, all of the tokens would be widened again in each iteration.
    bits = lax.bitcast_convert_type(lax.collapse(tokens, 0, 2), jnp.uint16)
    pages, slots = pages.ravel(), slots.ravel()
    is_skipped = pages >= len(leaf)
    order = jnp.argsort(is_skipped)

    def write(step: jax.Array, leaf: jax.Array) -> jax.Array:
        token, zero = order[step], jnp.zeros((), slots.dtype)
        update = lax.bitcast_convert_type(bits[token], leaf.dtype)[None, :, None]
        return lax.dynamic_update_slice(leaf, update, (pages[token].astype(slots.dtype), zero, slots[token], zero))

    return lax.fori_loop(0, jnp.sum(~is_skipped), write, leaf)


@_one_by_one.def_vmap
def _mapped(size: int, are_mapped: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
    """Scatters under `vmap` after all, since a mapped loop would copy the leaf in every iteration."""
    in_axes = tuple(0 if is_mapped else None for is_mapped in are_mapped)
    return jax.vmap(_scatter, in_axes, axis_size=size)(*operands), True
