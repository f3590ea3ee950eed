"""Tests the contract of `matmul` on every back end, against float64."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.operands import host_normal, normal, random_weight
from support.oracles import oracle

pytestmark = pytest.mark.every_isa


@pytest.fixture
def matmul(implementation):
    return functools.partial(jbs.matmul, implementation=implementation)


def uniform_weight(format, k, n, code, scale, **options):
    """Returns a `[K, N]` weight whose elements all have one `code`. `scale` broadcasts to `[N, blocks]`."""
    definition = oracle.FORMATS[format]
    scales = np.broadcast_to(scale, (n, -(-k // definition.block)))
    return jbs.from_packed(oracle.pack(np.full((n, k), code), definition.bits), scales, format, **options).T


SIZES = [(1, 1, 1), (1, 576, 1536), (3, 65, 33), (17, 130, 2880), (70, 255, 200), (129, 320, 1100), (700, 1000, 72)]


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", oracle.FP4)
@pytest.mark.parametrize(("m", "n", "k"), marked(SIZES, gfx950_sample=[(1, 1, 1), (3, 65, 33), (70, 255, 200)]))
def test_sizes(rng, matmul, format, m, n, k):
    x, w, bias = normal(rng, m, k), jbs.prepare(random_weight(rng, format, k, n)), normal(rng, n)
    oracle.assert_product(matmul(x, w, bias=bias, out_dtype=jnp.float32), x, w, bias)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_weight_formats(rng, matmul, format, dtype):
    x, w = normal(rng, 7, 300, dtype=dtype), random_weight(rng, format, 300, 150)
    result = matmul(x, w, out_dtype=jnp.float32, precision="highest")
    oracle.assert_product(result, x, w)
    np.testing.assert_array_equal(matmul(x, jbs.prepare(w), out_dtype=jnp.float32, precision="highest"), result)


@pytest.mark.parametrize(
    ("dtype", "format", "precision"),
    [
        (jnp.float16, "mxfp6", None),
        (jnp.float16, "mxfp6", "highest"),
        (jnp.float32, "fp8_128x128", None),
        pytest.param(jnp.float32, "fp8_128x128", "highest", marks=pytest.mark.gfx950_sample),
    ],
)
def test_wide_activations(rng, matmul, dtype, format, precision):
    """The largest float32 would round to infinity in bfloat16."""
    x = host_normal(rng, 70, 300, dtype=dtype)
    x[0], x[0, 5] = 0, jnp.finfo(dtype).max
    w = jbs.quantize(normal(rng, 300, 150) / 16, format, axis=0)
    oracle.assert_product(matmul(x, w, out_dtype=jnp.float32, precision=precision), x, w)


@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [("mxfp8", "mxfp4"), ("nvfp4", "nvfp4"), ("mxint8", "nvfp4"), ("fp8_1x128", "fp8_128x128"), ("mxfp4", None)],
)
def test_quantized_activations(rng, matmul, x_format, w_format):
    x, bias = normal(rng, 9, 200, format=x_format), normal(rng, 70)
    w = normal(rng, 200, 70) if w_format is None else random_weight(rng, w_format, 200, 70)
    oracle.assert_product(matmul(x, w, bias=bias, out_dtype=jnp.float32, precision="highest"), x, w, bias)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [
        ("fp8_1x128", "mxfp4"),
        pytest.param("mxfp8", "mxfp8_e4m3", marks=pytest.mark.gfx950_sample),
        ("nvfp4", "nvfp4"),
        ("fp8_row", None),
    ],
)
def test_input_format_quantizes_each_row_of_x(rng, implementation, matmul, x_format, w_format):
    x = normal(rng, 2, 9, 200) * 2.0 ** rng.integers(-9, 9, (2, 9, 1)).astype(jnp.bfloat16)
    w = packed = normal(rng, 200, 70) if w_format is None else random_weight(rng, w_format, 200, 70)
    if w_format is not None:
        w = jbs.prepare(w, input_format=x_format, target=implementation)
    q = jbs.quantize(x, x_format, tensor_scale="row" if x_format == "nvfp4" else None)
    result = matmul(x, w, input_format=x_format, out_dtype=jnp.float32)
    oracle.assert_product(result, q, packed, is_tight=False)
    np.testing.assert_array_equal(result, matmul(q, packed, out_dtype=jnp.float32))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", oracle.FP4)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 200), (37, 130, 1100)])
def test_mxint8_activations(rng, matmul, format, m, n, k):
    x, w, bias = oracle.random_quantized(rng, "mxint8", (m, k)), random_weight(rng, format, k, n), normal(rng, n)
    oracle.assert_product(matmul(x, w, bias=bias, out_dtype=jnp.float32), x, w, bias)
    plain = host_normal(rng, m, k, dtype=jnp.bfloat16)
    plain[m // 2, 3] = np.nan if m > 1 else 1
    result = matmul(plain, w, input_format="mxint8", out_dtype=jnp.float32)
    oracle.assert_product(result, jbs.quantize(plain, "mxint8"), w)


@pytest.mark.parametrize(("x_scale", "w_scale"), [(0, 254), (254, 0), (127, 127)])
def test_the_largest_mxint8_products_under_extreme_scales(matmul, x_scale, w_scale):
    x = uniform_weight("mxint8", 128, 1, 0x80, np.uint8(x_scale)).T
    w = uniform_weight("mxfp4", 128, 2, 7, np.uint8(w_scale))
    assert matmul(x, w, out_dtype=jnp.float32).tolist() == [[-2 * 6 * 128] * 2]


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp6_e3m2", "mxfp8_e5m2", "mxint8", "fp8_128x128"])
@pytest.mark.parametrize("m", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_m_of_one_or_two(rng, matmul, format, m):
    w = jbs.prepare(random_weight(rng, format, 300, 150))
    for magnitude in (1.0, 2.0**-60, 2.0**70):
        x = normal(rng, m, 300) * magnitude
        oracle.assert_product(matmul(x, w, out_dtype=jnp.float32), x, w)


def test_plain_operands_and_the_operator(rng):
    x, plain, w = normal(rng, 5, 64), normal(rng, 64, 3, dtype=jnp.float32), random_weight(rng, "mxfp4", 64, 3)
    oracle.assert_product(jbs.matmul(x, plain), x, plain)
    oracle.assert_product(x @ w, x, w)
    oracle.assert_product(np.asarray(x) @ w, x, w)
    oracle.assert_product(w.T @ x.T, w.T, x.T)


@pytest.mark.parametrize("out_dtype", [None, jnp.float16, jnp.float32])
@pytest.mark.parametrize("bias_dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_dtypes(rng, matmul, out_dtype, bias_dtype):
    x, w, bias = normal(rng, 20, 128), random_weight(rng, "nvfp4", 128, 72), normal(rng, 72, dtype=bias_dtype)
    result = matmul(x, w, bias=bias, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or x.dtype)
    oracle.assert_product(result, x, w, bias)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "bias_shape"),
    [
        ((96,), (96, 10), (10,)),
        ((4, 96), (96,), (4,)),
        ((96,), (96,), ()),
        ((96,), (3, 96, 10), (3, 10)),
        ((2, 3, 4, 96), (96, 10), (4, 1)),
        ((4, 96), (3, 96, 10), (3, 1, 10)),
        ((3, 4, 96), (3, 96, 10), (10,)),
        ((2, 1, 4, 96), (3, 96, 10), (2, 3, 4, 10)),
        pytest.param((2, 1, 5, 4, 96), (2, 3, 1, 96, 10), (1,), marks=pytest.mark.gfx950_sample),
    ],
    ids=str,
)
def test_broadcasting(rng, matmul, x_shape, w_shape, bias_shape):
    x, bias = normal(rng, *x_shape), normal(rng, *bias_shape)
    w = oracle.random_quantized(rng, "nvfp4", w_shape, axis=-min(2, len(w_shape)))
    oracle.assert_product(matmul(x, w, bias=bias), x, w, bias)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 32), (3, 0, 32), (3, 4, 0)])
def test_empty_operands(rng, matmul, m, n, k):
    x, w, bias = normal(rng, m, k), jbs.prepare(random_weight(rng, "mxfp4", k, n)), normal(rng, n)
    oracle.assert_product(matmul(x, w, bias=bias), x, w, bias)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("m", "k", "split_k"),
    marked(
        [(m, k, split_k) for m, k in [(5, 2112), (150, 64)] for split_k in (1, 2, 3, 5, 8)],
        gfx950_sample=[(150, 64, 3)],
    ),
)
def test_forced_split_k(rng, matmul, split_k, m, k):
    x, w, bias = normal(rng, m, k), random_weight(rng, "mxfp4", k, 200), normal(rng, 200)
    oracle.assert_product(matmul(x, w, bias=bias, split_k=split_k, out_dtype=jnp.float32), x, w, bias)


@pytest.mark.slow_on("reference")
def test_threads_get_the_same_bits(rng, matmul):
    device = jax.config.jax_default_device
    x, w = jax.device_put((normal(rng, 16, 4096), jbs.prepare(random_weight(rng, "nvfp4", 4096, 512))), device)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: np.asarray(matmul(x, w, out_dtype=jnp.float32)), range(64)))
    oracle.assert_product(results[0], x, w)
    assert all((result == results[0]).all() for result in results)


@pytest.mark.parametrize("format", marked([*oracle.MX, "nvfp4"], gfx950_sample=["mxfp4"]))
def test_every_code_under_every_scale(matmul, format):
    """An identity matrix picks out each element of the weight, so each result must be exact."""
    definition = oracle.FORMATS[format]
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(256 // definition.block, axis=1)
    codes = np.resize(np.flatnonzero(np.isfinite(definition.values)), 256)
    w = jbs.from_packed(oracle.pack(np.tile(codes, (256, 1)), definition.bits), scales, format).T
    # Products are normal floats: large activations meet the small scales, and small ones the large.
    for magnitude, columns in ((2.0**20, slice(0, 128)), (2.0**-20, slice(128, 256))):
        result = matmul((np.eye(256) * magnitude).astype(jnp.bfloat16), w, out_dtype=jnp.float32)
        np.testing.assert_array_equal(np.asarray(result)[:, columns], magnitude * oracle.values(w)[:, columns])


@pytest.mark.parametrize(("format", "code", "magnitude"), [("mxfp8_e4m3", 0x78, 2.0**112), ("mxfp4", 6, 2.0**118)])
def test_extreme_scale_bytes(matmul, format, code, magnitude):
    w = uniform_weight(format, 128, 2, code, np.array([[0], [255]], np.uint8))
    np.testing.assert_array_equal(oracle.values(matmul(jnp.full((1, 128), magnitude, jnp.bfloat16), w)), [[1, np.nan]])


@pytest.mark.parametrize(
    ("x_format", "format", "code", "magnitude"),
    [
        pytest.param("mxfp8", "mxfp8_e4m3", 0x78, 2.0**112, marks=pytest.mark.gfx950_sample),
        ("mxint8", "mxfp4", 6, 2.0**118),
        ("fp8_1x128", "mxfp4", 6, 2.0**118),
        ("fp8_row", "mxfp4", 6, 2.0**118),
    ],
)
def test_extreme_scale_bytes_with_quantized_activations(matmul, x_format, format, code, magnitude):
    w = uniform_weight(format, 128, 2, code, np.array([[0], [255]], np.uint8))
    result = matmul(jnp.full((1, 128), magnitude, jnp.bfloat16), w, input_format=x_format)
    np.testing.assert_array_equal(oracle.values(result), [[1, np.nan]])


@pytest.mark.parametrize("max_scale", [100, 127, 200, 254])
def test_a_block_far_below_its_rows_largest(matmul, max_scale):
    w = uniform_weight("mxfp4", 96, 1, 1, np.array([max_scale, max_scale - 100, 0], np.uint8))
    x = np.zeros((2, 96), jnp.bfloat16)
    x[0, 0], x[1, 32] = 1, 16
    expected = [[2.0 ** (max_scale - 128)], [2.0 ** (max_scale - 224)]]
    np.testing.assert_array_equal(matmul(x, w, out_dtype=jnp.float32), expected)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(
    ("x_format", "format"),
    [("mxfp8", "mxfp8"), ("mxfp8_e5m2", "mxfp6"), ("mxfp8", "mxfp4"), ("fp8_1x128", "mxfp6_e3m2")],
)
def test_a_large_block_does_not_flush_the_rest_of_its_row(rng, matmul, x_format, format):
    """Each row of x and column of w has one block that is larger by its own power of two, and that meets zeros."""
    x, w = rng.standard_normal((40, 384), np.float32), rng.standard_normal((384, 40), np.float32)
    x[:, :32], w[:128] = x[:, :32] * 2.0 ** np.arange(40)[:, None], 0
    w[-32:], x[:, -32:] = w[-32:] * 2.0 ** np.arange(40)[None], 0
    x, w = jbs.quantize(x, x_format), jbs.quantize(w, format, axis=0)
    oracle.assert_product(matmul(x, w), x, w, is_tight=False)


@pytest.mark.parametrize("format", [*oracle.FP4, "mxfp8", "fp8_1x128"])
def test_nan_reaches_only_its_row_and_column(rng, matmul, format):
    x, plain = (host_normal(rng, *shape, dtype=jnp.bfloat16) for shape in [(9, 100), (100, 70)])
    x[2, 99], plain[50, 3] = np.nan, np.inf
    w = jbs.quantize(plain, format, axis=0)
    result = matmul(x, w)
    assert np.isnan(oracle.values(result)).sum() == 9 + 70 - 1
    oracle.assert_product(result, x, w)


def test_each_column_keeps_its_tensor_scale(matmul):
    w = uniform_weight("nvfp4", 64, 4, 2, np.uint8(0x38), tensor_scale=np.array([1.0, 2, 1, 2]))
    assert matmul(jnp.ones((1, 64), jnp.bfloat16), w).tolist() == [[64, 128, 64, 128]]


def test_subnormal_e4m3_scales(matmul):
    assert matmul(jnp.ones((1, 64), jnp.bfloat16), uniform_weight("nvfp4", 64, 1, 7, np.uint8(1))).item() == 0.75


@pytest.mark.parametrize("input_format", [None, "fp8_1x128"])
def test_float_scales_are_not_rounded(matmul, input_format):
    x, w = jnp.ones((1, 128), jnp.bfloat16), uniform_weight("fp8_1x128", 128, 1, 0x38, np.float32(1.003))
    assert matmul(x, w, input_format=input_format, out_dtype=jnp.float32).item() == pytest.approx(128.384, rel=1e-6)


@pytest.mark.parametrize("m", [1, 3, 33])
def test_stale_memory_is_not_read(matmul, m):
    for size in (2**10, 2**14, 2**22):
        jnp.full(size, 0xFF, jnp.uint8).block_until_ready().delete()
    result = matmul(np.ones((m, 48), jnp.bfloat16), uniform_weight("nvfp4", 48, 5, 2, np.uint8(0x38)))
    assert (oracle.values(result) == 48).all()


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize(
    ("format", "one", "scale"), [("mxfp4", 2, 127), ("mxfp8_e4m3", 0x38, 127), ("fp8_1x128", 0x38, 1)]
)
def test_long_k(matmul, format, one, scale, precision):
    w = uniform_weight(format, 65536, 2, one, np.uint8(scale) if format in oracle.MX else np.float32(scale))
    assert (matmul(w.T, w, out_dtype=jnp.float32, precision=precision, split_k=1) == 65536).all()
