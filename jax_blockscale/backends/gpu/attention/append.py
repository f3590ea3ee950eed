"""This module plans and writes the kernel that appends a few tokens to a KV cache, on any GPU."""

import jax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.formats import SPECS
from jax_blockscale.problems.attention import KVArray
from jax_blockscale.problems.kv_pages import MAX_LENGTH
from jax_blockscale.problems.kv_store import KVStore

_RUN, _THREADS, _WARP = 8, 256, 32
_MOST_PASSES = 8  # one CTA takes a whole sequence, so a prompt is quicker by way of XLA


def width(kv: KVArray) -> int:
    """Returns the number of codes that one head of a token takes."""
    return SPECS[kv.format].capacity(kv.shape[-1]) if isinstance(kv, QuantizedArray) else kv.shape[-1]


def suits(store: KVStore, key: jax.Array) -> bool:
    """Returns whether the kernel should take this append: a head must fit in a warp, and the tokens must be few."""
    lanes = _lanes(store)
    return lanes <= _WARP and 0 < key.shape[1] * key.shape[2] * lanes <= _MOST_PASSES * _THREADS


def kernel(store: KVStore, key: jax.Array, value: jax.Array, counts: jax.Array | None) -> Kernel:
    """Returns the kernel whose results are the store's leaves, all but the page table, updated in place."""
    parameters, (batch, tokens, heads, size) = Parameters(), key.shape

    def updated(kv: KVArray) -> str:
        pointers = ", ".join(parameters.updated(leaf)[1] for leaf in jax.tree.leaves(kv))
        if not isinstance(kv, QuantizedArray):
            return f"PlainWriter<{size}, {kv.dtype.name}>{{{pointers}}}"
        return f"QuantizedWriter<{size}, {cpp.default_quantizing(SPECS[kv.format])}>{{{pointers}}}"

    state = f"CacheState{{{', '.join((*parameters.updated(store.lengths), *parameters.updated(store.held)))}}}"
    arguments = [
        state,
        updated(store.keys),
        updated(store.values),
        *map(parameters.operand, (store.page_table, key, value, counts)),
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
    body = f"append<{_lanes(store)}, {_THREADS}>({', '.join(arguments)}, {sizes});"
    return Kernel("jbs_append", ["common/attention/append.cuh"], body, batch, _THREADS, parameters)


def _lanes(store: KVStore) -> int:
    """Returns the number of lanes that share one head of a token, which is a power of two."""
    return 1 << (width(store.keys) // _RUN - 1).bit_length()
