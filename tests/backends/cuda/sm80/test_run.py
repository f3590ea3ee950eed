"""Checks what only a GPU can of the `sm80` matmuls, beyond the contract."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm80.matmul import candidates
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.formats import Format
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.gpu.kernel_variants import covering, forced, forced_ragged, name, rotating_splits, warpgroup_layout
from support.gpu.ragged_groups import EXPERTS, ROWS, SIZES
from support.operands import normal
from support.oracles import oracle

pytestmark = pytest.mark.gpu

MXFP4 = OperandFormats(Format.MXFP4)
SHAPES = candidates.shapes(MXFP4, Sm80().gpu)
EVERY_FORMATS = [OperandFormats(Format(format), terms=terms) for terms in (1, 2) for format in oracle.FORMATS]


def features(kernel):
    """Asks for every tile shape of MXFP4 and of each mainloop, and every layout of warpgroups of any format."""
    formats, shape = kernel
    mainloop = formats == MXFP4, formats.terms, formats.has_group_scales
    return {(mainloop, name(shape)), (formats, shape.is_ragged or warpgroup_layout(shape))}


def configs(formats, is_ragged=False):
    kernels = [(each, shape) for each in EVERY_FORMATS for shape in candidates.shapes(each, Sm80().gpu, is_ragged)]
    shapes = [shape for own, shape in covering(kernels, features) if own == formats]
    return rotating_splits(shapes, EVERY_FORMATS.index(formats))


def prepared_operands(rng, formats, x_shape, w_shape):
    """Returns plain activations and a prepared weight. `w_shape` is `[..., N, K]`."""
    x = normal(rng, *x_shape, dtype=jnp.bfloat16 if formats.terms == 1 else jnp.float32)
    return x, jbs.prepare(oracle.random_quantized(rng, formats.format, w_shape), target="sm80").mT


@pytest.mark.parametrize("formats", EVERY_FORMATS, ids=lambda formats: f"{formats.format}-{formats.terms}")
class TestEveryTileShape:
    """Each axis ends inside a tile, and K wraps every pipeline."""

    def test_dense(self, rng, formats):
        (x, w), bias = prepared_operands(rng, formats, (2, 259, 4130), (2, 328, 4130)), eighths(rng, 2, 1, 328)
        expected = oracle.Product(x, w, bias)
        for config in configs(formats):
            expected.assert_is(forced(config, x, w, bias, None, jnp.float32), config)

    def test_ragged(self, rng, formats):
        (x, w), bias = prepared_operands(rng, formats, (ROWS, 1160), (EXPERTS, 328, 1160)), eighths(rng, EXPERTS, 328)
        expected = oracle.RaggedProduct(x, w, SIZES, bias, 1)
        for config in configs(formats, is_ragged=True):
            expected.assert_is(forced_ragged(config, x, w, SIZES, bias, offset=1), config)


@pytest.mark.parametrize("shape", SHAPES, ids=name)
def test_every_reader_and_writer_on_every_tile_shape(rng, shape):
    """There are inner and edge tiles. The shapes rotate through the formats."""
    index, out_formats = SHAPES.index(shape), [*oracle.MX, "nvfp4", "fp8_1x128"]
    config = dataclasses.replace(shape, split_k=1 + index // 2 % 2)
    m, n, format = 2 * shape.block_m + 2 + index % 2, 352, out_formats[index % len(out_formats)]
    x, w, y = epilogue_cases.operands(rng, (2, m, 600), (2, 600, n))
    full, half = eighths(rng, 2, m, n, dtype=jnp.bfloat16), eighths(rng, 1, m, n // 2)
    row, column = eighths(rng, 2, m, 1), eighths(rng, 1, 1, n)

    def epilogue(y, full=full, half=half, row=row, column=column):
        return y * column + full, y[..., ::2] * row - y[..., 1::2] * half

    exact, run = epilogue(y, *map(oracle.values, (full, half, row, column))), functools.partial(forced, config, x, w)
    assert_close(run(None, lambda y: (*epilogue(y), y.mT), jnp.float32), (*exact, y.mT), error=0.0)
    scale = 0.01 if format == "nvfp4" else None
    for result, each in zip(run(None, epilogue, jnp.float32, format, scale), exact, strict=True):
        # The sign of a zero depends on the order of a sum.
        expected = jbs.quantize(each.astype(np.float32), format, tensor_scale=scale)
        np.testing.assert_array_equal(oracle.values(result), oracle.values(expected))


def test_one_kernel_with_more_and_more_shared_memory():
    parameters = Parameters()
    body = f"*{parameters.result(jax.ShapeDtypeStruct((), jnp.int32))} = {parameters.integer(7)};"
    for shared_bytes in 1024, 90 << 10:
        kernel = Kernel("jbs_test", ["common/epilogue/operands.cuh"], body, 1, 1, parameters, shared_bytes=shared_bytes)
        assert Sm80().launch(kernel)[0] == 7


def test_several_raster_groups(rng):
    x, w = prepared_operands(rng, MXFP4, (2500, 2048), (520, 2048))
    oracle.assert_product(jbs.matmul(x, w, implementation="sm80"), x, w)


@pytest.mark.parametrize(("m", "split_k"), [(1, None), (64, 2), (100, 5), (4096, None)])
def test_repeats_give_the_same_bits(rng, m, split_k):
    matmul = functools.partial(jbs.matmul, *prepared_operands(rng, MXFP4, (m, 4096), (4096, 4096)), split_k=split_k)
    first = matmul(implementation="sm80")
    assert all((matmul(implementation="sm80") == first).all() for _ in range(100))


@pytest.mark.large
def test_offsets_past_32_bits(rng):
    """The last of 257 experts lies past 2^32 bytes, and its rows of the result past 2^31 elements."""
    x, last = prepared_operands(rng, MXFP4, (1024, 4096), (8192, 4096))
    experts = jax.tree.map(lambda leaf: jnp.zeros((257, *leaf.shape), leaf.dtype).at[-1].set(leaf), last)
    oracle.assert_product(jbs.matmul(x, experts, implementation="sm80")[-1, -8:], x[-8:], last)
