"""Tests the gradient of x through a frozen weight on every back end, whether it has a kernel or expands the weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import abstract, abstract_weight, host_normal, random_weight
from support.oracles import oracle

slow = pytest.mark.slow


@functools.partial(jax.jit, static_argnames=("implementation", "precision"))
def dgrad(cotangent, w, sizes=None, offset=0, *, implementation, precision=None):
    """Returns the gradient of the x of `matmul`, or with `sizes` of `ragged_dot`."""
    ragged = functools.partial(jbs.ragged_dot, group_sizes=sizes, group_offset=offset)
    multiply = jbs.matmul if sizes is None else ragged
    x = jnp.zeros((*cotangent.shape[:-1], w.shape[-2]), cotangent.dtype)
    return jax.vjp(lambda x: multiply(x, w, implementation=implementation, precision=precision), x)[1](cotangent)[0]


@pytest.mark.parametrize(
    ("format", "dtype", "precision", "is_tight"),
    [
        ("mxfp6_e3m2", "bfloat16", None, True),
        pytest.param("mxint8", "float32", None, True, marks=slow),
        pytest.param("mxfp8_e5m2", "float16", None, True, marks=slow),
        pytest.param("nvfp4", "bfloat16", None, False, marks=slow),
        pytest.param("nvfp4", "bfloat16", "highest", True, marks=slow),
        pytest.param("fp8_row", "float32", None, True, marks=slow),
        pytest.param("fp8_1x128", "bfloat16", None, False, marks=slow),
    ],
)
def test_a_batch_of_weights_that_are_not_prepared(rng, implementation, format, dtype, precision, is_tight):
    w, cotangent = random_weight(rng, format, 2, 150, 70), host_normal(rng, 2, 9, 70, dtype=jnp.dtype(dtype))
    gradient = dgrad(cotangent, w, implementation=implementation, precision=precision)
    oracle.assert_product(gradient, cotangent, oracle.values(w).mT, is_tight=is_tight)


@slow
def test_a_weight_that_is_prepared_for_quantized_activations(rng, implementation):
    w = jbs.prepare(random_weight(rng, "mxfp4", 150, 70), input_format="mxfp8", target=implementation)
    cotangent = host_normal(rng, 9, 70, dtype=jnp.bfloat16)
    oracle.assert_product(dgrad(cotangent, w, implementation=implementation), cotangent, oracle.values(w).T)


@slow
def test_mx_rows_of_very_different_sizes(rng, implementation):
    """Such rows have row scales other than one, and here each adds about as much to the gradient."""
    sizes = 2.0 ** rng.integers(-50, 40, 70)
    w = jbs.quantize((host_normal(rng, 150, 70) * sizes).astype(np.float32), "mxfp4", axis=0)
    cotangent = (host_normal(rng, 9, 70) / sizes).astype(jnp.bfloat16)
    gradient = dgrad(cotangent, jbs.prepare(w, target=implementation), implementation=implementation)
    oracle.assert_product(gradient, cotangent, oracle.values(w).T)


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
    assert np.isnan(oracle.values(gradient)[4:7, 5]).all()
    for expert, rows in ((0, slice(4)), (2, slice(7, 12))):
        oracle.assert_product(gradient[rows], cotangent[rows], oracle.values(w)[expert].T, is_tight=format == "mxfp4")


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
