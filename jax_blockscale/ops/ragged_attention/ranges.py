"""This module refuses those of a step's indices that are known, while tracing, to be out of range."""

from typing import Any

import jax
import numpy as np

from jax_blockscale.ops.kv_cache.pool import KVPool


def check_known(
    kv_lens: Any, page_indices: Any, cu_q_lens: Any, tokens: int, pages: int, pool: KVPool, window: int | None
) -> None:
    """Raises `ValueError` if a sequence is sure not to be valid. `page_indices` has so many `pages` for each."""
    lengths, table, starts = map(_known, (kv_lens, page_indices, cu_q_lens))
    if starts is not None and (wrong := (np.diff(starts, prepend=0) < 0) | (starts > tokens)).any():
        i = wrong.argmax()
        raise ValueError(
            f"cu_q_lens must ascend from 0 to at most the {tokens} tokens, but cu_q_lens[{i}] is {starts[i]}"
        )
    if lengths is None or not lengths.size:
        return

    counts = np.zeros_like(lengths) if starts is None else np.diff(starts)
    is_active, columns = (counts > 0) | (starts is None), np.arange(pages)
    capacity = pages * pool.page_size
    if (wrong := is_active & ((lengths < counts) | (lengths > capacity))).any():
        i = wrong.argmax()
        raise ValueError(
            f"kv_lens[{i}] is {lengths[i]}, but must be from {counts[i]} to {capacity}: it counts the new tokens too, "
            f"and page_indices has {pages} pages of {pool.page_size} for each sequence"
        )
    if table is None or starts is None:
        return

    firsts = np.zeros_like(lengths) if window is None else lengths - counts - (window - 1)
    is_needed = (columns >= firsts[:, None] // pool.page_size) & (columns * pool.page_size < lengths[:, None])
    if (wrong := is_active[:, None] & is_needed & ((table < 0) | (table >= pool.num_pages))).any():
        i, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"page_indices[{i}, {column}] is {table[i, column]}, but sequence {i} needs that page, and the pool's "
            f"pages are 0 to {pool.num_pages - 1}"
        )


def _known(indices: Any) -> np.ndarray | None:
    """Returns the indices as int64, or None if they are traced, or if part of them is in another process."""
    for leaf in jax.tree.leaves(indices):
        if isinstance(leaf, jax.core.Tracer):
            return None
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return None
    return np.asarray(indices).astype(np.int64)
