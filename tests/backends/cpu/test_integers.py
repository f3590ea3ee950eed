"""Holds the CPU's kernels for the integer formats to float64, on every ISA."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import normal
from support.oracles import oracle

pytestmark = [pytest.mark.every_isa, pytest.mark.parametrize("implementation", ["cpu"], indirect=True)]

# These cases reach every decoder, and both types of scale in both orders that a tile may hold them.
QUICK = [
    ("int4_g32", "float16"),
    ("int4_g128", "bfloat16"),
    ("uint4_g32", "bfloat16"),
    ("uint4_g64", "float16"),
    ("int8_g32", "float16"),
]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.thorough])
    for case in itertools.product(oracle.INTEGER_FORMATS, ["float16", "bfloat16"])
]
K, N = 300, 70


@functools.partial(jax.jit, static_argnames=("implementation", "precision"))
def matmuls(xs, w, implementation, precision=None):
    return [jbs.matmul(x, w, out_dtype=jnp.float32, precision=precision, implementation=implementation) for x in xs]


def assert_exact_products(xs, w, implementation):
    """The oracle allows no rounding of a weight that it is given as values."""
    for x, result in zip(xs, matmuls(xs, w, implementation), strict=True):
        oracle.assert_product(result, x, oracle.values(w))


def random_weight(rng, format, scale_dtype, *shape):
    return oracle.random_quantized(rng, format, shape or (K, N), axis=-2, scale_dtype=scale_dtype)


def with_scales(w, change):
    packed = w.T.to_packed()
    scales = change(np.asarray(packed.scales, np.float64)).astype(packed.scales.dtype)
    return jbs.from_packed(packed.data, scales, w.format, zero_points=packed.zero_points, length=K).T


def activations(rng, factor=1.0):
    """Returns rows for each kernel that multiplies by exact weights at the default precision."""
    kinds = [(1, jnp.bfloat16), (3, jnp.float32), (13, jnp.float32)]
    plain = [jnp.asarray((factor * rng.standard_normal((m, K))).astype(dtype)) for m, dtype in kinds]
    return [*plain, *(jbs.quantize(x, "mxint8") for x in plain[:2])]


@pytest.mark.parametrize(("format", "scale_dtype"), CASES)
def test_matmul(rng, implementation, format, scale_dtype):
    w = jbs.prepare(random_weight(rng, format, scale_dtype))
    assert_exact_products([*activations(rng), normal(rng, 13, K, dtype=jnp.float16)], w, implementation)


def test_bfloat16_activations_see_a_weight_rounded_once_at_most(rng, implementation):
    """Each row of x picks out one row of the weight."""
    w, x = random_weight(rng, "uint4_g32", "float16"), jnp.eye(K, dtype=jnp.bfloat16)
    exact, (result,) = oracle.values(w), matmuls([x], w, implementation)
    assert np.array_equal(result, exact) or np.array_equal(result, oracle.values(exact.astype(jnp.bfloat16)))
    np.testing.assert_array_equal(matmuls([x], w, implementation, "highest")[0], exact)


@pytest.mark.parametrize(
    ("format", "scale_dtype", "w_exponent", "x_exponent"),
    [
        ("int4_g32", "float16", -16, 0),  # the scales are subnormal
        ("int4_g32", "float16", 16, 90),
        ("uint4_g32", "bfloat16", 115, 0),
        ("uint4_g32", "bfloat16", 120, -100),
        ("uint4_g32", "bfloat16", -110, 10),
        ("uint4_g32", "bfloat16", -110, 120),
    ],
)
def test_scales_may_have_any_size(rng, implementation, format, scale_dtype, w_exponent, x_exponent):
    w = with_scales(random_weight(rng, format, scale_dtype), lambda scales: scales * 2.0**w_exponent)
    assert_exact_products(activations(rng, 2.0**x_exponent), w, implementation)


def test_a_scale_that_is_not_finite_spoils_only_its_column(rng, implementation):
    def spoil(scales):
        scales[3, 1], scales[66, -1] = np.nan, np.inf
        return scales

    w = with_scales(random_weight(rng, "int4_g32", "float16"), spoil)
    for result in matmuls(activations(rng), w, implementation):
        np.testing.assert_array_equal(np.isnan(result), np.broadcast_to(np.isin(np.arange(N), (3, 66)), result.shape))


@pytest.mark.parametrize("format", ["int4_g32", "uint4_g32"])
def test_the_largest_dot_products_do_not_overflow(implementation, format):
    """The int8 kernels add eight products in 16 bits."""
    codes = np.uint8([[0x00], [0x77], [0x88], [0xFF], [0x00], [0xFF]]).repeat(32, axis=1)
    zero_points = np.uint8([[0], [0], [0], [0], [15], [15]]).repeat(2, axis=1) if format == "uint4_g32" else None
    w = jbs.from_packed(codes, np.ones((6, 2), np.float16), format, zero_points=zero_points).T
    x = jbs.from_packed(np.uint8([[0x80], [0x7F]]).repeat(64, axis=1), np.full((2, 2), 127, np.uint8), "mxint8")
    np.testing.assert_array_equal(matmuls([x], w, implementation)[0], oracle.values(x) @ oracle.values(w))


@pytest.mark.parametrize("input_format", [None, "mxint8"])
def test_ragged_dot(rng, implementation, input_format):
    x, bias = normal(rng, 40, 70, dtype=jnp.float32, format=input_format), normal(rng, 4, 33)
    w, sizes = random_weight(rng, "uint4_g128", "float16", 4, 70, 33), [1, 0, 3, 34]
    result = jbs.ragged_dot(x, w, np.int32(sizes), bias=bias, out_dtype=jnp.float32, implementation=implementation)
    oracle.RaggedProduct(x, oracle.values(w), sizes, bias).assert_is(result)
