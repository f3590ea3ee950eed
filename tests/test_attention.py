"""The contract of dot_product_attention, on every back end."""

import functools
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from attention_oracle import EIGHT_BITS, Attention, every_option, normal, precision, qkv
from kernel_variants import GPU_BACKENDS

import jax_blockscale as jbs

pytestmark = pytest.mark.every_level

COMPUTES = pytest.mark.parametrize("compute", [None, "fp8"])


def check(implementation, *operands, compute=None, **options):
    expected = Attention.of(*operands, **options)
    out, residual = jbs.dot_product_attention(
        *operands, **options, compute=compute, return_residual=True, implementation=implementation
    )
    assert out.dtype == residual.dtype == operands[0].dtype
    expected.check(out, EIGHT_BITS if compute else precision(implementation))
    rounding, tolerance = float(jnp.finfo(out.dtype).eps), 0.2 if compute else 4 * precision(implementation)
    np.testing.assert_allclose(oracle.values(residual), expected.log_sum_exp, rtol=rounding, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 300, 300, 4, 2, 128), jnp.bfloat16, {"is_causal": True}),
        ((1, 130, 257, 3, 1, 64), jnp.float16, {}),
        ((1, 200, 140, 2, 2, 256), jnp.bfloat16, {"is_causal": True, "logits_soft_cap": 2.0}),
        ((2, 1, 777, 6, 2, 80), jnp.float32, {"scale": 0.3}),
        ((1, 400, 400, 1, 1, 7), jnp.float32, {"local_window_size": 20}),
        ((1, 300, 100, 2, 1, 160), jnp.bfloat16, {"local_window_size": (10, -1)}),
    ],
)
@COMPUTES
def test_shapes_and_windows(rng, implementation, shape, dtype, options, compute):
    check(implementation, *qkv(rng, *shape, dtype), **options, compute=compute)


@pytest.mark.parametrize(("queries", "compute"), [(3, None), (200, None), (200, "fp8")])
def test_every_option_at_once(rng, implementation, queries, compute):
    check(implementation, *qkv(rng, 2, queries, 333, 4, 2, 64), **every_option(rng, queries, 333), compute=compute)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_format(rng, implementation, format):
    """Each block has a scale of its own."""
    key, value = (oracle.random_quantized(rng, format, (1, 150, 2, 136)) for _ in range(2))
    query = normal(rng, 1, 5, 4, 136)
    check(implementation, query, key, value, scale=0.1 / np.sqrt(np.mean(oracle.values(key) ** 2)))


def test_keys_and_values_in_different_forms(rng, implementation):
    query, key, value = qkv(rng, 1, 140, 140, 2, 1, 64)
    check(implementation, query, jbs.prepare(jbs.quantize(key, "mxfp4")), value, is_causal=True)
    check(implementation, query, key, jbs.quantize(value, "nvfp4"), compute="fp8")


@COMPUTES
def test_packed_sequences(rng, implementation, compute):
    ids = np.stack([np.repeat([5, 1, 9], [130, 300, 70]), np.repeat([0, -4], [499, 1])])
    check(implementation, *qkv(rng, 2, 500, 500, 1, 1, 64), segment_ids=ids, is_causal=True, compute=compute)


@pytest.mark.parametrize(("queries", "compute"), [(2, None), (140, None), (140, "fp8")])
def test_slots_past_a_length_may_hold_nan(rng, implementation, queries, compute):
    lengths = {"query_seq_lengths": np.array([queries, 1, 2, 0]), "key_value_seq_lengths": np.array([131, 300, 0, 7])}
    clean = qkv(rng, 4, queries, 300, 2, 1, 64)
    dirty = [
        jnp.where((np.arange(x.shape[1]) < length[:, None])[..., None, None], x, jnp.nan)
        for x, length in zip(clean, [*lengths.values(), lengths["key_value_seq_lengths"]], strict=True)
    ]
    check(implementation, *dirty, **lengths, compute=compute)
    attend = functools.partial(
        jbs.dot_product_attention, **lengths, compute=compute, return_residual=True, implementation=implementation
    )
    jax.tree.map(np.testing.assert_array_equal, attend(*dirty), attend(*clean))


@pytest.mark.parametrize(("queries", "compute"), [(2, None), (140, None), (140, "fp8")])
def test_a_visible_nan_reaches_its_own_head_alone(rng, implementation, queries, compute):
    query, key, value = qkv(rng, 1, queries, 200, 3, 3, 64)
    key, value = key.at[0, 77, 0, 3].set(jnp.nan), value.at[0, 150, 1, 3].set(jnp.nan)
    out = jbs.dot_product_attention(
        query, *(jbs.quantize(x, "mxfp4") for x in (key, value)), compute=compute, implementation=implementation
    )
    assert np.isnan(oracle.values(out[0, :, :, 3])).tolist() == [[True, True, False]] * queries


def test_it_is_a_drop_in_for_jax(rng, implementation):
    operands = [x[0] for x in qkv(rng, 1, 20, 20, 4, 2, 16, jnp.float32)]
    options = {"is_causal": True, "local_window_size": 3, "mask": np.tri(20, dtype=bool), "return_residual": True}
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(*operands, **options)
    results = jbs.dot_product_attention(*operands, **options, implementation=implementation)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=8 * precision(implementation), strict=True)


@pytest.mark.parametrize("shape", [(0, 3, 3), (1, 0, 3), (2, 3, 0)])
@COMPUTES
def test_empty_operands(rng, shape, compute):
    out = jbs.dot_product_attention(*qkv(rng, *shape, 2, 1, 8), sinks=jnp.zeros(2), compute=compute)
    np.testing.assert_array_equal(out, np.zeros((*shape[:2], 2, 8), jnp.bfloat16), strict=True)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8_row"])
