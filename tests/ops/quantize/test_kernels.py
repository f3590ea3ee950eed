"""The kernels of quantize, dequantize and prepare write the very bytes of the reference."""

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
from support.oracles import oracle

pytestmark = pytest.mark.every_isa

DTYPES = [jnp.bfloat16, jnp.float32, jnp.float16]
OTHER_RULES = {**dict.fromkeys(oracle.MX, ("floor", "even", "mse")), "nvfp4": ("mse",)}
EVERY_CASE = [
    (format, rule, axis, is_stochastic)
    for format in oracle.FORMATS
    for rule in (None, *OTHER_RULES.get(format, ()))
    for axis in (-1, -2)
    for is_stochastic in (False, True)
]


def with_backends(cases, stride):
    """Where compiling is all the cost, only a GPU's many host cores take every case."""
    on_cpus = [(name, turn) for i, name in enumerate(["cpu", "host"]) for turn in range(i, len(cases), stride)]
    on_gpus = [(name, turn) for name, step in (("sm90", 1), ("sm80", 5)) for turn in range(0, len(cases), step)]
    return [
        *(pytest.param(name, turn, *cases[turn]) for name, turn in on_cpus),
        *(pytest.param(name, turn, *cases[turn], marks=pytest.mark.gpu) for name, turn in on_gpus),
        *(pytest.param("gfx950", turn, *cases[turn], marks=pytest.mark.gfx950) for turn in range(0, len(cases), 3)),
    ]


def hard_values(rng, shape, dtype):
    """Heavy tails over the whole range of `dtype`, with ties, zeros, and one NaN and one infinity."""
    info = jnp.finfo(dtype)
    exponents = np.linspace(info.minexp - 6, info.maxexp - 9, shape[0]).round()[:, None, None]
    x = np.where(rng.random(shape) < 0.3, rng.integers(-64, 65, shape) / 16, rng.standard_t(3, shape).clip(-99, 99))
    x = x * 2.0**exponents
    x[1, :32, :32], x[2, 0, 0], x[2, -1, -1], x[-1, 1, 1] = 0, np.nan, -np.inf, info.max
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("kernel_backend", "turn", "format", "rule", "axis", "is_stochastic"),
    with_backends(EVERY_CASE, 7),
    indirect=["kernel_backend"],
)
def test_quantize(rng, monkeypatch, kernel_backend, turn, format, rule, axis, is_stochastic):
    if turn // 4 % 2:
        monkeypatch.setattr(quantize, "_BUSY_THREADS", 0)
    x = hard_values(rng, (5, 136, 264) if turn % 5 else (5, 131, 261), DTYPES[turn % 3])
    options = {"axis": axis, "scale_rule": rule, "key": jax.random.key(turn) if is_stochastic else None}
    oracle.assert_same_bytes(
        *(jbs.quantize(x, format, implementation=name, **options) for name in (kernel_backend, "reference"))
    )


@pytest.mark.parametrize(("kernel_backend", "turn", "axis"), with_backends([(-2,)] * 2, 2), indirect=["kernel_backend"])
def test_float32_blocks_too_large_for_static_shared_memory(rng, kernel_backend, turn, axis):
    x = hard_values(rng, (3, 131, 261), jnp.float32)
    oracle.assert_same_bytes(
        *(jbs.quantize(x, "fp8_128x128", axis=axis, implementation=name) for name in (kernel_backend, "reference"))
    )


@pytest.mark.parametrize(
    ("kernel_backend", "turn", "axis"), with_backends([(-1,), (-2,)], 2), indirect=["kernel_backend"]
)
def test_nvfp4_on_either_side_of_every_tie(rng, kernel_backend, turn, axis):
    """Each row's tensor scale puts a midpoint on a bfloat16, or a last place away, and its values are all near ties."""
    rows, midpoints = 3000, np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    factors = rng.integers(1, 0x7F, (rows, 1), np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)
    ties = rng.integers(1, 0x7D00, (rows, 1), np.uint16).view(jnp.bfloat16).astype(np.float64)
    scales = (ties / factors / rng.choice(midpoints, (rows, 1))).clip(2.0**-126, 2.0**127).astype(np.float32)
    scales = (scales.view(np.int32) + rng.integers(0, 2, (rows, 1), np.int32)).view(np.float32)
    x = (np.append(6, np.resize(midpoints, 15)) * factors * scales).astype(jnp.bfloat16).view(np.int16)
    x = np.concatenate([x, x + 1, np.maximum(x - 1, 0)], axis=1).view(jnp.bfloat16)
    x = np.where(rng.random(x.shape) < 0.5, x, -x)
    options = {"x": x if axis == -1 else x.T, "format": "nvfp4", "axis": axis, "tensor_scale": scales[:, 0]}
    oracle.assert_same_bytes(*(jbs.quantize(**options, implementation=name) for name in (kernel_backend, "reference")))


