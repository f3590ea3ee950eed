"""Kernels that overlap give the bits that they give one after another, every time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support import decoder_layers
from support.operands import normal
from support.oracles import attention_oracle, oracle
from support.oracles.attention_oracle import Attention

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("m", [1, 4, 16, 64])
def test_a_chain_of_products(rng, m):
    weights = [jbs.prepare(jbs.quantize(normal(rng, 2048, 2048) / 45, "mxfp4", axis=0)) for _ in range(3)]

    def chain(x, weights):
        for w in weights * 8:
            x = jbs.matmul(x, w, epilogue=lambda y, x=x: (x + y) * 0.7)
        return x

    joined, apart = jax.jit(jbs.overlap(chain)), jax.jit(chain)
    for _ in range(20):  # new values, so that a buffer that is read too early is wrong
        np.testing.assert_array_equal(joined(x := normal(rng, m, 2048), weights), apart(x, weights))


@pytest.mark.hopper
def test_a_weight_that_the_run_writes_is_not_read_early(rng):
    @jax.jit
    @jbs.overlap
    def run(x, a, b):
        return (w := jbs.matmul(a, b)), jbs.matmul(x, w)

    for _ in range(10):
        w, y = run(x := normal(rng, 1, 16), normal(rng, 16, 4096), normal(rng, 4096, 1024))
        oracle.assert_product(y, x, w)


@pytest.mark.parametrize(
    ("batch", "tokens", "capacity", "format"),
    [(1, 1, 2048, None), (2, 2, 4096, "mxfp8"), (16, 1, 2048, None), (1, 1, 64, "nvfp4"), (1, 1, 32768, "mxfp4")],
)
def test_layers_with_caches(rng, batch, tokens, capacity, format):
    layers = decoder_layers.random_layers(rng, 3)
    caches = [decoder_layers.filled_cache(rng, batch, capacity, format) for _ in layers]
    joined, apart = jax.jit(jbs.overlap(decoder_layers.step)), jax.jit(decoder_layers.step)
    for _ in range(5):
        h = normal(rng, batch, tokens, decoder_layers.WIDTH, dtype=jnp.float32)
        got, again, (expected, caches) = (step(layers, h, caches) for step in (joined, joined, apart))
        jax.tree.map(np.testing.assert_array_equal, got, again)
        # A prologue's sums are in another order than XLA's, which moves a few activations by one step of bfloat16.
        np.testing.assert_allclose(got[0], expected, rtol=0, atol=0.08)
        np.testing.assert_array_equal([cache.lengths for cache in got[1]], [cache.lengths for cache in caches])


@pytest.mark.parametrize("counts_from_the_run", [False, True])
@pytest.mark.parametrize("options", [{"window": 5}, {"page_size": 4}, {"page_size": 2, "window": 3}], ids=str)
def test_an_append_that_starts_early(rng, options, counts_from_the_run):
    """It updates the lengths while the product before it runs, unless that product gives the counts."""
    batch, w = 6, jbs.prepare(jbs.quantize(normal(rng, 8192, 128), "mxfp4", axis=0))
    tall = jbs.prepare(jbs.quantize(normal(rng, 8192, 1), "mxfp4", axis=0))

    def step(cache, x, counts, w, tall):
        if counts_from_the_run:
            counts = jbs.matmul(x[:, 0], tall, epilogue=lambda y: (y > 0).astype(jnp.int32) + 1).reshape(batch)
            rows = x[..., :128].reshape(batch, 2, 2, 64)
        else:
            rows = jbs.matmul(x, w).reshape(batch, 2, 2, 64)
        return cache.append(rows, rows, counts)

    joined, apart = jax.jit(jbs.overlap(step), donate_argnums=0), jax.jit(step, donate_argnums=0)
    cache, expected = (jbs.KVCache.create(batch, 8, 2, 64, "mxfp8", **options) for _ in range(2))
    for _ in range(10):
        arguments = normal(rng, batch, 2, 8192), rng.integers(0, 3, batch, np.int32), w, tall
        cache, expected = joined(cache, *arguments), apart(expected, *arguments)
        jax.tree.map(np.testing.assert_array_equal, cache, expected)


@pytest.mark.parametrize(
    ("size", "format", "dtype", "prompt"),
    [
        (128, "nvfp4", "bfloat16", 1500),
        (64, "mxfp4", "float32", 40),
        (64, "mxfp8", "float16", 40),
        (256, "mxfp4", "bfloat16", 40),
        (96, "nvfp4", "bfloat16", 40),
    ],
)
def test_conditioning_in_the_kernels(rng, size, format, dtype, prompt):
    """Small integers under gains that are powers of two are rotated alike in any order, so the caches must agree."""
    gain = 2.0 ** rng.integers(-1, 2, (2, size))
    conditioning = jbs.KeyConditioning(gain=gain.astype(np.float32))
    empty = jbs.KVCache.create(2, 2048, 2, size, format, dtype=dtype, conditioning=conditioning)
    key, value = (jnp.asarray(rng.integers(-4, 5, (2, prompt + 1, 2, size)), dtype) for _ in range(2))
    query = normal(rng, 2, 1, 8, size, dtype=dtype) / 4

    def run(cache, query, key, value):
        cache = cache.append(key[:, :-1], value[:, :-1]).append(key[:, -1:], value[:, -1:])
        return cache.attend(query), cache._keys, cache._values

    (got, keys, values), (_, expected_keys, _) = (jax.jit(f)(empty, query, key, value) for f in (jbs.overlap(run), run))
    assert (oracle.values(keys) != oracle.values(expected_keys)).mean() < 2e-3
    block = size & -size
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (block.bit_length() - 1)) / np.sqrt(block)
    rotated = oracle.values(query) * gain.repeat(4, axis=0) @ np.kron(np.eye(size // block), hadamard)
    stored = (oracle.values(each).swapaxes(1, 2)[:, : prompt + 1, :, :size] for each in (keys, values))
    Attention.of(rotated, *stored).check(got, 2 * attention_oracle.precision("sm90", "bfloat16"))
