"""Tests the gradient of x through a frozen weight on every back end, whether it has a kernel or expands the weight."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.dgrad_weights import Leaves, nan_for_infinity
from support.operands import abstract, abstract_weight, host_normal, random_weight
from support.oracles import oracle

slow, thorough = pytest.mark.slow, pytest.mark.thorough


@functools.partial(jax.jit, static_argnames=("implementation", "precision"))
def dgrad(cotangent, w, sizes=None, offset=0, *, implementation, precision=None):
    """Returns the gradient of the x of `matmul`, or with `sizes` of `ragged_dot`."""
    ragged = functools.partial(jbs.ragged_dot, group_sizes=sizes, group_offset=offset)
    multiply = jbs.matmul if sizes is None else ragged
    x = jnp.zeros((*cotangent.shape[:-1], w.shape[-2]), cotangent.dtype)
    return jax.vjp(lambda x: multiply(x, w, implementation=implementation, precision=precision), x)[1](cotangent)[0]


def is_tight(implementation, format, dtype, precision=None):
    """Says whether the gradient has the forward pass's bound. With no kernel, a weight may be expanded to bfloat16."""
    if precision == "BF16_BF16_F32":
        return False
    return implementation.startswith("sm") or format in oracle.MX or dtype != "bfloat16" or precision == "highest"


@pytest.mark.parametrize(
    ("format", "dtype", "precision"),
    [
        ("mxfp6_e3m2", "bfloat16", None),
        pytest.param("mxint8", "float32", None, marks=slow),
        pytest.param("mxfp8_e5m2", "float16", None, marks=slow),
        pytest.param("nvfp4", "bfloat16", None, marks=slow),
        pytest.param("nvfp4", "bfloat16", "highest", marks=slow),
        pytest.param("fp8_row", "float32", None, marks=slow),
        pytest.param("fp8_1x128", "bfloat16", None, marks=slow),
        pytest.param("fp8_128x128", "float16", None, marks=thorough),
        pytest.param("fp8_1x128", "float32", "BF16_BF16_F32", marks=thorough),
    ],
)
def test_a_batch_of_weights_that_are_not_prepared(rng, implementation, format, dtype, precision):
    w, cotangent = random_weight(rng, format, 2, 150, 70), host_normal(rng, 2, 9, 70, dtype=jnp.dtype(dtype))
    gradient = dgrad(cotangent, w, implementation=implementation, precision=precision)
    tight = is_tight(implementation, format, dtype, precision)
    oracle.assert_product(gradient, cotangent, oracle.values(w).mT, is_tight=tight)


@slow
def test_a_weight_that_is_prepared_for_quantized_activations(rng, implementation):
    w = jbs.prepare(random_weight(rng, "mxfp4", 150, 70), input_format="mxfp8", target=implementation)
    cotangent = host_normal(rng, 9, 70, dtype=jnp.bfloat16)
    oracle.assert_product(dgrad(cotangent, w, implementation=implementation), cotangent, oracle.values(w).T)


