"""This module writes tokens into one leaf of a cache, in place if the cache is donated."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale import _compat
from jax_blockscale.backends.cpu import write_tokens as cpu

# The XLA of earlier versions widens all of a bfloat16 array to update any part of it on a CPU.
_WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11, 2)


def write_tokens(leaf: jax.Array, tokens: jax.Array, pages: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns a `[pages, heads, page size, ...]` leaf with `[B, T, heads, ...]` tokens at `[B, T]` pages and slots.

    A token whose page is past the leaf's last is left out.
    """
    if not (leaf.size and tokens.size):
        return leaf
    if leaf.dtype == jnp.bfloat16 and _WIDENS_BFLOAT16:
        operands = _compat.match_varying_axes(leaf, tokens, pages, slots)
        return lax.platform_dependent(*operands, cpu=_on_cpu, default=_scatter)
    return _scatter(leaf, tokens, pages, slots)


def _scatter(leaf: jax.Array, tokens: jax.Array, pages: jax.Array, slots: jax.Array) -> jax.Array:
    # Indexing the heads too spares XLA a transposed copy of the leaf.
    index = (pages[..., None], jnp.arange(leaf.shape[1])[None, None], slots[..., None])
    return leaf.at[index].set(tokens, mode="drop")


_on_cpu = jax.custom_batching.custom_vmap(cpu.write_tokens)


@_on_cpu.def_vmap
def _mapped(size: int, are_mapped: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
    """Scatters under `vmap` after all, since the handler takes one leaf."""
    in_axes = tuple(0 if is_mapped else None for is_mapped in are_mapped)
    return jax.vmap(_scatter, in_axes, axis_size=size)(*operands), True