@pytest.mark.parametrize(
    ("kernel_backend", "turn", "format", "dtype", "axis"),
    with_backends(list(itertools.product(oracle.FORMATS, DTYPES, (-1, -2))), 7),
    indirect=["kernel_backend"],
)
def test_dequantize(rng, kernel_backend, turn, format, dtype, axis):
    x = hard_values(rng, (5, 136, 264) if turn % 5 else (5, 131, 261), jnp.float32)
    q = jbs.quantize(x, format, axis=axis)
    with np.errstate(over="ignore"):
        expected = oracle.values(q).astype(np.float32).astype(dtype)
    result = jbs.dequantize(q, dtype, implementation=kernel_backend)
    np.testing.assert_array_equal(oracle.values(result), oracle.values(expected))


@pytest.mark.parametrize(
    ("kernel_backend", "turn", "format", "dtype"),
    with_backends(list(itertools.product(oracle.FORMATS, DTYPES)), 2),
    indirect=["kernel_backend"],
)
def test_finite_values_stay_finite(rng, kernel_backend, turn, format, dtype):
    """The values fill the dtype's last binade. One matrix has a NaN, and `nvfp4` has scales that round up."""
    largest, rules = float(jnp.finfo(dtype).max), (None, *OTHER_RULES.get(format, ()))
    x = np.linspace(largest / 2, largest, 48)[:, None] * rng.choice([-1, -0.9, 0.6, 1], (2, 48, 48))
    x[1, 0, 0] = np.nan
    options = {"axis": -1 - turn // 2 % 2, "scale_rule": rules[turn % len(rules)]}
    options["key"] = jax.random.key(turn) if turn // 3 % 2 else None
    options["tensor_scale"] = largest / 700 if format == "nvfp4" else None
    q, expected = (
        jbs.quantize(x.astype(dtype), format, implementation=name, **options) for name in (kernel_backend, "reference")
    )
    oracle.assert_same_bytes(q, expected)
    values = oracle.values(q).clip(-largest, largest).astype(np.float32).astype(dtype)
    assert np.isfinite(values[0]).all()
    assert np.isnan(values[1, 0, 0])
    for name in (kernel_backend, "reference"):
        np.testing.assert_array_equal(oracle.values(jbs.dequantize(q, implementation=name)), oracle.values(values))


LAYOUTS = [
    *((name, Layout.BF16) for name in oracle.FORMATS),
    *dict.fromkeys((w, Layout.FP8) for _, w in oracle.FP8_PAIRS),
    *((name, Layout.SCALED) for name in ("mxfp4", "mxfp6_e3m2", "mxfp8_e5m2")),
    *((name, Layout.SCALED_FP4) for name in oracle.FP4),
    *((name, Layout.LANES) for name in oracle.FORMATS),
]


@pytest.mark.parametrize(
    ("kernel_backend", "turn", "format", "layout"), with_backends(LAYOUTS, 5), indirect=["kernel_backend"]
)
def test_prepare(rng, kernel_backend, turn, format, layout):
    q, backend = oracle.random_quantized(rng, format, (2, 131, 200 + turn)), registry.BACKENDS[kernel_backend]
    result, expected = (jax.jit(run_repack, static_argnums=(0, 2))(b, q, layout) for b in (backend, None))
    for leaves in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*leaves, strict=True)
    oracle.assert_same_bytes(run_repack(backend, result, None), q)


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_32_bits(rng, axis):
    corner = rng.standard_normal((128, 128)).astype(jnp.bfloat16)
    q = jbs.quantize(jnp.zeros((1 << 16, 33 << 10), jnp.bfloat16).at[-128:, -128:].set(corner), "mxfp4", axis=axis)
    np.testing.assert_array_equal(jbs.dequantize(q)[-128:, -128:], jbs.fake_quantize(corner, "mxfp4", axis=axis))
