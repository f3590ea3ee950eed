"""Checks what only a Hopper GPU can of `ragged_dot` and `moe`, beyond the contract."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.ops.moe import routing
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.gpu import kernel_variants, sm90_variants
from support.gpu.kernel_variants import forced_ragged
from support.gpu.sm90_variants import Pair
from support.marks import NEEDS
from support.oracles import oracle

pytestmark = NEEDS["sm90"]

COMMON_PAIRS = [Pair("bfloat16", "mxfp4"), Pair("fp8_1x128", "mxfp4"), Pair("fp8_1x128", "fp8_128x128")]
# These give every `tile_m`, groups of several tiles, and rows before and after the local groups.
SIZES = np.array([70, 1, 0, 8, 9, *range(31, 257, 16), 0, 0, 257, 600, 3, 90], np.int32)
ROWS, EXPERTS = int(SIZES.sum()) + 5, len(SIZES) - 2


def kernels(cases):
    params = [pytest.param(pair, shape, id=f"{pair}-{kernel_variants.name(shape)}") for pair, shape in cases]
    return pytest.mark.parametrize(("pair", "shape"), params)


def every_shape(pairs):
    return [(pair, shape) for pair in pairs for shape in pair.ragged_shapes]


# These have each of the other pairs, and each of their tile shapes.
OTHER_KERNELS = kernel_variants.covering(
    every_shape(pair for pair in sm90_variants.PAIRS if pair not in COMMON_PAIRS),
    lambda case: {case[0], kernel_variants.name(case[1])},
)


@functools.lru_cache(1)
def case(pair):
    rng = np.random.default_rng(0)
    x = pair.activations(jnp.asarray(rng.standard_normal((ROWS, 1160), np.float32) * rng.uniform(1, 9, (ROWS, 1))))
    w, bias = (
        pair.prepare(oracle.random_quantized(rng, pair.format, (EXPERTS, 584, 1160))).mT,
        eighths(rng, EXPERTS, 584),
    )
    return x, w, bias, oracle.RaggedProduct(x, w, SIZES, bias, 1, is_tight=not pair.x_format)


@kernels(every_shape(COMMON_PAIRS) + OTHER_KERNELS)
def test_every_tile_shape(pair, shape):
    x, w, bias, expected = case(pair)
    for config in pair.ragged_schedules(shape)[0 if pair in COMMON_PAIRS else -1 :]:
        expected.assert_is(forced_ragged(config, x, w, SIZES, bias, offset=1), config)


@kernels(every_shape(COMMON_PAIRS[:1]))
def test_every_reader_and_writer(rng, pair, shape):
    x, w, _ = epilogue_cases.operands(rng, (ROWS, 128), (EXPERTS, 128, 336))
    residual, by_row = eighths(rng, ROWS, 336, dtype=jnp.bfloat16), eighths(rng, ROWS, 1)
    y = oracle.RaggedProduct(x, w, SIZES, offset=1).exact * oracle.values(by_row) + oracle.values(residual)
    y[oracle.experts_of_rows(SIZES, ROWS, EXPERTS, 1) < 0] = 0

    def epilogue(y):
        y = y * by_row + residual
        return y[:, ::2] + y[:, 1::2], y.mT

    for config in pair.ragged_schedules(shape):
        run = functools.partial(forced_ragged, config, x, w, SIZES, None, offset=1, out_dtype=jnp.float32)
        assert_close(run(epilogue), (y[:, ::2] + y[:, 1::2], y.T))
    quantized = run(lambda y: y * by_row + residual, out_format="mxfp8")
    oracle.assert_same_bytes(quantized, jbs.quantize(y.astype(np.float32), "mxfp8"))


@pytest.mark.parametrize("rows", [40, 400, 2000])
def test_deep_weight_rows_in_tiles_of_few_rows(rng, rows):
    """Blocks far below their row's largest take the careful loop, which is compiled for the largest `tile_m` only."""
    x = jbs.quantize(rng.standard_normal((rows, 512), np.float32), "fp8_1x128")
    scales = 2.0 ** np.repeat(rng.integers(-13, 1, (8, 16, 4096)), 32, axis=1)
    w = jbs.quantize(rng.standard_normal(scales.shape, np.float32) * scales, "mxfp4", axis=1)
    sizes = [3, 0, 9, 17, 1, 5, 0, 99]
    oracle.RaggedProduct(x, w, sizes, is_tight=False).assert_is(jbs.ragged_dot(x, w, sizes, implementation="sm90"))


@pytest.mark.large
def test_offsets_past_32_bits():
    def weights():
        one = jbs.prepare(jbs.quantize(jnp.ones((1, 2048, 4096), jnp.bfloat16), "fp8_128x128"))
        return jax.tree.map(lambda leaf: jnp.pad(leaf, [(512, 0)] + [(0, 0)] * (leaf.ndim - 1)), one).mT

    sizes = jnp.zeros(513, jnp.int32).at[-1].set(1)
    result = jbs.ragged_dot(jnp.ones((1, 4096), jnp.bfloat16), jax.jit(weights)(), sizes, implementation="sm90")
    np.testing.assert_array_equal(result, np.full((1, 2048), 4096))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "features"),
    [(1, 4, 128, 2880), (9001, 4, 32, 264), (3000, 9, 4096, 3), (700, 1, 1, 20000)],
)
def test_dispatch_is_a_stable_sort(rng, tokens, top_k, experts, features):
    x = rng.standard_normal((tokens, features), np.float32).astype(jnp.bfloat16)
    ids = rng.integers(0, experts + 3, (tokens, top_k), np.int32)
    rows, sizes, row_indices = routing.dispatch(
        jnp.asarray(x), jnp.asarray(ids), jnp.int32(1), experts=experts, implementation="sm90"
    )
    buckets = np.where((ids >= 1) & (ids <= experts), ids - 1, experts).ravel()
    order = np.argsort(buckets, kind="stable")
    np.testing.assert_array_equal(np.asarray(rows).view(np.uint16), x[order // top_k].view(np.uint16))
    np.testing.assert_array_equal(sizes, np.bincount(buckets, minlength=experts)[:experts])
    np.testing.assert_array_equal(
        row_indices.ravel(), np.where(buckets < experts, np.argsort(order), ~np.argsort(order))
    )
