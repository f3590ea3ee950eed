"""Plans and writes the kernel that appends a few tokens to a cache, which runs on any NVIDIA GPU."""

import jax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.formats import SPECS
from jax_blockscale.problems.attention import Rows
from jax_blockscale.problems.kv_pages import LONGEST
from jax_blockscale.problems.kv_store import Store

_RUN, _THREADS, _WARP = 8, 256, 32
_MOST_PASSES = 8  # one block takes a whole sequence, so a prompt is quicker by way of XLA


def width(rows: Rows) -> int:
    """The codes that a token's head takes."""
    return SPECS[rows.format].capacity(rows.shape[-1]) if isinstance(rows, QuantizedArray) else rows.shape[-1]


def suits(store: Store, key: jax.Array) -> bool:
    lanes = _lanes(store)
    return lanes <= _WARP and 0 < key.shape[1] * key.shape[2] * lanes <= _MOST_PASSES * _THREADS


def kernel(store: Store, key: jax.Array, value: jax.Array, counts: jax.Array | None) -> Kernel:
    """Returns the kernel whose results are the store's leaves, all but the page table, updated in place."""
    parameters, (batch, tokens, heads, size) = Parameters(), key.shape

    def updated(rows: Rows) -> str:
        pointers = ", ".join(parameters.updated(leaf)[1] for leaf in jax.tree.leaves(rows))
        if not isinstance(rows, QuantizedArray):
            return f"PlainHeads<{size}, {rows.dtype.name}>{{{pointers}}}"
        return f"QuantizedHeads<{size}, {cpp.default_quantizing(SPECS[rows.format])}>{{{pointers}}}"

    ledger = f"Ledger{{{', '.join((*parameters.updated(store.lengths), *parameters.updated(store.held)))}}}"
    arguments = [
        ledger,
        updated(store.keys),
        updated(store.values),
        *map(parameters.operand, (store.page_table, key, value, counts)),
    ]
    pages, _, page_size, _ = store.keys.shape
    sizes = parameters.struct(
        "Appending",
        tokens=tokens,
        heads=heads,
        capacity=store.capacity,
        room=LONGEST - 1 if store.is_ring else store.capacity,
        longest=LONGEST,
        pages=pages,
        page_size=page_size,
        table_columns=0 if store.page_table is None else store.page_table.shape[1],
    )
    body = f"append<{_lanes(store)}, {_THREADS}>({', '.join(arguments)}, {sizes});"
    return Kernel("jbs_append", ["common/attention/append.cuh"], body, batch, _THREADS, parameters)


def _lanes(store: Store) -> int:
    """For each head of a token: a power of two."""
    return 1 << (width(store.keys) // _RUN - 1).bit_length()
