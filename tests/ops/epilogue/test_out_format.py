"""Tests that `out_format` writes the bytes that `quantize` gives for the float32 result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.generators.epilogue_cases import eighths, operands
from support.operands import normal, random_weight
from support.oracles import oracle


def assert_quantized(result, values, format, **options):
    expected = jbs.quantize(values, format, **options)
    assert (result.format, result.shape, result.axis) == (expected.format, expected.shape, -1)
    for got, wanted in zip(result.to_packed(), expected.to_packed(), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def hard_values(rng, format):
    """Returns rows that hold every binade, subnormals, non-finite blocks, and values on and beside every tie."""
    spread = rng.standard_normal((278, 128)) * 2.0 ** np.arange(-152, 126)[:, None]
    special = np.tile(rng.standard_normal(128), (6, 1))
    special[:3, 5], special[3], special[4], special[5, 9] = (np.nan, np.inf, -np.inf), 0.0, -0.0, 3.4e38
    binades = 2.0 ** np.array([-127, -126, 0, 127])
    edges = binades.repeat(32)[:, None] * rng.uniform(0.5, 1, (128, 128))
    edges[:, ::16] = np.outer(binades, np.linspace(1, 2, 33)[1:] - 1 / 64).reshape(-1, 1)

    grid = oracle.FORMATS[format].grid
    scales = np.concatenate([rng.uniform(0.5, 2, 96), 2.0 ** rng.integers(-9, 9, 32)]).astype(np.float32)[:, None]
    ties = rng.choice((grid[1:] + grid[:-1]) / 2, (128, 128)) * rng.choice([-1, 1], (128, 128))
    ties[:, ::16] = grid[-1]
    ties = (ties * scales).astype(np.float32)
    beside = np.nextafter(ties, ties * rng.integers(0, 3, ties.shape).astype(np.float32))
    return np.concatenate([spread, special, edges, ties, beside, ties * 2.0**-110, ties * 2.0**100]).astype(np.float32)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_hard_values(rng, epilogue_backend, format):
    y = hard_values(rng, format)
    assert_quantized(jbs.apply_epilogue(None, y, out_format=format, implementation=epilogue_backend), y, format)


@pytest.mark.parametrize("choice", ["row", "scalar", "traced"])
def test_tensor_scales(rng, epilogue_backend, choice):
    y = hard_values(rng, "nvfp4")
    traced = np.abs(y[:, 0]) / rng.choice([6, 6 * 1.75, 700], len(y)).astype(np.float32)  # zero, NaN and subnormals too

    @jax.jit
    def both(y, traced):
        scale = {"row": "row", "scalar": 0.37, "traced": traced}[choice]
        fused = jbs.apply_epilogue(None, y, out_format="nvfp4", out_tensor_scale=scale, implementation=epilogue_backend)
        return fused, jbs.quantize(y, "nvfp4", tensor_scale=scale)

    oracle.assert_same_bytes(*both(y, traced))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("format", "m", "n"),
    marked(
        [(format, m, n) for format in oracle.FORMATS for m, n in [(1, 2), (19, 330), (300, 1024)]],
        thorough=[(format, 300, 1024) for format in oracle.FORMATS],
        gfx950_sample=[("nvfp4", 19, 330)],
    ),
)
def test_after_a_matmul(rng, implementation, format, m, n):
    x, w = normal(rng, m, 520), random_weight(rng, "nvfp4", 520, n)
    residual = eighths(rng, m, n, dtype=jnp.bfloat16)
    run = functools.partial(jbs.matmul, x, w, implementation=implementation)
    run = functools.partial(run, epilogue=lambda y: (jbs.swiglu(y), jax.nn.gelu(y) + residual))
    for result, values in zip(run(out_format=format), run(out_dtype=jnp.float32), strict=True):
        assert result.dtype == jnp.bfloat16
        assert_quantized(result, values, format)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("m", [19, 90, 160])
def test_a_tile_chosen_to_hold_whole_blocks_has_the_same_accumulators_on_sm90(rng, m):
    x = normal(rng, m, 520)
    w = random_weight(rng, "nvfp4", 520, 25000)
    run = functools.partial(jbs.matmul, x, w, implementation="sm90")
    assert_quantized(run(out_format="fp8_1x128"), run(out_dtype=jnp.float32), "fp8_1x128")


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8_1x128"])
def test_short_blocks_transposes_and_remainders(rng, epilogue_backend, format):
    x, w, y = operands(rng, (2, 37, 64), (2, 64, 70))
    options = {"tensor_scale": np.array([0.01, 0.02])} if format == "nvfp4" else {}

    def epilogue(y):
        return y + 1, y[..., ::2] * y[..., 1::2], y.mT, jnp.sort(y), y > 0

    *results, mask = jbs.matmul(
        x,
        w,
        epilogue=epilogue,
        out_format=format,
        out_tensor_scale=options.get("tensor_scale"),
        implementation=epilogue_backend,
    )
    np.testing.assert_array_equal(mask, y > 0)
    for result, values in zip(results, epilogue(jnp.float32(y)), strict=False):
        assert_quantized(result, values, format, **options)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_under_vmap_each_matrix_has_its_own_scales(rng, implementation, format):
    (x, w, y), gains = operands(rng, (3, 5, 64), (64, 40)), jnp.array([1.0, 8.0, 64.0])

    def layer(x, gain):
        return jbs.matmul(x, w, epilogue=lambda y: gain * y, out_format=format, implementation=implementation)

    assert_quantized(jax.vmap(layer)(x, gains), jnp.float32(y) * gains[:, None, None], format)


def test_one_layer_feeds_the_next(rng, implementation):
    x = normal(rng, 9, 96)
    gate, up, down = (random_weight(rng, "mxfp4", k, n) for k, n in ((96, 80), (96, 80), (80, 96)))
    matmul = functools.partial(jbs.matmul, implementation=implementation)
    hidden = matmul(x, jbs.prepare(jbs.interleave(gate, up)), epilogue=jbs.swiglu, out_format="mxfp8")
    assert matmul(hidden, down).dtype == jnp.bfloat16
    oracle.assert_product(matmul(hidden, down), hidden, down, is_tight=False)
    oracle.assert_product(matmul(hidden, down, precision="highest"), hidden, down)
