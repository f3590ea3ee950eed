"""Tests `quantize`, `dequantize` and `fake_quantize` against the formats' definitions, and against torchao's bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.operands import random_weight
from support.oracles import oracle
from support.paths import FIXTURES

pytestmark = pytest.mark.every_isa

TORCHAO = dict(np.load(FIXTURES / "quantize.npz"))


def row(*values, length=32):
    """Returns a matrix of one row: `values`, and then zeros."""
    return np.array([[*values, *[0] * (length - len(values))]], np.float32)


@pytest.mark.parametrize("rule", ["floor", "rceil"])
@pytest.mark.parametrize("format", [name for name in oracle.MX if name != "mxint8"])
def test_mx_bytes_match_torchao(format, rule):
    q = jbs.quantize(TORCHAO["x"], format, scale_rule=rule)
    np.testing.assert_array_equal(q.to_packed().scales, TORCHAO[f"{format}.{rule}.scales"], strict=True)
    expected = TORCHAO[f"{format}.{rule}.values"]
    np.testing.assert_array_equal(np.asarray(jbs.dequantize(q)).view(np.uint32), expected.view(np.uint32))


def test_nvfp4_bytes_match_torchao():
    q = jbs.quantize(TORCHAO["x_nvfp4"], "nvfp4")
    np.testing.assert_array_equal(q.to_packed().scales, TORCHAO["nvfp4.scales"], strict=True)
    np.testing.assert_array_equal(q.to_packed().tensor_scale, np.full(32, TORCHAO["nvfp4.tensor_scale"]), strict=True)
    # torchao multiplies the two scales first, which can move the last bit.
    np.testing.assert_array_max_ulp(np.asarray(jbs.dequantize(q)), TORCHAO["nvfp4.values"], 1)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_elements_round_once_to_nearest_even(rng, format):
    """The inputs are the rounding boundaries under the chosen scales, and their float32 neighbours."""
    grid = oracle.FORMATS[format].grid
    x = (rng.standard_normal((130, 256)) * 2.0 ** rng.integers(-6, 6, (130, 1))).astype(np.float32)
    scales = oracle.element_scales(jbs.quantize(x, format))
    near = (rng.choice((grid[:-1] + grid[1:]) / 2, x.shape) * scales).astype(np.float32)
    near = (near.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32)).view(np.float32)
    x = np.where(near < np.abs(x), np.copysign(near, x), x)
    q = jbs.quantize(x, format)
    scales = oracle.element_scales(q)
    np.testing.assert_array_equal(oracle.values(q), oracle.round_to_grid(x / scales, grid) * scales)


@pytest.mark.parametrize("rule", ["rceil", "floor", "even"])
@pytest.mark.parametrize("format", oracle.MX)
def test_mx_scale_rules(rng, format, rule):
    grid = oracle.FORMATS[format].grid
    edges = np.array([grid[-1], 1, 1.75, 1.875, 1.9375, 2 - 2.0**-7], np.float32).view(np.int32)
    amax = (edges[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).ravel()
    amax = np.outer(2.0 ** np.array([-140, -126, -30, 0, 90]), amax).ravel().astype(np.float32)
    exact, max_exponent = amax.astype(np.float64), np.floor(np.log2(grid[-1]))
    if rule == "even":
        step = 2 ** np.floor(np.log2(exact)) * (grid[-1] - grid[-2]) / 2**max_exponent
        exact = np.floor(exact / step + 0.5) * step
    exponent = np.ceil(np.log2(exact / grid[-1])) if rule == "rceil" else np.floor(np.log2(exact)) - max_exponent
    scales = jbs.quantize(amax[:, None], format, scale_rule=rule).to_packed().scales
    np.testing.assert_array_equal(scales[:, 0], np.maximum(exponent + 127, 0))


def test_float_scales_are_correctly_rounded(rng):
    x = (rng.standard_normal((2, 200, 300)) * 10.0 ** rng.integers(-20, 20, (2, 1, 1))).astype(np.float32)
    amax = np.abs(x).astype(np.float64)

    def scales(format, **options):
        packed = jbs.quantize(x, format, **options).to_packed()
        return packed.scales if packed.tensor_scale is None else packed.tensor_scale

    def expect(actual, block_amax, largest):
        np.testing.assert_array_equal(actual, np.broadcast_to((block_amax / largest).astype(np.float32), actual.shape))

    expect(scales("fp8_row")[..., 0], amax.max(2), 448)
    expect(scales("fp8_1x128")[..., 2], amax[..., 256:].max(2), 448)
    expect(scales("fp8_128x128")[:, 1, 0], amax[:, 128:, :128].max((1, 2)), 448)
    expect(scales("nvfp4"), amax.max((1, 2))[:, None], 2688)
    expect(scales("nvfp4", tensor_scale="row"), amax.max(2), 2688)


@pytest.mark.parametrize(
    ("format", "rule", "percent"),
    [
        ("mxfp4", "floor", 11.50),
        ("mxfp4", "rceil", 11.54),
        ("mxfp4", "even", 11.18),
        ("mxfp6_e2m3", None, 2.83),
        ("mxfp6_e3m2", None, 5.28),
        ("mxfp8", "floor", 2.94),
        ("mxfp8", None, 2.65),
        ("nvfp4", None, 9.50),
        ("nvfp4", "mse", 8.12),
        ("fp8_1x128", None, 2.57),
    ],
)
def test_error_on_normal_values(rng, format, rule, percent):
    x = rng.standard_normal((1024, 1024), np.float32)
    error = np.linalg.norm(oracle.values(jbs.quantize(x, format, scale_rule=rule)) - x) / np.linalg.norm(x)
    assert 100 * error == pytest.approx(percent, rel=0.02)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxint8", "nvfp4"])
def test_mse_is_no_worse_than_any_rule_in_any_block(rng, format):
    x = rng.standard_t(3, (64, 256)).astype(np.float32)

    def errors(rule):
        miss = oracle.values(jbs.quantize(x, format, scale_rule=rule)) - x
        return (miss**2).reshape(-1, 16 if format == "nvfp4" else 32).sum(axis=1)

    for rule in ["nearest"] if format == "nvfp4" else ["rceil", "floor", "even"]:
        assert (errors("mse") <= errors(rule) * (1 + 1e-3)).all()


def test_ties_and_double_rounding():
    ties = jbs.fake_quantize(row(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5), "mxfp4")
    assert ties[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]
    assert jbs.fake_quantize(row(448, 1.0625001), "mxfp8")[0, 1] == 1.125


@pytest.mark.parametrize(("rule", "expected"), [("floor", 448), ("rceil", 512)])
def test_overflow_saturates(rule, expected):
    assert (jbs.fake_quantize(np.full(32, 500, np.float32), "mxfp8", scale_rule=rule) == expected).all()


def test_jit_keeps_the_rounding():
    rounded = jax.jit(lambda x: jbs.fake_quantize(x, "nvfp4", tensor_scale=1.0))(jnp.array([10.0, 20, 30, 40]))
    assert rounded.tolist() == [9.75, 19.5, 26, 39]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_zero_and_tiny_blocks_stay_finite(format):
    x = np.zeros((2, 3, 64), np.float32)
    x[0, 1], x[0, 2] = 1e-38, 1.0
    for run in (jbs.fake_quantize, jax.jit(jbs.fake_quantize, static_argnums=1)):
        result = np.asarray(run(x, format))
        assert np.isfinite(result).all()
        assert (result[x == 0] == 0).all()
    assert (jax.grad(lambda x: jbs.fake_quantize(x, format).sum())(x) == 1).all()


@pytest.mark.parametrize("format", oracle.MX)
def test_the_largest_mx_scale_clips_and_does_not_overflow(format):
    grid, x = oracle.FORMATS[format].grid, row(np.finfo(np.float32).max, np.finfo(np.float32).min)
    largest = grid[-1] * 2.0 ** (127 - np.floor(np.log2(grid[-1])))
    for rule in ("rceil", "floor", "even", "mse"):
        np.testing.assert_array_equal(oracle.values(jbs.quantize(x, format, scale_rule=rule)), row(largest, -largest))


def test_a_zero_times_the_largest_quantized_value_is_zero(implementation):
    w = jbs.quantize(np.array([[jnp.finfo(jnp.bfloat16).min] * 32 + [1] * 32], jnp.bfloat16).T, "mxfp4", axis=0)
    x = np.array([[0] * 32 + [1] * 32], jnp.bfloat16)
    assert jnp.isfinite(jbs.matmul(x, w, implementation=implementation)).all()


def test_only_an_arrays_own_dtype_saturates():
    q = jbs.quantize(np.full(32, 60000, np.float16), "mxfp4")
    assert (jbs.dequantize(q) == 65504).all()
    assert (jbs.dequantize(q, jnp.float32) == 65536).all()
    assert jnp.isinf(jbs.dequantize(jbs.quantize(np.full(32, 70000, np.float32), "mxfp8"), jnp.float16)).all()


def test_a_quantized_result_saturates_only_where_rounding_overflows(implementation):
    y = np.array([[60000], [-1e6]], np.float32)
    q = jbs.apply_epilogue(None, y, out_dtype=jnp.float16, out_format="mxfp4", implementation=implementation)
    assert jbs.dequantize(q, implementation=implementation).tolist() == [[65504], [-np.inf]]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_nan_and_inf_spoil_only_their_block(rng, format):
    definition = oracle.FORMATS[format]
    clean = rng.uniform(-1, 1, (256, 256)).astype(np.float32)
    clean[-1, -1] = 2
    x, spoiled = clean.copy(), np.zeros(clean.shape, bool)
    x[0, 0], x[128, 0] = np.nan, -np.inf
    for first in (0, 128):
        spoiled[first : first + definition.block_rows, : definition.block] = True
    if format == "fp8_row":
        spoiled[[0, 128]] = True
    np.testing.assert_array_equal(
        jbs.fake_quantize(x, format), np.where(spoiled, np.nan, jbs.fake_quantize(clean, format))
    )


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_either_axis_and_a_short_last_block(rng, format):
    x = rng.standard_normal((2, 133, 5)).astype(jnp.bfloat16)
    q = jbs.quantize(x, format, axis=1)
    assert (q.shape, q.axis, q.dtype) == (x.shape, -2, jnp.bfloat16)
    padded = jbs.quantize(np.pad(x.swapaxes(1, 2).astype(np.float32), [(0, 0), (0, 0), (0, 123)]), format)
    np.testing.assert_array_equal(oracle.values(q), oracle.values(padded)[..., :133].swapaxes(1, 2))


@pytest.mark.parametrize("format", marked(["mxfp6", "nvfp4", "fp8_128x128", "fp8_row"], slow=["mxfp6", "fp8_row"]))
@pytest.mark.parametrize("shape", [(0, 40), (3, 0)])
def test_empty_arrays(format, shape):
    q = jbs.prepare(jbs.quantize(np.zeros(shape, np.float32), format))
    assert q.shape == jbs.dequantize(q).shape == shape


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_dequantize_matches_the_oracle(rng, format):
    q = random_weight(rng, format, 2, 150, 131)
    np.testing.assert_array_equal(jbs.dequantize(q, jnp.float32), oracle.values(q).astype(np.float32))
    assert jbs.dequantize(q).dtype == jnp.bfloat16


@pytest.mark.parametrize("format", [*oracle.MX, "nvfp4"])
def test_dequantize_every_code_under_every_scale(format):
    definition = oracle.FORMATS[format]
    codes = np.tile(np.arange(256) % len(definition.values), (256, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(256 // definition.block, axis=1)
    q = jbs.from_packed(oracle.pack(codes, definition.bits), scales, format)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(jbs.dequantize(q, jnp.float32), oracle.values(q).astype(np.float32))


def test_stochastic_rounding_is_unbiased_and_keyed():
    x = np.tile(np.array([6, *[2.4] * 15], np.float32), (4096, 1))

    def draw(seed):
        return np.asarray(jbs.fake_quantize(x, "nvfp4", tensor_scale=1.0, key=jax.random.key(seed)))

    assert set(np.unique(draw(0))) == {2, 3, 6}
    assert draw(0)[:, 1:].mean() == pytest.approx(2.4, abs=0.01)
    assert (draw(0) == draw(0)).all()
    assert (draw(0) != draw(1)).any()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128"])
def test_vmap_quantizes_each_matrix(rng, format):
    x = rng.standard_normal((3, 40, 9), np.float32)
    oracle.assert_same_bytes(jax.vmap(lambda x: jbs.quantize(x, format, axis=0))(x), jbs.quantize(x, format, axis=1))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_1x128"])
def test_differentiating_through_quantize_is_refused(format):
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda x: jbs.dequantize(jbs.quantize(x, format)).sum())(jnp.ones(32))


def test_a_bad_traced_tensor_scale_gives_nan():
    result = jax.jit(lambda scale: jbs.fake_quantize(jnp.ones(16), "nvfp4", tensor_scale=scale))(0.0)
    assert jnp.isnan(result).all()
