"""Checks the contract of `KVCache` on every back end."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import host_normal, normal
from support.oracles import oracle
from support.oracles.attention_oracle import Attention, precision
from support.serving import filled_with_nan

pytestmark = pytest.mark.every_isa


class Recorded:
    """A `Recorded` holds a cache and, for the oracle, every token that each of its sequences has been given."""

    def __init__(self, rng, implementation, batch, capacity, format, head_dim=64, **options):
        self.rng, self.implementation, self.head_dim = rng, implementation, head_dim
        self.cache = jbs.KVCache.create(batch, capacity, 2, head_dim, format, **options)
        self.tokens = [np.zeros((2, 0, 2, head_dim))] * batch

    def append(self, count, lengths=None):
        new, format = [normal(self.rng, len(self.tokens), count, 2, self.head_dim) for _ in range(2)], self.cache.format
        self.cache = self.cache.append(*new, lengths, implementation=self.implementation)
        options = {"tensor_scale": "row"} if format == "nvfp4" else {}
        stored = np.stack([oracle.values(jbs.quantize(x, format, **options) if format else x) for x in new], axis=1)
        for i, length in enumerate(lengths or [count] * len(stored)):
            self.tokens[i] = np.concatenate([self.tokens[i], stored[i, :, :length]], axis=1)
        assert self.cache.lengths.tolist() == [tokens.shape[1] for tokens in self.tokens]

    def truncate(self, lengths):
        self.cache = self.cache.replace(lengths=lengths)
        self.tokens = [tokens[:, :length] for tokens, length in zip(self.tokens, lengths, strict=True)]

    def check(self, count, lengths=None, lost=(), **options):
        """Attends with `count` random queries. The sequences in `lost` must give NaN, and the rest the exact result."""
        query = host_normal(self.rng, len(self.tokens), count, 4, self.head_dim, dtype=jnp.bfloat16)
        out = self.cache.attend(query, query_lengths=lengths, implementation=self.implementation, **options)
        out = np.asarray(out)
        for i, (key, value) in enumerate(self.tokens):
            if i in lost:
                assert np.isnan(oracle.values(out[i])).all()
                continue
            own = count if lengths is None else lengths[i]
            behind = (len(key) - own + np.arange(count))[:, None] - np.arange(len(key))
            mask = (behind >= 0) & (behind < (self.cache.window or np.inf)) & (np.arange(count) < own)[:, None]
            expected = Attention.of(query[i : i + 1], key[None], value[None], mask=mask, **options)
            expected.check(out[i : i + 1], precision(self.implementation))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("format", "head_dim", "options"),
    [
        (None, 64, {}),
        ("mxfp8", 128, {"page_size": 64}),
        ("nvfp4", 40, {"page_size": 7}),
        ("mxfp4", 64, {"window": 50}),
        ("fp8_1x128", 64, {"window": 33, "page_size": 16}),
    ],
)
def test_prefill_and_then_decode(rng, implementation, format, head_dim, options):
    recorded = Recorded(rng, implementation, 3, 200 if "window" in options else 400, format, head_dim, **options)
    recorded.cache = filled_with_nan(recorded.cache)
    for count, lengths in [(150, [150, 0, 77]), (150, [140, 150, 3]), (2, [2, 1, 0]), (2, [2, 2, 2])]:
        recorded.append(count, lengths)
        recorded.check(count, lengths)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", ["mxfp6", "mxint8", "fp8_128x128"])
def test_other_formats_and_options(rng, implementation, format):
    recorded = Recorded(rng, implementation, 1, 40, format, 200)
    recorded.append(40)
    recorded.check(1, scale=0.2, sinks=normal(rng, 4), logits_soft_cap=2.0)


def test_tokens_that_do_not_fit_show_until_the_slot_is_reused(rng, implementation):
    recorded = Recorded(rng, implementation, 2, 10, "mxfp4")
    recorded.append(6)
    recorded.append(6, [6, 4])
    recorded.check(1, lost=[0])
    recorded.truncate([10, 0])
    recorded.check(1)
    recorded.append(6, [0, 5])
    recorded.check(1)


@pytest.mark.gfx950_sample
def test_a_ring_needs_room_for_the_window_and_the_queries(rng, implementation):
    recorded = Recorded(rng, implementation, 2, 8, None, window=5)
    recorded.append(30)
    recorded.check(5, [4, 5], lost=[1])
    recorded.truncate([27, 26])
    recorded.check(5, [1, 1], lost=[1])
    recorded.truncate([0, 0])
    recorded.append(30, [3, 9])
    recorded.check(5, [3, 1])


def test_pages_are_handed_out_and_shared(rng, implementation):
    recorded = Recorded(rng, implementation, 2, 16, "mxfp8", page_size=4, num_pages=5)
    assert recorded.cache.page_table.tolist() == [[0, 1, -1, -1], [2, 3, -1, -1]]
    recorded.append(9, [8, 9])
    recorded.check(1, lost=[1])
    recorded.cache = recorded.cache.replace(page_table=[[0, 1, 99, -1], [2, 3, 4, -1]])
    recorded.check(1, lost=[1])

    recorded.truncate([8, 0])
    recorded.cache = recorded.cache.replace(lengths=[8, 8], page_table=[[0, 1, 4, -1], [0, 1, 3, 2]])
    recorded.tokens[1] = recorded.tokens[0]
    recorded.append(9, [3, 8])
    recorded.check(1)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_an_unquantized_cache_keeps_the_bits_of_its_dtype(rng, implementation, dtype):
    query, key, value = host_normal(rng, 3, 2, 5, 2, 64, dtype=dtype)
    cache = jbs.KVCache.create(2, 8, 2, 64, None, dtype=dtype, page_size=4)
    cache = cache.append(key, value, implementation=implementation)
    assert (cache.dtype, cache.nbytes) == (dtype, 2 * 2 * 8 * 2 * 64 * jnp.dtype(dtype).itemsize)
    assert repr(cache).startswith(f"KVCache({jnp.dtype(dtype)}, ")
    out = cache.attend(query, implementation=implementation)
    Attention.of(query, key, value, is_causal=True).check(out, precision(implementation))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_finite_token_stays_finite(epilogue_backend, dtype):
    largest, huge = float(jnp.finfo(dtype).max), np.finfo(np.float32).max
    value = np.resize(np.float32([huge, -huge, largest, np.inf, -np.inf, np.nan, -1.5, 0]), (1, 1, 1, 32))
    cache = jbs.KVCache.create(1, 1, 1, 32, None, dtype=dtype).append(value, value, implementation=epilogue_backend)
    expected = np.resize([largest, -largest, largest, np.inf, -np.inf, np.nan, -1.5, 0], value.shape)
    np.testing.assert_array_equal(oracle.values(cache._values), expected)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(("format", "options"), [(None, {"window": 2}), ("nvfp4", {"page_size": 2})])
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_no_sequences_or_no_tokens(implementation, format, options, batch, tokens):
    cache, x = jbs.KVCache.create(batch, 4, 1, 32, format, **options), np.ones((batch, tokens, 1, 32), np.float32)
    cache = cache.copy_pages([0], [1]) if cache.page_size else cache
    cache = cache.append(x, x, implementation=implementation).replace(lengths=[0] * batch).append(x, x, [1] * batch)
    assert cache.lengths.tolist() == [0] * batch
    assert cache.attend(x, implementation=implementation).shape == x.shape


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("options", [{}, {"window": 3}])
def test_the_leaves_may_be_indexed_by_batch(rng, implementation, options):
    recorded, order = Recorded(rng, implementation, 2, 8, "mxfp8", **options), np.array([1, 0, 1])
    recorded.append(6, [6, 2])
    recorded.cache = jax.tree.map(lambda leaf: leaf[order], recorded.cache)
    recorded.tokens = [recorded.tokens[i] for i in order]
    recorded.append(2)
    recorded.check(2)


@pytest.mark.parametrize(
    ("pages", "index"), [(None, np.array([1, 0])), (None, slice(1)), (None, 0), (2, np.zeros(3, int))]
)
def test_the_leaves_of_a_paged_cache_may_not_be_indexed_by_batch(pages, index):
    cache = jbs.KVCache.create(2, 8, 1, 8, "nvfp4", page_size=4, num_pages=pages)
    cache = jax.tree.map(lambda leaf: leaf[index], cache)
    x = np.ones((cache.lengths.size, 1, 1, 8), np.float32)
    for use in (lambda c: c.attend(x), lambda c: c.append(x, x), lambda c: c.replace(), lambda c: c.copy_pages(0, 1)):
        with pytest.raises(TypeError, match=r"indexed by batch.*replace\(lengths="):
            jax.jit(use)(cache)


def test_a_cache_whose_leaves_were_cast(rng):
    def cast(cache, kind, dtype):
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, kind) else leaf, cache)

    x = normal(rng, 1, 2, 1, 32)
    plain, scaled = (jbs.KVCache.create(1, 4, 1, 32, format).append(x, x) for format in (None, "fp8_row"))
    widened = cast(plain, jnp.floating, jnp.float32).append(x, -x)
    assert widened.dtype == jnp.float32
    np.testing.assert_array_equal(widened._values, plain.append(x, -x)._values.astype(jnp.float32))
    for damaged in cast(scaled, jnp.floating, jnp.bfloat16), cast(plain, jnp.number, jnp.bfloat16):
        for use in (lambda cache: cache.attend(x), lambda cache: cache.append(x, x)):
            with pytest.raises(TypeError, match="cast"):
                use(damaged)


@pytest.mark.slow_on("reference")
def test_layers_scan_and_map(rng, implementation):
    empty, (query, key) = jbs.KVCache.create(2, 8, 1, 32, "mxfp4", page_size=2), normal(rng, 2, 3, 2, 5, 1, 32)

    def layer(cache, query, key):
        return cache.append(key, -key).attend(query, implementation=implementation)

    stacked, expected = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), empty), [*map(layer, [empty] * 3, query, key)]
    np.testing.assert_array_equal(jax.vmap(layer)(stacked, query, key), expected)
    np.testing.assert_array_equal(jax.lax.map(lambda each: layer(*each), (stacked, query, key)), expected)
    np.testing.assert_array_equal(jax.vmap(layer, (None, 0, None))(empty, query, key[2])[2], expected[2])


def test_repr_and_pickle():
    cache = jbs.KVCache.create(2, 100, 4, 64, "FP8_1x128", page_size=50)
    assert cache.nbytes == 2 * 2 * 100 * 4 * (64 + 4)
    described = "KVCache(fp8_1x128, capacity=100, head_dim=64, batch=2, kv_heads=4, page_size=50, nbytes=108800)"
    assert repr(cache) == repr(pickle.loads(pickle.dumps(cache))) == described
    assert (cache.num_pages, cache.window) == (4, None)


def test_only_the_query_has_a_derivative(rng):
    x = normal(rng, 1, 3, 1, 32, dtype=jnp.float32)
    for format in (None, "nvfp4"):
        cache = jbs.KVCache.create(1, 4, 1, 32, format)
        with pytest.raises(TypeError, match="append cannot be differentiated"):
            jax.grad(lambda key, cache=cache: cache.append(key, x).attend(x).sum())(x)
    stored = jbs.quantize(x, "nvfp4", tensor_scale="row")
    expected = jax.grad(lambda query: jbs.dot_product_attention(query, stored, stored, is_causal=True).sum())(x)
    np.testing.assert_allclose(jax.grad(lambda query: cache.append(x, x).attend(query).sum())(x), expected, atol=1e-5)


X = np.ones((1, 2, 1, 8), np.float32)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: c.create(1, 0, 1, 8, None), "capacity=0 must be from 1"),
        (lambda c: c.create(1, 4, 1, 8, None, window=5), "window=5 needs a capacity"),
        (lambda c: c.create(1, 4, 1, 8, None, num_pages=5), "needs a page_size"),
        (lambda c: c.append(X, X[:, :1]), "must both be [1, T, 1, 8]"),
        (lambda c: c.append(X, X, [1, 1]), "lengths must have one for each sequence"),
        (lambda c: c.append(*[X.repeat(3, axis=1)] * 2), "6 tokens cannot fit a capacity of 4"),
        (lambda c: c.copy_pages([0], [1]), "copy_pages needs a cache that was created with a page_size"),
        (lambda c: c.create(1, 4, 1, 8, None, page_size=2).copy_pages([0], [1, 1]), "must have one shape"),
        (lambda c: c.attend(X[0]), "query must be [1, T, a multiple of 1, 8]"),
        (lambda c: c.replace(page_table=[[0]]), "created with a page_size"),
        (lambda c: jax.tree.map(lambda leaf: leaf[None], c).attend(X), "use vmap or scan"),
    ],
)
def test_errors(misuse, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        misuse(jbs.KVCache.create(1, 4, 1, 8, None))
