"""Tests that the kernels of `quantize`, `dequantize` and `prepare` write the same bytes as the reference."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends import registry
from jax_blockscale.backends.gpu import quantize
from jax_blockscale.ops.quantize.lowering import run_repack
from support.cases import covering_cases
from support.marks import on
from support.oracles import oracle

pytestmark = pytest.mark.every_isa

DTYPES = [jnp.bfloat16, jnp.float32, jnp.float16]
AXES = [-1, -2]
BOOLEANS = [False, True]
MX_RULES = [None, "floor", "even", "mse"]
OTHER_FORMATS_AND_RULES = [*((format, None) for format in oracle.FORMATS if format not in oracle.MX), ("nvfp4", "mse")]
# The key says whether every row of the plain array starts on 16 bytes.
SHAPES = {True: (5, 136, 264), False: (5, 131, 261)}


def flat_covering_cases(*options):
    """Returns `covering_cases`, where an option whose values are tuples stands for several of a test's parameters."""
    return [
        tuple(itertools.chain.from_iterable(value if isinstance(value, tuple) else [value] for value in case))
        for case in covering_cases(*options)
    ]


def on_backends(names, cases, *, on_sm90=None, backends=("cpu", "host", "sm90", "sm80", "gfx950")):
    """Returns a mark that runs `cases`, each of which starts with a format, on each back end as `kernel_backend`.

    Compiling is all the cost. So only Hopper, with its many host cores, takes the longer list `on_sm90`, and the host
    build of the GPU's kernels is slow for all formats but one.
    """
    with_backends = [
        on(backend, *case, marks=[] if case[0] == "nvfp4" else [pytest.mark.slow_on("host")])
        for backend in backends
        for case in (on_sm90 if backend == "sm90" and on_sm90 else cases)
    ]
    return pytest.mark.parametrize(f"kernel_backend, {names}", with_backends, indirect=["kernel_backend"])


QUANTIZE_OPTIONS = "format, rule, axis, is_stochastic, dtype, is_aligned"
QUANTIZE_CASES = [
    *covering_cases(oracle.MX, MX_RULES, AXES, BOOLEANS, DTYPES, BOOLEANS),
    *flat_covering_cases(OTHER_FORMATS_AND_RULES, AXES, BOOLEANS, DTYPES, BOOLEANS),
]
# These hold every combination of a format, a rule, an axis and a kind of rounding.
MORE_QUANTIZE_CASES = flat_covering_cases(
    [*itertools.product(oracle.MX, MX_RULES), *OTHER_FORMATS_AND_RULES],
    itertools.product(AXES, BOOLEANS),
    DTYPES,
    BOOLEANS,
)


def assert_quantizes_as_the_reference(backend, x, format, **options):
    result, expected = (jbs.quantize(x, format, implementation=name, **options) for name in (backend, "reference"))
    oracle.assert_same_bytes(result, expected)
    return result


def hard_values(rng, shape, dtype):
    """Returns heavy-tailed values over the whole range of `dtype`, with ties, zeros, and one NaN and one infinity."""
    info = jnp.finfo(dtype)
    exponents = np.linspace(info.minexp - 6, info.maxexp - 9, shape[0]).round()[:, None, None]
    x = np.where(rng.random(shape) < 0.3, rng.integers(-64, 65, shape) / 16, rng.standard_t(3, shape).clip(-99, 99))
    x = x * 2.0**exponents
    x[1, :32, :32], x[2, 0, 0], x[2, -1, -1], x[-1, 1, 1] = 0, np.nan, -np.inf, info.max
    return x.astype(dtype)


@pytest.mark.slow_on("host")
@on_backends(QUANTIZE_OPTIONS, QUANTIZE_CASES, on_sm90=MORE_QUANTIZE_CASES)
def test_quantize(rng, kernel_backend, format, rule, axis, is_stochastic, dtype, is_aligned):
    x, key = hard_values(rng, SHAPES[is_aligned], dtype), jax.random.key(0) if is_stochastic else None
    assert_quantizes_as_the_reference(kernel_backend, x, format, axis=axis, scale_rule=rule, key=key)


@pytest.mark.slow_on("host")
@on_backends(
    "format, is_stochastic, dtype, is_aligned",
    covering_cases([*oracle.MX, "nvfp4", "fp8_1x128"], BOOLEANS, DTYPES, BOOLEANS),
    backends=("host", "sm90", "sm80", "gfx950"),
)
def test_the_long_runs_of_large_arrays(rng, monkeypatch, kernel_backend, format, is_stochastic, dtype, is_aligned):
    """In a large array, each GPU thread quantizes a longer run of elements."""
    monkeypatch.setattr(quantize, "_BUSY_THREADS", 0)
    # No other test has this shape, since `jit` would reuse the kernel that was planned for it.
    x = hard_values(rng, (6, *SHAPES[is_aligned][1:]), dtype)
    assert_quantizes_as_the_reference(kernel_backend, x, format, key=jax.random.key(0) if is_stochastic else None)


@on_backends("format", [("fp8_128x128",)])
def test_float32_blocks_too_large_for_static_shared_memory(rng, kernel_backend, format):
    assert_quantizes_as_the_reference(kernel_backend, hard_values(rng, (3, 131, 261), jnp.float32), format, axis=-2)


