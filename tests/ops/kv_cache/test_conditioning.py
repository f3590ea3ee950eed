"""Conditioning keys changes only their rounding, in a cache and in a pool."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax import P

import jax_blockscale as jbs
import jax_blockscale.serialization
from support import meshes
from support.oracles import attention_oracle, oracle
from support.oracles.attention_oracle import Attention

B, T, HEADS, KV_HEADS = 2, 24, 8, 4
SINKS = np.linspace(-2, 6, HEADS, dtype=np.float32)


def skewed(rng, size=64, offset=8.0):
    """Returns queries, keys and values. As in a real model, a few channels of the keys are large, and not centred."""
    query, key, value = (rng.standard_normal((B, T, heads, size)) for heads in (HEADS, KV_HEADS, KV_HEADS))
    is_large = np.arange(size) % 16 == np.arange(KV_HEADS)[:, None]
    gain = np.where(is_large, 6, 1)
    arrays = query / gain.repeat(HEADS // KV_HEADS, axis=0), key * gain + offset * is_large, value
    return [each.astype(np.float32) for each in arrays]


def centred(query, key):
    return jbs.KeyConditioning.fit([(query, key)], centre=True)


def conditionings(query, key):
    balanced = jbs.KeyConditioning.fit([(query, key)])
    return {"rotated": jbs.KeyConditioning(), "balanced": balanced, "centred": centred(query, key)}


def cache_of(size, format, conditioning):
    return jbs.KVCache.create(B, 32, KV_HEADS, size, format, dtype=jnp.float32, conditioning=conditioning)


def through_cache(cache, query, key, value, **options):
    return cache.append(key, value).attend(query, **options)


def through_pool(conditioning, query, key, value, format=None, **options):
    pool = jbs.KVPool.create(4, 16, KV_HEADS, key.shape[-1], format, dtype=jnp.float32, conditioning=conditioning)
    packed = (each.reshape(B * T, *each.shape[2:]) for each in (query, key, value))
    ranges = np.full(B, T, np.int32), np.arange(4, dtype=np.int32).reshape(B, 2), np.arange(B + 1, dtype=np.int32) * T
    result, _ = jbs.ragged_paged_attention(*packed, pool, *ranges, **options)
    return jax.tree.map(lambda x: x.reshape(B, T, *x.shape[1:]), result)


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [
        ("rotated", 96, {"sinks": SINKS}),
        ("balanced", 64, {"logits_soft_cap": 2.0}),
        ("centred", 64, {"sinks": SINKS, "scale": 0.3}),
    ],
)
def test_without_rounding_attention_is_as_it_was(rng, implementation, kind, size, options):
    query, key, value = skewed(rng, size)
    conditioning, options = conditionings(query, key)[kind], options | {"implementation": implementation}
    exact = Attention.of(
        query, key, value, is_causal=True, **{k: options[k] for k in options.keys() - {"implementation"}}
    )
    precision = attention_oracle.precision(implementation, jnp.float32)
    exact.check(through_cache(cache_of(size, None, conditioning), query, key, value, **options), precision)
    out, residual = through_pool(conditioning, query, key, value, return_residual=True, **options)
    exact.check(out, precision)
    np.testing.assert_allclose(residual, exact.log_sum_exp, rtol=0, atol=16 * precision)


@pytest.mark.parametrize("format", oracle.FP4)
def test_statistics_from_other_tokens_make_four_bits_lose_less(rng, on_cpu, format):
    fitted, (query, key, value) = conditionings(*skewed(rng, offset=24)[:2]), skewed(rng, offset=24)
    value = np.sign(value) * 4  # which both formats hold exactly
    exact = Attention.of(query, key, value, is_causal=True)
    results = [through_cache(cache_of(64, format, each), query, key, value) for each in (None, *fitted.values())]
    plain, _, balanced, with_mean = map(exact.relative_error, results)
    assert with_mean < balanced < plain
    assert with_mean < plain / 2
    pooled = through_pool(fitted["centred"], query, key, value, format)
    np.testing.assert_allclose(pooled, results[-1], rtol=0, atol=1e-4)


def test_fit_gives_the_mean_and_gains_that_balance_each_channel(rng):
    query, key, _ = skewed(rng)
    fitted = jbs.KeyConditioning.fit(zip(query, key, strict=True), centre=True)
    query, key = query.astype(np.float64).reshape(-1, KV_HEADS, 2, 64), key.astype(np.float64)
    np.testing.assert_allclose(fitted.mean, key.mean(axis=(0, 1)), rtol=1e-6)
    gain = oracle.values(fitted.gain)
    ratios = key.var(axis=(0, 1)) / gain**2 / ((query**2).mean(axis=(0, 2)) * gain**2)
    is_free = gain < 8
    np.testing.assert_allclose((ratios / np.median(ratios, axis=1, keepdims=True))[is_free], 1, rtol=1e-4)


def test_dead_channels_and_heads_get_finite_gains(rng):
    query, key, _ = skewed(rng)
    query[..., 3], key[..., 5], key[:, :, 1] = 0, 0, 0
    gain = centred(query, key).gain
    assert 1 / 8 <= gain.min() <= gain.max() <= 8


def test_a_query_that_sees_no_key_gives_zero_beside_sinks(rng, on_cpu):
    query, key, _ = skewed(rng)
    cache = cache_of(64, "mxfp4", centred(query, key))
    assert not cache.attend(query[:, :1], sinks=SINKS).any()


def by_flax(cache):
    return serialization.from_bytes(jax.tree.map(jnp.zeros_like, cache), serialization.to_bytes(cache))


def by_export(cache):
    return jax.export.deserialize(jax.export.export(jax.jit(lambda cache: cache))(cache).serialize()).call(cache)


@pytest.mark.parametrize("round_trip", [lambda cache: pickle.loads(pickle.dumps(cache)), by_flax, by_export])
def test_a_stored_cache_keeps_its_conditioning(rng, on_cpu, round_trip):
    query, key, value = skewed(rng)
    cache = cache_of(64, "mxfp4", centred(query, key)).append(key, value)
    np.testing.assert_array_equal(round_trip(cache).attend(query), cache.attend(query))


def test_a_cache_does_not_open_as_one_with_other_conditioning():
    plain, rotated = (cache_of(64, "mxfp4", each) for each in (None, jbs.KeyConditioning()))
    for stored, target in (plain, rotated), (rotated, plain):
        with pytest.raises(ValueError, match="other sizes or conditioning"):
            serialization.from_bytes(target, serialization.to_bytes(stored))


def test_donating_a_cache_keeps_the_callers_statistics(rng, on_cpu):
    query, key, value = skewed(rng)
    fitted = centred(query, key)
    jax.jit(jbs.KVCache.append, donate_argnums=0)(cache_of(64, "mxfp4", fitted), key, value)
    assert not fitted.mean.is_deleted()


@pytest.mark.slow
def test_sequences_and_heads_shard_with_no_collective(rng, mesh):
    query, key, value = skewed(rng)
    arrays = cache_of(64, None, centred(query, key)), query, key, value, SINKS

    def attend(*arrays):
        return through_cache(*arrays[:-1], sinks=arrays[-1])

    meshes.check(mesh, attend, arrays, [*[P("data", None, "model")] * 4, P("model")], {})


def test_mistakes_are_refused(rng):
    query, key, value = skewed(rng)
    fitted, ones = centred(query, key), np.ones((KV_HEADS, 64), np.float32)
    for call, error, message in (
        (lambda: cache_of(64, "mxfp4", "rotate"), TypeError, "must be a KeyConditioning"),
        (lambda: cache_of(32, "mxfp4", fitted), ValueError, r"must be \[kv_heads, head_dim\]"),
        (lambda: cache_of(64, "mxfp4", jbs.KeyConditioning(gain=0 * ones)), ValueError, "finite and positive"),
        (lambda: cache_of(64, "mxfp4", jbs.KeyConditioning(np.nan * ones)), ValueError, "mean must be finite"),
        (
            lambda: jbs.KVPool.create(1, 16, 1, 64, None, value_dim=32, latent=True, conditioning=fitted),
            ValueError,
            "latent",
        ),
        (lambda: cache_of(64, None, fitted).attend(query, logits_soft_cap=3.0), ValueError, "without centre"),
        (lambda: through_pool(fitted, query, key, value, logits_soft_cap=3.0), ValueError, "without centre"),
        (lambda: jbs.KeyConditioning.fit([]), ValueError, "at least one"),
        (lambda: jbs.KeyConditioning.fit([query, key]), TypeError, "pairs"),
        (lambda: jbs.KeyConditioning.fit([(key, query)]), ValueError, "a multiple of kv_heads"),
        (lambda: jbs.KeyConditioning.fit([(query, key * np.nan)]), ValueError, "NaN or infinity"),
    ):
        with pytest.raises(error, match=message):
            call()
