"""Runs steps of `ragged_paged_attention` by one compiled program, and checks each against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import host_normal
from support.oracles.attention_oracle import precision
from support.oracles.ragged_oracle import Pages, as_stored

GARBAGE = np.int32([-1, -(2**31), 2**31 - 1, 10**6, 0])  # page numbers where none is needed

# Each has a format, a page size, a head size and options.
SETUPS = {
    "plain": (None, 16, 64, {}),
    "drafts": ("mxfp8", 64, 128, {"has_sinks": True, "drafts": 8}),
    "window": ("nvfp4", 3, 40, {"window": 300, "logits_soft_cap": 3.0, "scale": 0.2}),
    "narrow window": ("mxfp4", 1, 64, {"window": 5, "drafts": 150}),
    "shared scales": ("fp8_128x128", 128, 128, {"dtype": jnp.float16}),
}


def pool_of(format, page_size=16, kv_heads=2, head_dim=64, **options):
    """Returns a pool with room for what `Served.serve` stores, and some pages to spare."""
    return jbs.KVPool.create(1600 // page_size + 8, page_size, kv_heads, head_dim, format, **options)


def skip_without_kernel(implementation, head_dim, latent=False):
    if implementation == "gfx950" and (head_dim > 256 or latent):
        pytest.skip("gfx950 has no kernel for wide heads or latent keys")


def filled_with_nan(pool):
    """Returns a pool or a cache with NaN in every slot."""

    def spoiled(leaf):
        if leaf.dtype == jnp.int32:
            return leaf
        return jnp.asarray(np.full(leaf.shape, 0xFF if leaf.dtype == jnp.uint8 else np.nan, leaf.dtype))

    return jax.tree.map(spoiled, pool)


@functools.cache
def compiled_step(implementation, **options):
    """Returns the jitted step. Tests with the same options and shapes share its program."""
    step = functools.partial(jbs.ragged_paged_attention, implementation=implementation, return_residual=True, **options)
    return jax.jit(step, donate_argnums=3)


class Served:
    """A `Served` has a pool that starts as NaN, its model, and sequences whose pages are handed out at random.

    Each step has `tokens` rows and `sequences` sequences of up to `capacity` tokens. `drafts` is the columns of a
    random mask. The other `options` are static ones of the step.
    """

    def __init__(
        self,
        rng,
        implementation,
        pool,
        *,
        heads=4,
        tokens=200,
        sequences=6,
        capacity=1400,
        dtype=jnp.bfloat16,
        has_sinks=False,
        drafts=0,
        **options,
    ):
        self.rng, self.implementation, self.options = rng, implementation, options
        self.heads, self.tokens, self.dtype, self.drafts = heads, tokens, dtype, drafts
        self.sinks = host_normal(rng, heads) if has_sinks else None
        self.pool = filled_with_nan(pool)
        self.model, self.free = Pages(self.pool), [*rng.permutation(pool.num_pages)]
        self.lengths = np.zeros(sequences, np.int32)
        self.table = rng.choice(GARBAGE, (sequences, -(-capacity // pool.page_size)))

    @classmethod
    def of(cls, rng, implementation, name):
        """Returns one of the `SETUPS`. All tests of one setup share a compiled program."""
        format, page_size, head_dim, options = SETUPS[name]
        return cls(rng, implementation, pool_of(format, page_size, head_dim=head_dim), **options)

    def new_tokens(self):
        """Returns a random query, key and value."""
        pool, random = self.pool, functools.partial(host_normal, self.rng, self.tokens, dtype=self.dtype)
        value = None if pool.latent else random(pool.kv_heads, pool.value_dim)
        return random(self.heads, pool.head_dim), random(pool.kv_heads, pool.head_dim), value

    def grow(self, counts):
        """Gives the sequences room for so many new tokens, and returns the step's three arrays of indices."""
        size, window = self.pool.page_size, self.options.get("window")
        for own, length, count in zip(self.table, self.lengths, counts, strict=True):
            for column in range(-(-length // size), -(-(length + count) // size)):
                own[column] = self.free.pop()
            own[: max(length - (window or length + 1) + 1, 0) // size] = self.rng.choice(GARBAGE)
        self.lengths += counts
        return self.lengths.copy(), self.table.copy(), np.cumsum([0, *counts], dtype=np.int32)

    def random_mask(self):
        return self.rng.random((self.tokens, self.drafts)) < 0.6 if self.drafts else None

    def call(self, tokens, indices, mask):
        """Runs a step on the pool alone, and returns its result and its residual."""
        step = compiled_step(self.implementation, **self.options)
        (out, residual), self.pool = step(*tokens, self.pool, *indices, sinks=self.sinks, mask=mask)
        assert (out.shape, out.dtype) == ((self.tokens, self.heads, self.pool.value_dim), self.dtype)
        return out, residual

    def run(self, tokens, indices):
        """Runs a step on any tokens and indices, checks its result, and returns the exact `Step`."""
        (query, key, value), mask = tokens, self.random_mask()
        stored = as_stored(self.pool, key, value)
        expected = self.model.step(query, *stored, *indices, sinks=self.sinks, mask=mask, **self.options)
        expected.check(*self.call(tokens, indices, mask), precision(self.implementation, self.dtype))
        return expected

    def step(self, counts):
        """Runs and checks a step in which each sequence takes so many random tokens."""
        expected = self.run(self.new_tokens(), self.grow(counts))
        assert not expected.is_nan.any()
        assert all(result is not None for _, result in expected.sequences)

    def serve(self):
        """Runs steps that mix one, a few and many new tokens with none, up to a context of more than 1,024."""
        for counts in MIXES:
            self.step(counts)
        self.model.check(self.pool)


# These suit the default sizes of `Served`, and take about 1,500 slots before any are lost to part-filled pages.
MIXES = [
    [0, 150, 1, 0, 33, 7],
    [3, 180, 1, 0, 16, 0],
    *[[0, 200, 0, 0, 0, 0]] * 3,
    [1, 129, 2, 65, 0, 1],
    [1, 1, 1, 1, 1, 1],
    [0, 0, 0, 0, 0, 0],
    [140, 5, 17, 1, 0, 8],
    [2, 140, 0, 4, 1, 1],
]
