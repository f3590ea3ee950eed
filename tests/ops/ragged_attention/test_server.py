"""Runs thousands of random steps of a server, and checks each against a plain model of each sequence.

The model knows no pages: it is every key and value that a sequence has been given.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import host_normal
from support.oracles.attention_oracle import precision
from support.oracles.ragged_oracle import as_stored, causal
from support.serving import GARBAGE, filled_with_nan, skip_without_kernel

SLOTS, TOKENS, HEADS, DRAFTS, CAPACITY = 4, 32, 2, 6, 96
SUPPLY = 4096  # tokens that are made, and rounded for the model, at once


class Server:
    """A `Server` hands out pages, and copies one that is shared before a sequence writes to it."""

    def __init__(self, rng, pool):
        self.rng, self.page_size, self.num_pages = rng, pool.page_size, pool.num_pages
        self.pages, self.lengths = [[] for _ in range(SLOTS)], np.zeros(SLOTS, np.int32)

    def fork(self, source, target):
        self.pages[target], self.lengths[target] = [*self.pages[source]], self.lengths[source]

    def truncate(self, slot, length):
        self.pages[slot], self.lengths[slot] = self.pages[slot][: -(-length // self.page_size)], length

    def grow(self, counts):
        """Makes room for new tokens, and returns the pages to copy and the step's indices."""
        free = [*self.rng.permutation(sorted({*range(self.num_pages)}.difference(*self.pages)))]
        copies, table = np.full((2, SLOTS), -1, np.int32), self.rng.choice(GARBAGE, (SLOTS, CAPACITY // self.page_size))
        for slot, pages in enumerate(self.pages):
            is_part_filled = counts[slot] and self.lengths[slot] % self.page_size
            if is_part_filled and sum(pages[-1] in others for others in self.pages) > 1:
                copies[:, slot] = pages[-1], free.pop()
                pages[-1] = copies[1, slot]
            self.lengths[slot] += counts[slot]
            pages += [free.pop() for _ in range(len(pages), -(-self.lengths[slot] // self.page_size))]
            table[slot, : len(pages)] = pages
        return copies, (self.lengths.copy(), table, np.cumsum([0, *counts], dtype=np.int32))


def random_tree(rng, size):
    """Returns the mask of a tree of drafts, in which each sees itself and its ancestors."""
    mask = np.eye(size, DRAFTS, dtype=bool)
    for node in range(1, size):
        mask[node] |= mask[rng.integers(node)]
    return mask


def plan(rng, server, histories):
    """Admits, forks and frees sequences, and returns each one's number of new tokens and its tree of drafts, if any."""
    counts, trees = np.zeros(SLOTS, np.int32), {}
    for slot in rng.permutation(SLOTS):
        if len(histories[slot]) > CAPACITY - TOKENS or rng.random() < 0.03:
            server.truncate(slot, 0)
            histories[slot] = []
        if not histories[slot] and rng.random() < 0.5:
            source = rng.integers(SLOTS)
            server.fork(source, slot)
            histories[slot] = [*histories[source]]
        kind = (
            rng.choice(["idle", "decode", "drafts", "prompt"], p=[0.1, 0.6, 0.2, 0.1]) if histories[slot] else "prompt"
        )
        wanted = {"idle": 0, "decode": 1, "drafts": rng.integers(2, DRAFTS + 1), "prompt": rng.integers(TOKENS + 1)}[
            kind
        ]
        counts[slot] = min(wanted, TOKENS - counts.sum(), CAPACITY - len(histories[slot]))
        if kind == "drafts" and counts[slot]:
            trees[slot] = random_tree(rng, counts[slot])
    return counts, trees


def step(pool, copies, tokens, indices, mask, **options):
    return jbs.ragged_paged_attention(*tokens, pool.copy_pages(*copies), *indices, mask=mask, **options)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("format", "page_size", "sizes", "window"),
    [
        ("mxfp4", 4, {}, None),
        pytest.param(None, 16, {"value_dim": 24}, 20, marks=pytest.mark.thorough),
        pytest.param("nvfp4", 3, {"value_dim": 16, "latent": True}, None, marks=pytest.mark.thorough),
    ],
)
def test_random_steps(rng, implementation, format, page_size, sizes, window):
    skip_without_kernel(implementation, 32, "latent" in sizes)
    pool = filled_with_nan(jbs.KVPool.create(SLOTS * (CAPACITY // page_size + 1), page_size, 1, 32, format, **sizes))
    query, key = (host_normal(rng, SUPPLY, heads, 32, dtype=jnp.bfloat16) for heads in (HEADS, 1))
    value = None if pool.latent else host_normal(rng, SUPPLY, 1, pool.value_dim, dtype=jnp.bfloat16)
    keys, values = as_stored(pool, key, value)
    run = jax.jit(functools.partial(step, window=window, implementation=implementation), donate_argnums=0)

    server, histories, copied, rejected = Server(rng, pool), [[] for _ in range(SLOTS)], 0, 0
    for _ in range(2000):
        counts, trees = plan(rng, server, histories)
        copies, indices = server.grow(counts)
        ids, starts, mask = rng.integers(SUPPLY, size=TOKENS), indices[2], np.ones((TOKENS, DRAFTS), bool)
        for slot, tree in trees.items():
            mask[starts[slot] : starts[slot + 1]] = tree
        out, pool = run(pool, copies, [x if x is None else x[ids] for x in (query, key, value)], indices, mask)

        out = np.asarray(out)
        assert not out[starts[-1] :].any()
        for slot in np.flatnonzero(counts):
            rows, history = slice(starts[slot], starts[slot + 1]), histories[slot]
            history += [*ids[rows]]
            expected = causal(query[ids[rows]], keys[history], values[history], window, trees.get(slot))
            expected.check(out[None, rows], precision(implementation))
        for slot, tree in trees.items():
            del histories[slot][len(histories[slot]) - rng.integers(len(tree)) :]
            server.truncate(slot, len(histories[slot]))
        copied, rejected = copied + (copies[0] >= 0).sum(), rejected + (indices[0] - server.lengths).sum()
    assert min(copied, rejected) > 100
