"""This module lets a block of queries skip the keys before and after those that it sees.

XLA needs static shapes, so the block is compiled for a few widths, and runs the narrowest that holds its visible keys.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, key_count

Take = Callable[[jax.Array, int], jax.Array]  # `take(x, axis)` returns the block's range of an axis of keys

_EIGHTHS = (1, 2, 4, 6)  # the widths below that of all the keys
_LEAST_WIDTH = 512  # a narrower range saves less time than compiling it takes


def widths(operands: AttentionOperands, options: AttentionOptions, queries: int) -> list[int]:
    """Returns the widths for a block of so many queries, in ascending order. The last holds any block's keys."""
    keys, window = key_count(operands, options), max(options.window_left + options.window_right + queries, 1)
    if options.is_fp8:  # it rounds probabilities by tiles that are counted from the first key
        return [keys]
    if window < keys and not options.is_cache:  # a cache's sequences each have their window in another place
        return [window]
    masks = operands.mask, operands.key_segments, operands.query_lengths, operands.key_lengths
    hides_keys = any(x is not None for x in masks) or min(options.window_left, options.window_right) < keys
    return [*(keys * n // 8 for n in _EIGHTHS if hides_keys and keys * n // 8 >= _LEAST_WIDTH), keys]


def on_narrowest(
    function: Callable[[Take], AttentionOutput], visible: jax.Array, widths: Sequence[int]
) -> AttentionOutput:
    """Calls `function` on the narrowest range that has every key which is `visible`, along that array's last axis."""
    keys = visible.shape[-1]
    if widths[0] == keys:
        return function(lambda x, _: x)
    is_seen, positions = visible.reshape(-1, keys).any(axis=0), jnp.arange(keys)
    first, end = jnp.where(is_seen, positions, keys).min(), jnp.where(is_seen, positions + 1, 0).max()

    def of_width(width: int) -> AttentionOutput:
        start = jnp.minimum(first, keys - width)
        return function(lambda x, axis: lax.dynamic_slice_in_dim(x, start, width, axis) if x.shape[axis] > 1 else x)

    # Without the checkpoints, a gradient would fill the residuals of the branches that do not run with zeros.
    branches = [jax.checkpoint(functools.partial(of_width, width)) for width in widths]
    output: AttentionOutput = lax.switch((end - first > jnp.array(widths)).sum(), branches)
    return output