@pytest.mark.parametrize("queries", [4, 256])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_packed_operands_cost_no_more_than_twice_the_error_of_bfloat16(rng, backend, format, queries):
    query, key, value = qkv(rng, 1, queries, 1024, 8, 2, 128, format=format)
    expected = Attention.of(4 * query, key, value)
    plain = jax.nn.dot_product_attention(4 * query, jbs.dequantize(key), jbs.dequantize(value))
    out = jbs.dot_product_attention(4 * query, key, value, implementation=backend)
    assert expected.relative_error(out) <= 2 * expected.relative_error(plain)


@pytest.mark.parametrize("offset", [0, 100])
def test_the_error_of_eight_bits(rng, implementation, offset):
    query, key, value = qkv(rng, 1, 256, 1024, 2, 1, 128, jnp.float32)
    key = key.at[..., ::16].add(offset)
    out = jbs.dot_product_attention(query, key, value, compute="fp8", implementation=implementation)
    assert 0.02 < Attention.of(query, key, value).relative_error(out) < 0.06


def test_values_that_recur_do_not_round_alike(rng, implementation):
    """JAX draws bfloat16 normals from 128 values, whose rounding errors would not average out over the keys."""
    query, key, _ = qkv(rng, 1, 16, 8192, 1, 1, 128)
    value = jax.random.normal(jax.random.key(0), key.shape, jnp.bfloat16)
    out = jbs.dot_product_attention(query, key, value, compute="fp8", implementation=implementation)
    assert Attention.of(query, key, value).relative_error(out) < 0.06


def test_eight_bits_on_a_real_model(implementation):
    activations = np.load(pathlib.Path(__file__).parent / "fixtures/smollm2_attention.npy").view(jnp.bfloat16)
    operands = np.split(activations[None], [3, 4], axis=2)
    out = jbs.dot_product_attention(*operands, is_causal=True, compute="fp8", implementation=implementation)
    assert Attention.of(*operands, is_causal=True).relative_error(out) < 0.06


def test_back_ends_round_to_eight_bits_alike(rng, implementation):
    attend = functools.partial(
        jbs.dot_product_attention, *qkv(rng, 1, 256, 1024, 2, 1, 128, jnp.float32), compute="fp8"
    )
    out, defined = attend(implementation=implementation), attend(implementation="reference")
    assert jnp.linalg.norm(out - defined) < 0.002 * jnp.linalg.norm(defined)


@COMPUTES
class TestKnownFaults:
    @staticmethod
    def attend(implementation, compute, logits, values=None, **options):
        key = jnp.zeros((1, len(logits), 1, 64), jnp.bfloat16).at[0, :, 0, 0].set(np.asarray(logits, jnp.bfloat16))
        value = jnp.broadcast_to(np.reshape(1 if values is None else values, (-1, 1, 1)), key.shape).astype(key.dtype)
        query = jnp.zeros((1, 1, 1, 64), jnp.bfloat16).at[..., 0].set(np.any(logits))
        options |= {"scale": 1, "compute": compute, "implementation": implementation}
        return oracle.values(jbs.dot_product_attention(query, key, value, **options))

    def test_a_long_sum_keeps_its_terms(self, implementation, compute):
        assert (self.attend(implementation, compute, np.zeros(131072)) == 1).all()

    @pytest.mark.parametrize("logits", [[0] + [-8] * 4095, np.arange(4096) / 16, np.arange(4096) / -16])
    def test_small_probabilities_do_not_underflow(self, implementation, compute, logits):
        assert (self.attend(implementation, compute, logits) == 1).all()

    def test_a_faint_tail_keeps_its_weight(self, implementation, compute):
        out = self.attend(implementation, compute, [0] + [-12] * 131071, [0] + [1] * 131071)
        np.testing.assert_allclose(out, 1 / (1 + math.exp(12) / 131071), rtol=0.03 if compute else 2**-7)

    def test_a_sink_counts_once(self, implementation, compute):
        assert (self.attend(implementation, compute, np.zeros(4096), sinks=jnp.log(jnp.full(1, 4096.0))) == 0.5).all()


X = np.ones((2, 3, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": X[0, 0]}, ValueError, "must be [B, tokens, heads, H]"),
        ({"query": X[:, :, :3]}, ValueError, "query must be [2, T, a multiple of 4, 8]"),
        ({"query": X.astype(np.int32)}, TypeError, "the dtype of query"),
        ({"value": X[:, :2]}, ValueError, "key and value must have one shape"),
        ({"bias": np.ones((3, 2))}, ValueError, "bias must broadcast to [B, N, T, S] = (2, 4, 3, 3)"),
        ({"mask": np.ones(3)}, TypeError, "mask must hold booleans"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"logits_soft_cap": 0}, ValueError, "must be positive"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "a pair of left and right"),
        ({"sinks": np.ones(2)}, ValueError, "a logit for each query head"),
        ({"segment_ids": np.ones((2, 4), int)}, ValueError, "segment_ids must be (2, 3)"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, TypeError, "must hold integers"),
        ({"compute": "int8"}, ValueError, 'must be None or "fp8"'),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jbs.dot_product_attention(**{"query": X, "key": X, "value": X, **changes})


def test_keys_blocked_along_the_heads_are_refused():
    with pytest.raises(ValueError, match="quantize it with axis=-1"):
        jbs.dot_product_attention(X, jbs.quantize(X, "mxfp8", axis=-2), X)
