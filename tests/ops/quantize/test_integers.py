"""Tests quantizing to the integer formats, and their arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.array import storage
from support.oracles import oracle

RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127)}
CASES = [("int4_g32", jnp.float16), ("uint4_g128", jnp.bfloat16), ("uint4_g32", jnp.float16), ("int8_g32", jnp.float32)]


def spread(rng, shape, dtype):
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-18, 8, (*shape[:-1], 1))).astype(dtype)


def blocks_of(x, format):
    block = oracle.INTEGER_FORMATS[format].block
    return np.pad(oracle.values(x), [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)


@pytest.mark.parametrize(("format", "dtype"), CASES)
def test_a_scale_is_the_least_that_clips_nothing_and_codes_round_to_nearest(rng, format, dtype):
    x = spread(rng, (70, 200), dtype)
    x[3], x[4], x[5] = 0, abs(x[4]), -abs(x[5])
    q, (lowest, highest), blocks = jbs.quantize(x, format), RANGES[format.split("_")[0]], blocks_of(x, format)
    packed, below, above = jax.device_get(q.to_packed()), -blocks.min(-1).clip(max=0), blocks.max(-1).clip(min=0)
    assert packed.scales.dtype == (jnp.float16 if dtype == jnp.float16 else jnp.bfloat16)

    span = (below + above) / 15 if lowest == 0 else np.maximum(below / -lowest, above / highest)
    scales, smaller = (each.astype(float) for each in (packed.scales, np.nextafter(packed.scales, packed.scales * 0)))
    assert np.where(span == 0, scales == 1, (smaller < span) & (span <= scales * (1 + 2.0**-21))).all()
    zero_points = np.rint(below / scales) if lowest == 0 else np.zeros_like(scales)
    codes = np.clip(np.rint(blocks / scales[..., None]) + zero_points[..., None], lowest, highest)
    expected = ((codes - zero_points[..., None]) * scales[..., None]).reshape(70, -1)[:, :200]
    np.testing.assert_array_equal(oracle.values(q), expected)
    np.testing.assert_array_equal(jbs.dequantize(q, jnp.float32), expected)


@pytest.mark.parametrize("format", ["int4_g32", "uint4_g128"])
def test_the_scale_search_is_never_worse_and_often_better(rng, format):
    x = spread(rng, (70, 200), jnp.float16)
    plain, searched = (
        ((blocks_of(jbs.quantize(x, format, scale_rule=rule), format) - blocks_of(x, format)) ** 2).sum(-1)
        for rule in ("rceil", "mse")
    )
    assert (searched <= plain * 1.001).all()
    assert np.median(searched / np.maximum(plain, 1e-30)) < 0.93


@pytest.mark.parametrize(("format", "dtype"), CASES)
def test_extreme_values_stay_finite_and_a_nan_spoils_only_its_block(format, dtype):
    x, block = np.ones((70, 200), dtype), oracle.INTEGER_FORMATS[format].block
    x[0, :2], x[1, 0], x[2, 199] = [jnp.finfo(dtype).max, jnp.finfo(dtype).min], np.inf, np.nan
    values, is_spoilt = oracle.values(jbs.quantize(x, format)), np.zeros(x.shape, bool)
    is_spoilt[1, :block] = is_spoilt[2, 199 // block * block :] = True
    np.testing.assert_array_equal(np.isnan(values), is_spoilt)
    assert (abs(values[0, :2] / float(jnp.finfo(dtype).max)) > 0.4).all()
    assert (abs(values[0, :2]) <= float(jnp.finfo(dtype).max)).all()


def test_stochastic_rounding_has_no_bias():
    x = np.tile(np.linspace(-1, 2, 32, dtype=np.float32), (4096, 1))
    rounded = oracle.values(jbs.quantize(x, "uint4_g32", key=jax.random.key(0)))
    np.testing.assert_allclose(rounded.mean(0), x[0], atol=0.008)


@pytest.mark.parametrize(
    ("format", "scale_dtype", "target"),
    [
        ("uint4_g32", jnp.float16, "sm90"),
        ("uint4_g128", jnp.bfloat16, "sm90"),
        ("int4_g64", jnp.bfloat16, "cpu"),
        ("int8_g32", jnp.float16, "sm90"),
    ],
)
def test_preparing_and_taking_rows_lose_nothing(rng, format, scale_dtype, target):
    q = oracle.random_quantized(rng, format, (70, 200), scale_dtype=scale_dtype)
    prepared = jbs.prepare(q, target=target)
    oracle.assert_same_bytes(jbs.unprepare(prepared), q)
    oracle.assert_same_bytes(pickle.loads(pickle.dumps(prepared)), q)
    rows = np.array([69, 0, 1, 64, 33])
    for table in (q, prepared):
        np.testing.assert_array_equal(jbs.take(table, rows), oracle.values(q)[rows].astype(jnp.bfloat16))


def test_preparing_keeps_every_bfloat16_scale():
    """Each row has neighbouring scales, and one of another size, by which its lift varies."""
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 64)
    bits = np.concatenate([bits, bits[::-1, :1] & 0x7F7F, np.zeros_like(bits[:, :1])], axis=1)
    q = jbs.from_packed(np.zeros((1024, 66 * 16), np.uint8), bits.view(jnp.bfloat16), "int4_g32")
    kept = np.asarray(jbs.prepare(q, target="sm90").to_packed().scales)
    is_nan = np.isnan(bits.view(jnp.bfloat16).astype(np.float32))
    np.testing.assert_array_equal(np.isnan(kept.astype(np.float32)), is_nan)
    np.testing.assert_array_equal(kept.view(np.uint16)[~is_nan], bits[~is_nan])


def test_zero_points_follow_their_blocks(rng):
    a, b = (oracle.random_quantized(rng, "uint4_g32", (6, k), scale_dtype=jnp.float16) for k in (64, 40))
    joined = np.concatenate([oracle.values(a), oracle.values(b)], axis=1)
    q = jbs.concatenate([a, b], axis=1)
    np.testing.assert_array_equal(oracle.values(q), joined)
    np.testing.assert_array_equal(oracle.values(q[1:4]), joined[1:4])
    np.testing.assert_array_equal(oracle.values(jbs.pad(q, (8, 170))), np.pad(joined, [(0, 2), (0, 66)]))
    data, scales, zero_points = q.to_packed()
    oracle.assert_same_bytes(jbs.from_packed(data, scales, q.format, zero_points=zero_points, length=104), q)
    assert storage.spec(q).scale.value == jnp.float16


def test_codes_may_come_in_their_own_dtype():
    codes, scales = np.arange(-8, 8).repeat(2)[None], np.full((1, 1), 0.5, np.float16)
    for data in (codes.astype(jnp.int4), jnp.asarray(codes, jnp.int4)):
        np.testing.assert_array_equal(oracle.values(jbs.from_packed(data, scales, "int4_g32")), codes / 2)


def test_misuse_is_refused(rng):
    data, scales, x = np.zeros((1, 16), np.uint8), np.ones((1, 1), np.float16), np.ones((1, 32), np.float32)
    q = jbs.from_packed(data, scales, "int4_g32")
    keys = oracle.random_quantized(rng, "int8_g32", (1, 2, 1, 32))
    refusals = {
        "needs zero_points": lambda: jbs.from_packed(data, scales, "uint4_g32"),
        "has no zero_points": lambda: jbs.from_packed(data, scales, "int4_g32", zero_points=data[:, :1]),
        "from 0 to 15, but one is 16": lambda: jbs.from_packed(data, scales, "uint4_g32", zero_points=data[:, :1] + 16),
        "float16 or bfloat16, not float32": lambda: jbs.from_packed(data, x[:, :1], "int4_g32"),
        "scales of one dtype": lambda: jbs.stack([q, jbs.from_packed(data, scales.astype(jnp.bfloat16), "int4_g32")]),
        "a cast has changed": lambda: jbs.dequantize(
            jax.tree.map(lambda leaf: leaf if leaf.size > 1 else leaf.astype(jnp.bfloat16), q)
        ),
        "input_format.* weights only": lambda: jbs.matmul(x, q.T, input_format="int8_g32"),
        "out_format.* weights only": lambda: jbs.matmul(x, q.T, out_format="int8_g32"),
        "gradients.* weights only": lambda: jbs.Recipe("mxfp8", "mxfp8", "int8_g32"),
        "key.* weights only": lambda: jbs.dot_product_attention(x[None, None], keys, keys),
        'format="int8_g32".* weights only': lambda: jbs.KVCache.create(1, 16, 1, 32, "int8_g32"),
    }
    for message, misuse in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            misuse()