def formats(quick=(), slower=()):
    """Returns a mark that runs a test on every format. Those that are not named are `thorough`."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slower, slow)
    cases = [pytest.param(format, marks=marks.get(format, thorough)) for format in oracle.FORMATS]
    return pytest.mark.parametrize("format", cases)


@functools.partial(jax.jit, static_argnames="implementation")
def prepared_dgrad(cotangent, w, implementation):
    return dgrad(cotangent, jbs.prepare(w, target=implementation), implementation=implementation)


# The next three tests share their shapes, and so compile once for each format.
SHAPE, COTANGENT_SHAPE = (2, 150, 200), (2, 9, 200)


@formats(quick=["mxfp8_e5m2"], slower=["nvfp4", "fp8_1x128"])
def test_only_the_columns_that_are_not_finite_spoil_the_gradient(rng, implementation, format):
    leaves, cotangent = Leaves(rng, format, *SHAPE), host_normal(rng, *COTANGENT_SHAPE)
    leaves.spoil(matrix=1)
    expected = oracle.Product(cotangent, nan_for_infinity(leaves.weight()).mT)
    assert 0 < np.isnan(expected.exact[1]).mean() < 0.5
    expected.assert_is(nan_for_infinity(prepared_dgrad(cotangent, leaves.weight(), implementation)).astype(np.float32))


@formats(quick=["mxfp8_e5m2"], slower=["nvfp4", "fp8_1x128"])
def test_rows_of_very_different_sizes(rng, implementation, format):
    """Each row adds about as much to the gradient. The first matrix is small, and the second spans 2^170."""
    leaves, rows = Leaves(rng, format, *SHAPE), SHAPE[-1]
    exponents = np.stack([rng.integers(-80, -10, rows), rng.integers(-80, 90, rows)])
    if format in oracle.MX:
        leaves.scales = (leaves.scales + exponents[..., None]).astype(np.uint8)
    elif format == "nvfp4":
        leaves.tensor_scale *= np.exp2(exponents, dtype=np.float32)
    elif format == "fp8_128x128":
        leaves.scales *= np.exp2([[[-80], [-10]], [[90], [-80]]], dtype=np.float32)
    else:
        leaves.scales *= np.exp2(exponents[..., None], dtype=np.float32)
    values = oracle.values(leaves.weight())
    cotangent = (host_normal(rng, *COTANGENT_SHAPE) / np.abs(values).max(-2, keepdims=True)).astype(np.float32)
    oracle.assert_product(prepared_dgrad(cotangent, leaves.weight(), implementation), cotangent, values.mT)


@formats(quick=["mxfp8_e5m2"], slower=["nvfp4", "fp8_1x128"])
def test_zeros_and_tiny_scales(rng, implementation, format):
    changes, cotangent = ("zero codes", "zero scales", "tiny scales"), host_normal(rng, *COTANGENT_SHAPE)
    for change, rows in itertools.product(changes, (slice(1), slice(1, 2), slice(128), slice(None))):
        leaves = Leaves(rng, format, *SHAPE)
        leaves.share_float_scales(slice(1), rows=64)
        if change == "zero codes":
            leaves.data[:, rows] = 0
        else:
            tiny = 1 if leaves.scales.dtype == np.uint8 else 1.5 * 2.0**-126
            leaves.scales[:, rows] = 0 if change == "zero scales" else tiny
        expected = oracle.Product(cotangent, oracle.values(leaves.weight()).mT)
        expected.bound += 2.0**-100  # float32's range ends near the tiniest weights
        expected.assert_is(prepared_dgrad(cotangent, leaves.weight(), implementation), f"{change} in {rows}")


@slow
@pytest.mark.parametrize("fuse", [jbs.interleave, lambda *parts: jbs.concatenate(parts, axis=1)], ids=["rows", "tiles"])
def test_nvfp4_weights_that_were_quantized_apart(rng, implementation, fuse):
    w = fuse(*(jbs.quantize(size * host_normal(rng, 150, 128), "nvfp4", axis=0) for size in (0.013, 0.077)))
    cotangent = host_normal(rng, 9, 256)
    oracle.assert_product(prepared_dgrad(cotangent, w, implementation), cotangent, oracle.values(w).T)


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", jnp.bfloat16), pytest.param("nvfp4", jnp.float32, marks=slow)])
def test_groups_of_any_size_and_rows_in_none(rng, implementation, format, dtype):
    w = jbs.prepare(random_weight(rng, format, 4, 70, 40), target=implementation)
    cotangent = host_normal(rng, 41, 40, dtype=dtype)
    for sizes in ([3, 1, 0, 25, 9, 2], [0, 0, 0, 0, 99, 0], [41, 0, 0, 0, 0, 0], [0, 11, 11, 11, 8, 0]):
        is_in_a_group = oracle.experts_of_rows(sizes, 41, 4, 1) >= 0
        poisoned = np.where(is_in_a_group[:, None], cotangent, np.nan).astype(dtype)
        gradient = dgrad(poisoned, w, np.array(sizes), 1, implementation=implementation)
        oracle.RaggedProduct(cotangent, oracle.values(w).mT, sizes, offset=1).assert_is(gradient)


@slow
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_nan_stays_in_its_experts_rows(rng, implementation, format):
    w, cotangent, sizes = host_normal(rng, 3, 70, 40), host_normal(rng, 12, 40, dtype=jnp.bfloat16), np.array([4, 3, 5])
    w[1, 5, 0] = np.nan
    w = jbs.quantize(w, format, axis=1)
    gradient = dgrad(cotangent, jbs.prepare(w, target=implementation), sizes, implementation=implementation)
    tight = is_tight(implementation, format, "bfloat16")
    oracle.RaggedProduct(cotangent, oracle.values(w).mT, sizes, is_tight=tight).assert_is(gradient)


@slow
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None)], ids=["cotangents and groups", "weights"])
def test_vmap_of_a_ragged_dgrad(rng, implementation, axes):
    stacks = random_weight(rng, "mxfp8_e4m3", 2, 3, 70, 40)
    stacked = host_normal(rng, 2, 20, 40, dtype=jnp.bfloat16), stacks, np.array([[4, 0, 15], [9, 9, 1]])
    arrays = [array if axis == 0 else array[0] for array, axis in zip(stacked, axes, strict=True)]
    gradients = jax.vmap(functools.partial(dgrad, implementation=implementation), axes)(*arrays)
    for index, gradient in enumerate(gradients):
        cotangent, w, sizes = (array[index if axis == 0 else 0] for array, axis in zip(stacked, axes, strict=True))
        oracle.RaggedProduct(cotangent, oracle.values(w).mT, sizes).assert_is(gradient)


def test_scratch_holds_only_a_few_matrices_however_many_experts(implementation):
    w = abstract_weight("mxfp4", 256, 512, 512, target=implementation)
    lowered = dgrad.lower(abstract(64, 512), w, abstract(256, dtype=jnp.int32), implementation=implementation)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 8 * 512 * 512 * 4
