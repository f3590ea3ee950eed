"""Checks the contract of `dot_product_attention` on every back end."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.marks import GPU_BACKENDS
from support.operands import normal
from support.oracles import oracle
from support.oracles.attention_oracle import EIGHT_BITS, Attention, every_option, precision, qkv
from support.paths import FIXTURES

pytestmark = pytest.mark.every_isa

COMPUTES = pytest.mark.parametrize("compute", [None, "fp8"])
GFX950_SAMPLE = pytest.mark.gfx950_sample
# An NVIDIA GPU runs few queries on its decode kernel, and many on its flash kernel.
FEW_AND_MANY_QUERIES = [pytest.param(2, None, marks=GFX950_SAMPLE), (140, None), (140, "fp8")]


def host_qkv(*arguments):
    """Returns `qkv` as NumPy arrays, which a test can change without compiling anything."""
    return [np.array(x) for x in qkv(*arguments)]


def check(implementation, *operands, compute=None, **options):
    """Asserts that the output and the log-sum-exp agree with the oracle's."""
    expected = Attention.of(*operands, **options)
    out, residual = jbs.dot_product_attention(
        *operands, **options, compute=compute, return_residual=True, implementation=implementation
    )
    assert out.dtype == residual.dtype == operands[0].dtype
    expected.check(out, EIGHT_BITS if compute else precision(implementation, out.dtype))
    rounding, tolerance = float(jnp.finfo(out.dtype).eps), 0.2 if compute else 4 * precision(implementation, out.dtype)
    np.testing.assert_allclose(oracle.values(residual), expected.log_sum_exp, rtol=rounding, atol=tolerance)


# Each case has the sizes (B, T, S, N, K, H), the dtype and the options.
SHAPES_AND_WINDOWS = {
    "causal GQA": ((2, 300, 300, 4, 2, 128), jnp.bfloat16, {"is_causal": True}),
    "float16 MQA": ((1, 130, 257, 3, 1, 64), jnp.float16, {}),
    "soft cap": ((1, 200, 140, 2, 2, 256), jnp.bfloat16, {"is_causal": True, "logits_soft_cap": 2.0}),
    "one query": ((2, 1, 777, 6, 2, 80), jnp.float32, {"scale": 0.3}),
    "window": ((1, 400, 400, 1, 1, 7), jnp.float32, {"local_window_size": 20}),
    "window before the query": ((1, 300, 100, 2, 1, 160), jnp.bfloat16, {"local_window_size": (10, -1)}),
}


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("name", "compute"),
    [
        pytest.param(*case, marks=GFX950_SAMPLE) if case == ("float16 MQA", None) else case
        for case in itertools.product(SHAPES_AND_WINDOWS, [None, "fp8"])
    ],
)
def test_shapes_and_windows(rng, implementation, name, compute):
    shape, dtype, options = SHAPES_AND_WINDOWS[name]
    check(implementation, *qkv(rng, *shape, dtype), **options, compute=compute)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("queries", "compute"),
    [pytest.param(3, None, marks=GFX950_SAMPLE), (200, None), pytest.param(200, "fp8", marks=GFX950_SAMPLE)],
)
def test_every_option_at_once(rng, implementation, queries, compute):
    check(implementation, *qkv(rng, 2, queries, 333, 4, 2, 64), **every_option(rng, queries, 333), compute=compute)


@pytest.mark.parametrize(
    "format", [pytest.param(name, marks=GFX950_SAMPLE) if name == "nvfp4" else name for name in oracle.FORMATS]
)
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


@pytest.mark.parametrize(("queries", "compute"), FEW_AND_MANY_QUERIES)
def test_slots_past_a_length_may_hold_nan(rng, implementation, queries, compute):
    lengths = {"query_seq_lengths": np.array([queries, 1, 2, 0]), "key_value_seq_lengths": np.array([131, 300, 0, 7])}
    clean = qkv(rng, 4, queries, 300, 2, 1, 64)
    dirty = [
        np.where((np.arange(x.shape[1]) < length[:, None])[..., None, None], x, np.array(np.nan, x.dtype))
        for x, length in zip(clean, [*lengths.values(), lengths["key_value_seq_lengths"]], strict=True)
    ]
    check(implementation, *dirty, **lengths, compute=compute)
    attend = functools.partial(
        jbs.dot_product_attention, **lengths, compute=compute, return_residual=True, implementation=implementation
    )
    jax.tree.map(np.testing.assert_array_equal, attend(*dirty), attend(*clean))


@pytest.mark.parametrize(("queries", "compute"), [(2, None), (140, None), (140, "fp8")])
def test_a_visible_nan_reaches_its_own_head_alone(rng, implementation, queries, compute):
    query, key, value = host_qkv(rng, 1, queries, 200, 3, 3, 64)
    key[0, 77, 0, 3] = value[0, 150, 1, 3] = np.nan
    out = jbs.dot_product_attention(
        query, *(jbs.quantize(x, "mxfp4") for x in (key, value)), compute=compute, implementation=implementation
    )
    assert np.isnan(oracle.values(out)[0, :, :, 3]).tolist() == [[True, True, False]] * queries


