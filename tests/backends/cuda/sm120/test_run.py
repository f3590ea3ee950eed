"""Checks what only a GPU can of the `sm120` matmuls, beyond the contract. Other cards run the simulator."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda.sm80.matmul import candidates
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats
from jax_blockscale.backends.cuda.sm120.backend import Sm120
from jax_blockscale.formats import Format
from simulators.sm120 import sm120_simulator
from support.generators.epilogue_cases import eighths
from support.gpu.header_edits import SM120_FAULTS
from support.gpu.kernel_variants import forced, forced_ragged, rotating_splits
from support.gpu.ragged_groups import EXPERTS, ROWS, SIZES
from support.marks import NEEDS
from support.oracles import oracle

pytestmark = NEEDS["sm120"]

matmul = functools.partial(jbs.matmul, implementation="sm120", out_dtype=jnp.float32)
KINDS = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp4")]
each_kind = pytest.mark.parametrize("pair", KINDS, ids="-".join)


def prepared_operands(rng, pair, x_shape, w_shape):
    """Returns quantized activations and a prepared weight. `w_shape` is `[..., N, K]`."""
    w = jbs.prepare(oracle.random_quantized(rng, pair[1], w_shape), input_format=pair[0], target="sm120")
    return oracle.random_quantized(rng, pair[0], x_shape), w.mT


def configs(pair, is_ragged=False):
    shapes = candidates.shapes(OperandFormats(Format(pair[1]), x_format=Format(pair[0])), Sm120().gpu, is_ragged)
    return rotating_splits(shapes, KINDS.index(pair))


@pytest.mark.parametrize("pair", oracle.SCALED_PAIRS, ids="-".join)
def test_every_pair(rng, pair):
    x, w = prepared_operands(rng, pair, (19, 420), (70, 420))
    oracle.assert_product(matmul(x, w), x, w)


@each_kind
class TestEveryTileShape:
    """Each axis ends inside a tile, and K wraps every pipeline."""

    def test_dense(self, rng, pair):
        (x, w), bias = prepared_operands(rng, pair, (2, 67, 4130), (2, 136, 4130)), eighths(rng, 2, 1, 136)
        expected = oracle.Product(x, w, bias)
        for config in configs(pair):
            expected.assert_is(forced(config, x, w, bias, None, jnp.float32, backend="sm120"), config)

    def test_ragged(self, rng, pair):
        (x, w), bias = prepared_operands(rng, pair, (ROWS, 1160), (EXPERTS, 136, 1160)), eighths(rng, EXPERTS, 136)
        expected = oracle.RaggedProduct(x, w, SIZES, bias, 1)
        for config in configs(pair, is_ragged=True):
            expected.assert_is(forced_ragged(config, x, w, SIZES, bias, offset=1, backend="sm120"), config)


@each_kind
def test_a_scale_that_is_nan_spoils_only_its_row_or_column(rng, pair):
    def spoiled(q, row):
        data, scales, tensor_scale = q.to_packed()
        return jbs.from_packed(data, scales.at[row, 3].set(0xFF), q.format, tensor_scale=tensor_scale, length=200)

    x, w = (
        spoiled(oracle.random_quantized(rng, format, (9, 200)), row) for format, row in zip(pair, (2, 5), strict=True)
    )
    result = matmul(x, w.T)
    assert np.isnan(result).sum() == 17
    oracle.assert_product(result, x, w.T)


@each_kind
def test_an_epilogue_that_quantizes(rng, pair):
    x, w = prepared_operands(rng, pair, (37, 300), (256, 300))
    result = matmul(x, w, epilogue=lambda y: y[..., ::2] * y[..., 1::2], out_format="mxfp8", split_k=1)
    y = matmul(x, w, split_k=1)
    np.testing.assert_array_equal(oracle.values(result), oracle.values(jbs.quantize(y[:, ::2] * y[:, 1::2], "mxfp8")))


@pytest.mark.parametrize("fault", SM120_FAULTS)
def test_a_broken_kernel_fails(rng, monkeypatch, fault):
    edit, pair = SM120_FAULTS[fault]
    x, w = prepared_operands(rng, pair, (19, 420), (70, 420))
    result = sm120_simulator.with_fault(monkeypatch, edit, lambda: matmul(x, w))
    with pytest.raises(AssertionError, match="wrong"):
        oracle.assert_product(result, x, w, is_tight=False)
