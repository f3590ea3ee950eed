"""This module calls the handler of cc/cpu/ffi/write_tokens.cc, which writes into a bfloat16 cache in place."""

import jax
import jax.numpy as jnp

from jax_blockscale.backends import native


def write_tokens(leaf: jax.Array, tokens: jax.Array, pages: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns a `[pages, heads, page size, H]` leaf with `[B, T, heads, H]` tokens at `[B, T]` pages and slots."""
    call = jax.ffi.ffi_call(native.CPU_WRITE_TOKENS, leaf, input_output_aliases={0: 0})
    return call(leaf, tokens, pages.astype(jnp.int32), slots.astype(jnp.int32))