@on_backends("format, axis", [("nvfp4", axis) for axis in AXES])
def test_either_side_of_every_tie(rng, kernel_backend, format, axis):
    """Each row's tensor scale puts a midpoint on a bfloat16, or one ulp away, and its values are all near ties."""
    rows, midpoints = 3000, np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    factors = rng.integers(1, 0x7F, (rows, 1), np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)
    ties = rng.integers(1, 0x7D00, (rows, 1), np.uint16).view(jnp.bfloat16).astype(np.float64)
    scales = (ties / factors / rng.choice(midpoints, (rows, 1))).clip(2.0**-126, 2.0**127).astype(np.float32)
    scales = (scales.view(np.int32) + rng.integers(0, 2, (rows, 1), np.int32)).view(np.float32)
    x = (np.append(6, np.resize(midpoints, 15)) * factors * scales).astype(jnp.bfloat16).view(np.int16)
    x = np.concatenate([x, x + 1, np.maximum(x - 1, 0)], axis=1).view(jnp.bfloat16)
    x = np.where(rng.random(x.shape) < 0.5, x, -x)
    x = x if axis == -1 else x.T
    assert_quantizes_as_the_reference(kernel_backend, x, format, axis=axis, tensor_scale=scales[:, 0])


@on_backends("format, dtype", [("fp8_1x128", jnp.bfloat16), ("fp8_1x128", jnp.float16)], backends=("host", "sm90"))
def test_16_bit_values_near_ties_under_float_scales(rng, kernel_backend, format, dtype):
    """Each row has one of the largest magnitudes that a binade holds, and the values nearest to its ties."""
    info, grid = jnp.finfo(dtype), np.arange(0x7F, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)
    mantissas = np.resize(1 + np.arange(2**info.nmant) * float(info.eps), (2048, 1))
    amax = mantissas * 2.0 ** rng.integers(info.minexp, info.maxexp, mantissas.shape)
    x = (np.concatenate([[448, 0], (grid[1:] + grid[:-1]) / 2]) / 448 * amax).astype(dtype)
    assert_quantizes_as_the_reference(kernel_backend, np.where(rng.random(x.shape) < 0.5, x, -x), format)


@on_backends(
    "format, dtype, axis, is_aligned",
    covering_cases(oracle.FORMATS, DTYPES, AXES, BOOLEANS),
    on_sm90=flat_covering_cases(oracle.FORMATS, itertools.product(DTYPES, AXES), BOOLEANS),
)
def test_dequantize(rng, kernel_backend, format, dtype, axis, is_aligned):
    x = hard_values(rng, SHAPES[is_aligned], jnp.float32)
    q = jbs.quantize(x, format, axis=axis)
    with np.errstate(over="ignore"):
        expected = oracle.values(q).astype(np.float32).astype(dtype)
    result = jbs.dequantize(q, dtype, implementation=kernel_backend)
    np.testing.assert_array_equal(oracle.values(result), oracle.values(expected))


@pytest.mark.slow
@on_backends(QUANTIZE_OPTIONS, QUANTIZE_CASES)
def test_finite_values_stay_finite(rng, kernel_backend, format, rule, axis, is_stochastic, dtype, is_aligned):
    """The values fill the dtype's last binade. One matrix has a NaN, and `nvfp4` has scales that round up."""
    largest, size = float(jnp.finfo(dtype).max), 48 if is_aligned else 45
    x = np.linspace(largest / 2, largest, size)[:, None] * rng.choice([-1, -0.9, 0.6, 1], (2, size, size))
    x[1, 0, 0] = np.nan
    options = {"axis": axis, "scale_rule": rule, "key": jax.random.key(0) if is_stochastic else None}
    options["tensor_scale"] = largest / 700 if format == "nvfp4" else None
    q = assert_quantizes_as_the_reference(kernel_backend, x.astype(dtype), format, **options)
    values = oracle.values(q).clip(-largest, largest).astype(np.float32).astype(dtype)
    assert np.isfinite(values[0]).all()
    assert np.isnan(values[1, 0, 0])
    for name in (kernel_backend, "reference"):
        np.testing.assert_array_equal(oracle.values(jbs.dequantize(q, implementation=name)), oracle.values(values))


# Each layout has another length, so that rows end at different places in a block.
PREPARE_CASES = [
    *((format, Layout.BF16, 205) for format in oracle.FORMATS),
    *dict.fromkeys((format, Layout.FP8, 210) for _, format in oracle.FP8_PAIRS),
    *((format, Layout.SCALED, 200) for format in ("mxfp4", "mxfp6_e3m2", "mxfp8_e5m2")),
    *((format, Layout.SCALED_FP4, 224) for format in oracle.FP4),
    *((format, Layout.LANES, 231) for format in oracle.FORMATS),
]


@on_backends("format, layout, length", PREPARE_CASES)
def test_prepare(rng, kernel_backend, format, layout, length):
    q, backend = oracle.random_quantized(rng, format, (2, 131, length)), registry.BACKENDS[kernel_backend]
    repack = jax.jit(run_repack, static_argnums=(0, 2))
    result, expected = repack(backend, q, layout), repack(None, q, layout)
    for leaves in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*leaves, strict=True)
    oracle.assert_same_bytes(repack(backend, result, None), q)


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.large
def test_offsets_past_32_bits(rng, axis):
    corner = rng.standard_normal((128, 128)).astype(jnp.bfloat16)
    q = jbs.quantize(jnp.zeros((1 << 16, 33 << 10), jnp.bfloat16).at[-128:, -128:].set(corner), "mxfp4", axis=axis)
    np.testing.assert_array_equal(jbs.dequantize(q)[-128:, -128:], jbs.fake_quantize(corner, "mxfp4", axis=axis))
