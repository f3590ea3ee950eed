"""Tests NVFP4 with one scale for each 16 x 16 block, which a weight and its transpose share."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import QuantizeProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.reference import quantize as reference
from support.marks import GPU_BACKENDS, on
from support.oracles import oracle

pytestmark = pytest.mark.every_isa

SPEC = dataclasses.replace(SPECS[Format.NVFP4], block_rows=16)
# These shapes end inside a block and inside a kernel's tile, with and without rows that start on 16 bytes.
UNALIGNED, ALIGNED = ((3, 141, 141), jnp.float32), ((3, 72, 136), jnp.bfloat16)
SM90_CASES = [UNALIGNED, ALIGNED, ((3, 1, 5), jnp.float16), ((3, 83, 270), jnp.bfloat16)]


@functools.partial(jax.jit, static_argnames=("name", "is_transposed", "rule", "choice"))
def quantize(name, x, is_transposed=False, tensor_scale=None, seeds=None, rule="nearest", choice=None):
    """Blocks the last axis of `x`, which a kernel is given transposed if asked."""
    if name == "reference":
        return reference.quantize(x, SPEC, rule, choice or tensor_scale, seeds)
    problem = QuantizeProblem(SPEC, x.dtype, *x.shape, is_transposed)
    return registry.BACKENDS[name].quantize(problem, rule, x.mT if is_transposed else x, choice or tensor_scale, seeds)


def uneven_weights(rng, shape, dtype):
    """Returns matrices with uneven rows and columns, and a block of zeros.

    The last matrix has its largest value in a block with a NaN.
    """
    batch, rows, length = shape
    x = rng.standard_t(3, shape) * 2.0 ** (
        rng.integers(-6, 3, (batch, rows, 1)) + rng.integers(-6, 3, (batch, 1, length))
    )
    x[0, :16, :16], x[1, -1, -1], x[2, min(rows - 1, 9), 3], x[2, 0, 0] = 0, -np.inf, 60_000, np.nan
    return x.astype(dtype)


def by_element(blocks, shape):
    return blocks.repeat(16, axis=1).repeat(16, axis=2)[:, : shape[1], : shape[2]]


def values(packed, shape):
    data, scales, tensor_scale = map(np.asarray, packed)
    codes = oracle.unpack(data, 4)[..., : shape[2]]
    return oracle.E2M1[codes] * by_element(oracle.E4M3[scales], shape) * tensor_scale[..., None]


def expected(x):
    """Returns the tensor scales, the block scales and the values that the definition gives."""
    x = oracle.values(x)
    padded = np.pad(np.abs(x), [(0, 0), (0, -x.shape[1] % 16), (0, -x.shape[2] % 16)])
    amax = padded.reshape(len(x), -1, 16, padded.shape[2] // 16, 16).max(axis=(2, 4))
    is_finite = np.isfinite(amax)
    matrix_amax = amax.max(axis=(1, 2), keepdims=True, initial=0, where=is_finite)
    tensor_scale = np.where(matrix_amax > 0, matrix_amax / (6 * 448), 1).astype(np.float32).astype(np.float64)
    grid = oracle.FORMATS["mxfp8_e4m3"].grid
    scales = np.where(is_finite, np.maximum(oracle.round_to_grid(amax / (6 * tensor_scale), grid), grid[1]), np.nan)
    steps = by_element(scales * tensor_scale, x.shape)
    return tensor_scale, scales * (amax > 0), oracle.round_to_grid(x / steps, oracle.FORMATS["nvfp4"].grid) * steps


def assert_same_bytes(a, b):
    for leaves in zip(a, b, strict=True):
        np.testing.assert_array_equal(*leaves, strict=True)


@pytest.mark.parametrize(("shape", "dtype"), [UNALIGNED, ALIGNED])
def test_the_reference_follows_the_definition(rng, shape, dtype):
    x = uneven_weights(rng, shape, dtype)
    packed, (tensor_scale, scales, elements) = quantize("reference", x), expected(x)
    np.testing.assert_array_equal(packed.tensor_scale, np.broadcast_to(tensor_scale[..., 0], shape[:2]))
    np.testing.assert_array_equal(oracle.E4M3[np.asarray(packed.scales)], scales, strict=True)
    np.testing.assert_array_equal(values(packed, shape), elements)


@pytest.mark.parametrize(
    ("kernel_backend", "shape", "dtype", "is_transposed"),
    [
        on("cpu", *UNALIGNED, False),
        *(on(backend, *ALIGNED, True) for backend in ("cpu", "host", "sm80")),
        *(on("sm90", *case, is_transposed) for case in SM90_CASES for is_transposed in (False, True)),
    ],
    indirect=["kernel_backend"],
)
def test_kernels_write_the_bytes_of_the_reference(rng, kernel_backend, shape, dtype, is_transposed):
    x = uneven_weights(rng, shape, dtype)
    assert_same_bytes(quantize(kernel_backend, x, is_transposed), quantize("reference", x))


@pytest.mark.parametrize("kernel_backend", ["cpu", *GPU_BACKENDS], indirect=True)
def test_a_given_tensor_scale_and_stochastic_rounding(rng, kernel_backend):
    x = uneven_weights(rng, *UNALIGNED)
    options = {
        "tensor_scale": np.float32([[0.3], [1e-3], [2]]).repeat(x.shape[1], axis=1),
        "seeds": rng.integers(0, 2**32, (*x.shape[:2], 2), np.uint32),
    }
    assert_same_bytes(quantize(kernel_backend, x, **options), quantize("reference", x, **options))


def test_a_transpose_has_the_same_values(rng, implementation):
    x = uneven_weights(rng, *UNALIGNED)
    straight, transposed = (values(quantize(implementation, each), each.shape) for each in (x, x.swapaxes(1, 2)))
    np.testing.assert_array_equal(straight, transposed.swapaxes(1, 2))


@pytest.mark.parametrize("name", ["reference", "cpu", "sm90"])
@pytest.mark.parametrize("options", [{"rule": "mse"}, {"choice": "row"}])
def test_scales_by_row_are_refused(name, options):
    with pytest.raises(ValueError, match="blocks of 16 rows"):
        quantize(name, np.ones((1, 16, 16), np.float32), **options)