@pytest.mark.parametrize(("queries", "compute"), FEW_AND_MANY_QUERIES)
def test_the_lowest_biases_mean_what_they_do_in_jax(rng, implementation, queries, compute):
    """Such biases absorb the logits, and the greater of two takes all the weight. Only minus infinity masks a key."""
    (query, key, value), lowest = host_qkv(rng, 1, queries, 200, 4, 1, 64, jnp.float32), jnp.finfo(jnp.float32).min
    bias = np.full((4, 1, 200), lowest)
    bias[1, :, 150:], bias[2, :, :50], bias[3, :, 20:] = 0.7 * lowest, -np.inf, 0
    out, residual = jbs.dot_product_attention(
        query, key, value, bias, compute=compute, return_residual=True, implementation=implementation
    )
    is_first_three = np.arange(4)[:, None] < 3
    expected = Attention.of(query * ~is_first_three[None, None], key, value, mask=bias == bias.max(-1, keepdims=True))
    expected.check(out, EIGHT_BITS if compute else precision(implementation, jnp.float32))
    np.testing.assert_allclose(np.asarray(residual)[0, :, :3], np.tile(bias[:3].max(-1).T, (queries, 1)), rtol=1e-6)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("queries", [1, 130])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "mxfp8"])
def test_extreme_mx_scales(rng, implementation, format, queries):
    """Each head has different scales, and the last has both moderate and extreme ones among its values."""
    powers = np.array([-100, -70, -56, -50, 55, 66, 100, 0])
    query, key, value = (oracle.values(x) for x in qkv(rng, 1, queries, 300, 8, 8, 64))
    magnitudes = 2.0 ** powers[None, None, :, None]
    value[:, 200:230, -1, 32:] *= 2.0**100
    key, value = (jbs.quantize((x * magnitudes).astype(np.float32), format) for x in (key, value))
    check(implementation, jnp.asarray(query / magnitudes, jnp.bfloat16), key, value)


def test_it_is_a_drop_in_for_jax(rng, implementation):
    operands = [x[0] for x in host_qkv(rng, 1, 20, 20, 4, 2, 16, jnp.float32)]
    options = {"is_causal": True, "local_window_size": 3, "mask": np.tri(20, dtype=bool), "return_residual": True}
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(*operands, **options)
    results = jbs.dot_product_attention(*operands, **options, implementation=implementation)
    for result, from_jax in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, from_jax, atol=8 * precision(implementation, jnp.float32), strict=True)


@pytest.mark.parametrize("shape", [(0, 3, 3), (1, 0, 3), (2, 3, 0)])
@COMPUTES
def test_empty_operands(rng, shape, compute):
    out = jbs.dot_product_attention(*qkv(rng, *shape, 2, 1, 8), sinks=np.zeros(2, np.float32), compute=compute)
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
def test_the_error_of_fp8(rng, implementation, offset):
    query, key, value = host_qkv(rng, 1, 256, 1024, 2, 1, 128, jnp.float32)
    key[..., ::16] += offset
    out = jbs.dot_product_attention(query, key, value, compute="fp8", implementation=implementation)
    assert 0.02 < Attention.of(query, key, value).relative_error(out) < 0.06


def test_values_that_recur_do_not_round_alike(rng, implementation):
    """JAX draws bfloat16 normals from 128 values, whose rounding errors would not average out over the keys."""
    query, key, _ = qkv(rng, 1, 16, 8192, 1, 1, 128)
    value = jax.random.normal(jax.random.key(0), key.shape, jnp.bfloat16)
    out = jbs.dot_product_attention(query, key, value, compute="fp8", implementation=implementation)
    assert Attention.of(query, key, value).relative_error(out) < 0.06


def test_fp8_on_a_real_model(implementation):
    """Attention stays in FP8, though the model's first key is an outlier. Larger later keys do not break the bound."""
    activations = np.load(FIXTURES / "smollm2_attention.npy").view(jnp.bfloat16)
    query, key, value = np.split(activations[None], [3, 4], axis=2)
    attend = functools.partial(jbs.dot_product_attention, is_causal=True, compute="fp8", implementation=implementation)
    assert 0.01 < Attention.of(query, key, value, is_causal=True).relative_error(attend(query, key, value)) < 0.06
    seen = query.shape[1] * 3 // 5
    expected = Attention.of(query[:, :seen], key, value, is_causal=True)
    for factor in 1.5, 2, 3, 5:
        larger = key.copy()
        larger[:, seen:] *= factor
        assert expected.relative_error(np.asarray(attend(query, larger, value))[:, :seen]) < 0.06


