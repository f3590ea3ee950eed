"""This module appends tokens to a KV cache, on any GPU.

A few tokens take one kernel, which also updates the lengths. For a prompt, XLA works out the lengths and the slots.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_blockscale.backends.gpu.attention import row_writers
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters, Pdl
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.problems.attention import locate
from jax_blockscale.problems.kv_pages import MAX_LENGTH
from jax_blockscale.problems.kv_store import KVStore

_THREADS = 256
# Attention follows an append. Up to this many heads in a batch, it starts early and prefetches. For more it must find
# the SMs idle, or they keep a matmul's carve-out, whose L1 is too small for its loads in flight.
FEW_HEADS = 32
_MOST_PASSES = 8  # the most passes of one CTA over a sequence's tokens, past which they count as a prompt


def unsupported_reason(store: KVStore, key: jax.Array) -> str | None:
    """Returns why no kernel can take this append, or None if one can."""
    if (width := max(map(row_writers.width, (store.keys, store.values)))) > row_writers.MAX_WIDTH:
        return f"the append kernels take heads of up to {row_writers.MAX_WIDTH}, not {width}"
    if (rows := max(math.prod(x.shape[:-1]) for x in (key, store.keys))) > MAX_SIZE:
        return f"the append kernels take up to {MAX_SIZE} heads of tokens, not {rows}"
    return None


def run(
    launch: Callable[[Kernel], Sequence[jax.Array]],
    store: KVStore,
    key: jax.Array,
    value: jax.Array,
    counts: jax.Array | None,
    gain: jax.Array | None = None,
) -> KVStore:
    """Returns the store with each sequence's first `counts` tokens added in place. A `gain` conditions the keys."""
    _, tokens, heads, _ = key.shape
    if tokens * heads * row_writers.lanes(store.keys, store.values) <= _MOST_PASSES * _THREADS:
        results = launch(_few_tokens_kernel(store, key, value, counts, gain))
        return jax.tree.unflatten(jax.tree.structure(store), (*results, *jax.tree.leaves(store.page_table)))

    advanced, (pages, _, page_size, _) = store.after_append(tokens, counts), store.keys.shape
    slots, is_stored = advanced.slots_since(store.lengths, tokens)
    page, slot = locate(store.page_table, slots, pages, page_size)
    targets = jnp.where(is_stored & (page >= 0) & (page < pages), page * heads * page_size + slot, -1).astype(jnp.int32)
    results = launch(_prompt_kernel(store, key, value, targets, gain))
    keys, values = jax.tree.unflatten(jax.tree.structure((store.keys, store.values)), results)
    return dataclasses.replace(advanced, keys=keys, values=values)


def _prompt_kernel(
    store: KVStore, key: jax.Array, value: jax.Array, targets: jax.Array, gain: jax.Array | None
) -> Kernel:
    """Returns the kernel whose results are the leaves of the keys and the values, updated in place."""
    parameters, (_, heads, page_size, _) = Parameters(), store.keys.shape
    lanes = row_writers.lanes(store.keys, store.values)
    arguments = [
        parameters.operand(targets),
        parameters.integer(targets.size),
        str(heads),
        parameters.integer(page_size),
        row_writers.new_rows(parameters, "keys", lanes, store.keys, key, gain=gain),
        row_writers.new_rows(parameters, "values", lanes, store.values, value),
    ]
    body = f"store_tokens<{lanes}, {_THREADS}>({', '.join(arguments)});"
    blocks = ceil_div(targets.size * heads * lanes, _THREADS)
    return Kernel("jbs_store_tokens", ["common/attention/row_writers.cuh"], body, blocks, _THREADS, parameters)


def _few_tokens_kernel(
    store: KVStore, key: jax.Array, value: jax.Array, counts: jax.Array | None, gain: jax.Array | None
) -> Kernel:
    """Returns the kernel whose results are the store's leaves, all but the page table, updated in place."""
    parameters, (batch, tokens, heads, _) = Parameters(), key.shape
    lanes = row_writers.lanes(store.keys, store.values)
    state = f"CacheState{{{', '.join((*parameters.updated(store.lengths), *parameters.updated(store.held)))}}}"
    arguments = [
        state,
        row_writers.new_rows(parameters, "keys", lanes, store.keys, key, gain=gain),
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
    pdl = Pdl.TRIGGERS_FIRST if batch * heads <= FEW_HEADS else Pdl.WAITS_FIRST
    arguments += sizes, parameters.is_complete(store.page_table, counts), "[] { pdl_wait(); pdl_launch_dependents(); }"
    trigger = "pdl_launch_dependents();\n  " if pdl is Pdl.TRIGGERS_FIRST else ""
    body = f"{trigger}append<{lanes}, {_THREADS}>({', '.join(arguments)});"
    return Kernel("jbs_append", ["common/attention/append.cuh"], body, batch, _THREADS, parameters, pdl=pdl)
