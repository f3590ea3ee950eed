"""This module plans and writes the kernel that appends a few tokens to a KV cache, on any GPU."""

import jax

from jax_blockscale.backends.gpu.attention import row_writers
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.problems.kv_pages import MAX_LENGTH
from jax_blockscale.problems.kv_store import KVStore

_THREADS = 256
_MOST_PASSES = 8  # one CTA takes a whole sequence, so a prompt is quicker by way of XLA


def suits(store: KVStore, key: jax.Array) -> bool:
    """Returns whether the kernel should take this append: a head must fit in a warp, and the tokens must be few."""
    lanes, width = row_writers.lanes(store.keys, store.values), max(map(row_writers.width, (store.keys, store.values)))
    return width <= row_writers.MAX_WIDTH and 0 < key.shape[1] * key.shape[2] * lanes <= _MOST_PASSES * _THREADS


def kernel(store: KVStore, key: jax.Array, value: jax.Array, counts: jax.Array | None) -> Kernel:
    """Returns the kernel whose results are the store's leaves, all but the page table, updated in place."""
    parameters, (batch, tokens, heads, _) = Parameters(), key.shape
    lanes = row_writers.lanes(store.keys, store.values)
    state = f"CacheState{{{', '.join((*parameters.updated(store.lengths), *parameters.updated(store.held)))}}}"
    arguments = [
        state,
        row_writers.new_rows(parameters, "keys", lanes, store.keys, key),
        row_writers.new_rows(parameters, "values", lanes, store.values, value),
        *map(parameters.operand, (store.page_table, counts)),
    ]
    pages, _, page_size, _ = store.keys.shape
    sizes = parameters.struct(
        "AppendSizes",
        tokens=tokens,
        heads=heads,
        capacity=store.capacity,
        room=MAX_LENGTH - 1 if store.is_ring else store.capacity,
        max_length=MAX_LENGTH,
        pages=pages,
        page_size=page_size,
        table_columns=0 if store.page_table is None else store.page_table.shape[1],
    )
    body = f"append<{lanes}, {_THREADS}>({', '.join(arguments)}, {sizes});"
    return Kernel("jbs_append", ["common/attention/append.cuh"], body, batch, _THREADS, parameters)