CAUSAL, SEGMENTS = {"is_causal": True}, {"segment_ids": np.arange(256)[None] // 100}
EVEN_KEYS = np.arange(256)[None] % 2 == 0


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("options", "masked", "unaffected"),
    [
        (SEGMENTS, np.s_[100:], np.s_[:100]),
        (CAUSAL, np.s_[150:], np.s_[:150]),
        (CAUSAL, np.s_[255:], np.s_[:255]),
        ({"local_window_size": (40, 0)}, np.s_[:30], np.s_[70:]),
        ({"mask": EVEN_KEYS}, np.s_[1::2], np.s_[:]),
        ({"bias": np.where(EVEN_KEYS, 0, -np.inf).astype(np.float32)}, np.s_[1::2], np.s_[:]),
    ],
    ids=["segments", "causal", "last", "window", "mask", "bias"],
)
def test_fp8_keeps_its_bound_beside_large_masked_tokens(rng, implementation, options, masked, unaffected):
    """Each sequence masks something different: larger keys, keys with another mean, larger values, or NaN."""
    query, key, value = (x.repeat(9, axis=0) for x in host_qkv(rng, 1, 256, 256, 2, 1, 64))
    expected = Attention.of(query[:1], key[:1], value[:1], **options).out[0, unaffected]
    for sequence, factor in enumerate((2, 4, 100, 1e30)):
        key[sequence, masked] *= factor
    key[4, masked] += 20
    for sequence, factor in enumerate((300, 1e4, 1e30), start=5):
        value[sequence, masked] *= factor
    key[8, masked] = 0 if "bias" in options else np.nan  # NaN plus any bias is NaN
    out = jbs.dot_product_attention(query, key, value, **options, compute="fp8", implementation=implementation)
    errors = np.linalg.norm((oracle.values(out)[:, unaffected] - expected).reshape(9, -1), axis=1)
    np.testing.assert_array_less(errors, 0.06 * np.linalg.norm(expected))


def test_ordinary_inputs_stay_in_fp8(rng, implementation):
    """A tile of queries that was recomputed in higher precision, as for outliers, would have too small an error."""
    operands = qkv(rng, 1, 384, 384, 2, 1, 64)
    options = {"is_causal": True, "segment_ids": np.arange(384)[None] // 150}
    out, expected = (
        jbs.dot_product_attention(*operands, **options, compute="fp8", implementation=implementation),
        Attention.of(*operands, **options).out,
    )
    by_tile = [np.linalg.norm(x.reshape(3, 128, 2, 64), axis=(1, 3)) for x in (oracle.values(out) - expected, expected)]
    np.testing.assert_array_less(0.02 * by_tile[1], by_tile[0])


def test_back_ends_round_to_fp8_alike(rng, implementation):
    attend = functools.partial(
        jbs.dot_product_attention, *qkv(rng, 1, 256, 1024, 2, 1, 128, jnp.float32), compute="fp8"
    )
    out, reference = (oracle.values(attend(implementation=name)) for name in (implementation, "reference"))
    assert np.linalg.norm(out - reference) < 0.002 * np.linalg.norm(reference)


@COMPUTES
class TestKnownFaults:
    """These tests look for the known ways in which a softmax over many keys loses or repeats terms."""

    @staticmethod
    def attend(implementation, compute, logits, values=1, **options):
        """Returns the output for one query, given each key's logit and the number that fills its value."""
        query, key = (np.zeros((1, tokens, 1, 64), jnp.bfloat16) for tokens in (1, len(logits)))
        query[..., 0], key[0, :, 0, 0] = float(np.any(logits)), np.asarray(logits, jnp.bfloat16)
        value = np.broadcast_to(np.reshape(values, (-1, 1, 1)), key.shape).astype(key.dtype, order="C")
        options |= {"scale": 1, "compute": compute, "implementation": implementation}
        return oracle.values(jbs.dot_product_attention(query, key, value, **options))

    def test_a_long_sum_keeps_its_terms(self, implementation, compute):
        assert (self.attend(implementation, compute, np.zeros(131072)) == 1).all()

    @pytest.mark.parametrize(
        "logits",
        [[0] + [-8] * 4095, np.arange(4096) / 16, np.arange(4096) / -16],
        ids=["one peak", "rising", "falling"],
    )
    def test_small_probabilities_do_not_underflow(self, implementation, compute, logits):
        assert (self.attend(implementation, compute, logits) == 1).all()

    def test_a_faint_tail_keeps_its_weight(self, implementation, compute):
        out = self.attend(implementation, compute, [0] + [-12] * 131071, [0] + [1] * 131071)
        np.testing.assert_allclose(out, 1 / (1 + math.exp(12) / 131071), rtol=0.03 if compute else 2**-7)

    def test_a_sink_counts_once(self, implementation, compute):
        assert (self.attend(implementation, compute, np.zeros(4096), sinks=np.log(np.float32([4096]))) == 0.5).all()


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
