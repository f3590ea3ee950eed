"""Checks `dot_product_attention` under JAX's transformations, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.operands import abstract, host_normal, normal
from support.oracles import oracle
from support.oracles.attention_oracle import Attention, every_option, precision, qkv


@pytest.fixture
def attend(implementation):
    return functools.partial(jbs.dot_product_attention, implementation=implementation)


def random_arguments(rng):
    query, key, value = qkv(rng, 2, 5, 9, 2, 1, 32, format="nvfp4")
    lengths, bias, sinks = rng.integers(10, size=2).astype(np.int32), normal(rng, 5, 9), normal(rng, 2)
    return {"query": query, "key": key, "value": value, "bias": bias, "sinks": sinks, "key_value_seq_lengths": lengths}


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("mapped", ["query", "key", "bias sinks", "key_value_seq_lengths", "query key value bias"])
def test_vmap(rng, implementation, attend, mapped):
    shared, each = (
        random_arguments(rng),
        [{name: random_arguments(rng)[name] for name in mapped.split()} for _ in range(3)],
    )
    results = jax.vmap(lambda own: attend(**shared | own))(jax.tree.map(lambda *leaves: jnp.stack(leaves), *each))
    for result, own in zip(np.asarray(results), each, strict=True):
        Attention.of(**shared | own).check(result, precision(implementation))


def test_nested_vmap(rng, implementation, attend):
    queries, keys = (host_normal(rng, *shape, dtype=jnp.bfloat16) for shape in ((2, 1, 3, 2, 32), (3, 1, 7, 1, 32)))
    results = np.asarray(jax.vmap(jax.vmap(attend, (0, None, None)), (None, 0, 0))(queries, keys, keys))
    for i, j in np.ndindex(3, 2):
        Attention.of(queries[j], keys[i], keys[i]).check(results[i, j], precision(implementation))


def test_vmap_does_not_copy_shared_keys():
    queries, key = abstract(16, 1, 1, 8, 64), abstract(1, 4096, 8, 64, format="mxfp8")
    compiled = jax.jit(jax.vmap(jbs.dot_product_attention, (0, None, None))).lower(queries, key, key).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * key.nbytes


def test_pmap_and_shard_map(rng, implementation, attend):
    devices = jax.devices("cpu") if implementation == "cpu" else jax.devices()
    operands = qkv(rng, len(devices), 5, 9, 2 * len(devices), len(devices), 32)
    expected, spec = Attention.of(*operands), P(None, None, "heads")
    expected.check(jax.pmap(attend, devices=devices)(*operands), precision(implementation))
    mesh = jax.sharding.Mesh(devices, ["heads"])
    by_heads = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)
    expected.check(by_heads(*operands), precision(implementation))
    gradient = jax.jit(jax.grad(lambda *x: by_heads(*x).sum(), 2))(*operands)
    np.testing.assert_allclose(oracle.values(gradient).sum(axis=1), 2 * 5, rtol=2**-7)


def test_derivatives_against_finite_differences_in_float64(rng, attend):
    options = every_option(rng, 300, 40)
    moving = dict(zip(["query", "key", "value"], qkv(rng, 2, 300, 40, 4, 2, 8), strict=True))
    moving |= {name: options.pop(name) for name in ("bias", "sinks", "scale")}
    moving = {name: np.asarray(x, np.float32) for name, x in moving.items()}
    directions = {name: host_normal(rng, *x.shape) for name, x in moving.items()}
    cotangent = host_normal(rng, *moving["query"].shape)

    def difference(name):
        def moved(step):
            return Attention.of(**moving | {name: moving[name] + step * oracle.values(directions[name])}, **options).out

        return (moved(1e-6) - moved(-1e-6)) / 2e-6

    def function(arrays):
        return attend(**arrays, **options)

    expected = {name: difference(name) for name in moving}
    np.testing.assert_allclose(jax.jvp(function, (moving,), (directions,))[1], sum(expected.values()), 1e-4, 1e-4)
    for name, gradient in jax.vjp(function, moving)[1](cotangent)[0].items():
        along = np.vdot(oracle.values(gradient), directions[name])
        assert along == pytest.approx(np.vdot(cotangent, expected[name]), rel=1e-4, abs=1e-3), name


def test_gradients_pass_through_fp8_and_around_padding(rng, attend):
    def gradients(*operands, **options):
        lengths = {"query_seq_lengths": [3, 4], "key_value_seq_lengths": [5, 0]}
        return jax.grad(lambda *x: attend(*x, **lengths, **options).sum(), (0, 1, 2))(*operands)

    clean = qkv(rng, 2, 6, 6, 2, 1, 32)
    dirty = [x.at[:, 5:].set(jnp.nan) for x in clean]
    for got, expected in zip(gradients(*dirty, compute="fp8"), gradients(*clean), strict=True):
        assert np.isfinite(oracle.values(got)).all()
        np.testing.assert_array_equal(got, expected)


def test_quantized_keys_are_constants(rng, attend):
    query, key, value = qkv(rng, 1, 3, 6, 2, 1, 32, jnp.float32, "fp8_row")
    gradient = jax.grad(lambda *operands: (attend(*operands) * query).sum())
    expected = gradient(query, jbs.dequantize(key), jbs.dequantize(value))
    np.testing.assert_allclose(gradient(query, key, value), expected, atol=1e-5)
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda x: attend(query, jbs.quantize(x, "mxfp8"), value).sum())(jbs.dequantize(key))


@pytest.mark.slow_on("reference")
def test_memory_is_linear_in_the_length(attend):
    def scratch(tokens):
        x = abstract(1, tokens, 1, 64)
        both = jax.value_and_grad(lambda *operands: attend(*operands, is_causal=True).sum(), (0, 1, 2))
        return jax.jit(both).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    # Up to 32768 tokens, XLA on a GPU needs one buffer of logits fewer, which would look like growth.
    assert scratch(262144) < min(4.5 * scratch(65536), 262144**2 / 32)


def test_64_bit_mode(rng, implementation, attend):
    query, key, value = qkv(rng, 1, 3, 3, 2, 1, 32)
    with jax.enable_x64():
        cache = jbs.KVCache.create(1, 8, 1, 32, None, page_size=2, window=4).append(key, value)
        cached = cache.attend(query, implementation=implementation)
        direct = attend(query, key, value, is_causal=True, segment_ids=[[1, 1, 1]], compute="fp8")
    Attention.of(query, key, value, is_causal=True).check(cached, precision(implementation))
    assert Attention.of(query, key, value, is_causal=True).relative_error(direct) < 0.06
