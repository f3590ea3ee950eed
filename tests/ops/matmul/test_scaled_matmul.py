"""Tests `scaled_matmul`, which takes the arguments of `jax.nn.scaled_matmul`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.oracles import oracle

E4M3, E5M2, E8M0, E2M1 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu, jnp.float4_e2m1fn


def scaled_operand(rng, rows, dtype, scale_dtype, block):
    """Returns the elements, the scales and the float64 values of a `[2, rows, 256]` operand."""
    elements = (2 * rng.standard_normal((2, rows, 256))).astype(dtype)
    scales = (2.0 ** rng.uniform(-3, 3, (2, rows, 256 // block))).astype(scale_dtype)
    return elements, scales, elements.astype(np.float64) * scales.astype(np.float64).repeat(block, axis=-1)


@pytest.mark.parametrize(
    ("left", "right", "formats"),
    [
        ((E4M3, E8M0, 32), (E5M2, E8M0, 32), "mxfp8_e4m3 mxfp8_e5m2"),
        ((E2M1, E4M3, 16), (E2M1, E4M3, 16), "nvfp4 nvfp4"),
        ((E4M3, jnp.float32, 128), (E2M1, E8M0, 32), "fp8_1x128 mxfp4"),
        ((E4M3, jnp.bfloat16, 256), (E4M3, jnp.float32, 256), "fp8_row fp8_row"),
        ((jnp.float32, jnp.float32, 8), (E4M3, E8M0, 32), "float32 mxfp8_e4m3"),
        ((E4M3, E8M0, 64), (jnp.int8, E8M0, 32), "float32 float32"),
    ],
)
def test_formats_stay_packed_and_the_rest_is_expanded(rng, left, right, formats):
    (lhs, lhs_scales, x), (rhs, rhs_scales, w) = scaled_operand(rng, 9, *left), scaled_operand(rng, 70, *right)
    arguments = (lhs, rhs, lhs_scales, rhs_scales)
    oracle.assert_product(jbs.scaled_matmul(*arguments), x, w.mT, is_tight="float32" in formats)
    oracle.assert_product(jbs.scaled_matmul(*arguments, jnp.bfloat16, precision="highest"), x, w.mT)
    config = jbs.explain(jbs.scaled_matmul, *arguments)[-1].config
    assert [config[name].split("[")[0] for name in "xw"] == formats.split()


@pytest.mark.gpu
def test_it_agrees_with_jax(rng):
    """`jax.nn.scaled_matmul` runs only on a GPU."""
    (lhs, lhs_scales, x), (rhs, rhs_scales, w) = (scaled_operand(rng, rows, E4M3, E8M0, 32) for rows in (128, 256))
    ours, theirs = (f(lhs, rhs, lhs_scales, rhs_scales) for f in (jbs.scaled_matmul, jax.nn.scaled_matmul))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (np.abs(ours - theirs) <= 2.0**-10 * (np.abs(x) @ np.abs(w).mT)).all()


@pytest.mark.parametrize("block", [32, 64])
def test_the_smallest_scale_and_nan(block):
    lhs, rhs = np.full((1, 1, 128), 2.0**112, np.float32), np.full((1, 2, 128), 256, E4M3)
    rhs_scales = np.array([0, 255], np.uint8).view(E8M0)[None, :, None].repeat(128 // block, axis=-1)
    np.testing.assert_array_equal(
        jbs.scaled_matmul(lhs, rhs, np.ones((1, 1, 1), np.float32), rhs_scales), [[[1, np.nan]]]
    )


def test_vmap(rng):
    lhs, scales, x = scaled_operand(rng, 5, E4M3, E8M0, 32)
    result = jax.vmap(lambda a, s: jbs.scaled_matmul(a, a, s, s, precision="highest"))(lhs[:, None], scales[:, None])
    oracle.assert_product(result[:, 0], x, x.mT)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 32), (1, 4, 32), (4, 1), (1, 4, 1)], r"lhs must be \[B, rows, K\]"),
        ([(1, 4, 32), (1, 4, 32), (1, 4, 1), (1, 4, 3)], "rhs_scales has 3 blocks"),
        ([(1, 4, 32), (2, 4, 32), (1, 4, 1), (2, 4, 1)], "the same B and K"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        jbs.scaled_matmul(*map(jnp.ones, shapes))
