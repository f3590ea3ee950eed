"""This module stores a step's new tokens where no kernel of the step does."""

import jax

from jax_blockscale.formats import Format
from jax_blockscale.ops.kv_cache.encode import Places, as_rows, with_tokens
from jax_blockscale.problems.attention import AttentionOptions
from jax_blockscale.problems.ragged_step import RaggedStep, Sequences
from jax_blockscale.sharding import types


def stored(step: RaggedStep, options: AttentionOptions, format: Format | None) -> RaggedStep:
    """Returns the step with its new tokens in the pool, and with no `key` or `value`. The heads may be sharded."""
    if step.key is None:
        return step
    lengths, table, starts = map(types.gathered, (step.key_lengths, step.page_table, step.query_starts))
    whole = step._replace(key_lengths=lengths, page_table=table, query_starts=starts)
    sequences, positions, is_stored = Sequences.of(whole, options).by_row()
    columns, slots = divmod(positions, step.keys.shape[2])
    # Each token is written as a sequence of its own, whose table has one page.
    places = Places(slots[:, None], is_stored[:, None], table[sequences, columns][:, None])
    arrays = step.keys, step.values
    tokens = jax.tree.map(lambda x: x[:, None], as_rows(arrays, step.key, step.value, options.value_size))
    keys, values = with_tokens(arrays, tokens, places, format, options.implementation)
    return step._replace(key=None, value=None, keys=keys, values=values)
