"""Checks each `sm100` kernel against float64: on the simulator of its instructions, or on a B200."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda.sm100.matmul import heuristics
from jax_blockscale.backends.cuda.sm100.matmul.config import Config, OperandFormats
from jax_blockscale.formats import Format
from jax_blockscale.selftest import checks
from simulators.sm100 import sm100_simulator
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.gpu import kernel_variants
from support.gpu.header_edits import SM100_FAULTS, WRONG_RESULT
from support.marks import on
from support.operands import normal, random_operands
from support.oracles import oracle
from support.segmented import SegmentedProduct, segmented

thorough = pytest.mark.thorough
forced = functools.partial(kernel_variants.forced, backend="sm100")
forced_ragged = functools.partial(kernel_variants.forced_ragged, backend="sm100")

# One pair for each kind of MMA.
MIXED, MXFP4, NVFP4 = KINDS = [("mxfp8_e4m3", "mxfp4"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
# These give every `tile_m`, groups of several tiles and of none, and rows before and after the local groups.
SIZES = np.array([70, 1, 0, 8, 17, 33, 64, 0, 0, 131, 3, 40], np.int32)
ROWS, EXPERTS = int(SIZES.sum()) + 5, len(SIZES) - 2


@pytest.fixture(params=["cpu", *sm100_simulator.ON_GPUS])
def machine(request):
    with sm100_simulator.installed(request.param):
        yield


def shapes(pair, **problem):
    return heuristics.shapes(OperandFormats(*map(Format, reversed(pair))), **problem)


def variants(in_ci, **problem):
    """Yields every tile shape of every kind of MMA. They rotate through split-K factors."""
    cases = ((pair, shape) for pair in KINDS for shape in shapes(pair, **problem))
    for (pair, shape), split_k in zip(cases, itertools.cycle([1, 1, 3, 1, 2, 1, 8]), strict=False):
        name = f"{pair[0]}-{shape.block_m}x{shape.block_n}"
        config = dataclasses.replace(shape, split_k=split_k)
        yield pytest.param(pair, config, id=f"{name}-split{split_k}", marks=() if name in in_ci else thorough)


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, id="-".join(pair), marks=() if pair == ("mxfp6_e2m3", "mxfp8_e5m2") else thorough)
        for pair in oracle.SCALED_PAIRS
    ],
)
def test_every_pair(rng, machine, pair):
    for m, n, k in (1, 1, 1), (3, 65, 33), (19, 131, 650):
        x, w = random_operands(rng, *pair, (m, k), (k, n))
        oracle.assert_product(jbs.matmul(x, w, out_dtype=jnp.float32, split_k=1, implementation="sm100"), x, w)


@pytest.mark.parametrize(("pair", "config"), list(variants({"mxfp4-128x256", "nvfp4-128x128"})))
def test_dense(rng, machine, pair, config):
    """Each axis ends inside a tile, a pair's second CTA lies past N, and every pipeline wraps."""
    m = config.block_m + 35
    (x, w), bias = random_operands(rng, *pair, (2, m, 1100), (2, 1100, 328)), eighths(rng, 2, 1, 328)
    oracle.assert_product(forced(dataclasses.replace(config, stages=3), x, w, bias, None, jnp.float32), x, w, bias)


@pytest.mark.parametrize(("pair", "config"), list(variants({"nvfp4-32x128"}, is_ragged=True)))
def test_ragged(rng, machine, pair, config):
    (x, w), bias = random_operands(rng, *pair, (ROWS, 600), (EXPERTS, 600, 136)), eighths(rng, EXPERTS, 136)
    result = forced_ragged(config, x, w, SIZES, bias, None, jnp.float32, offset=1)
    oracle.RaggedProduct(x, w, SIZES, bias, 1).assert_is(result)


@pytest.mark.parametrize(("pair", "config"), list(variants({"mxfp4-192x256"}, is_k_grouped=True)))
def test_segmented(rng, machine, pair, config):
    bounds = 128 * np.cumsum([1, 0, 1, 3, 0, 0, 2, 1, 0])
    x, w = random_operands(rng, *pair, (config.block_m + 3, 1152), (1152, 136))
    SegmentedProduct(x, w, bounds, "sm100").assert_is(segmented(x, w, bounds, "sm100", config=config))


@thorough
@pytest.mark.parametrize("blocks", [1, 2])
def test_one_accumulator_of_the_widest_mma(rng, machine, blocks):
    x, w = random_operands(rng, *NVFP4, (800, 520), (520, 300))
    config = Config(256, warpgroups_n=blocks, wg_k_tiles=4, accumulators=1)
    oracle.assert_product(forced(config, x, w, None, None, jnp.float32), x, w)


@thorough
@pytest.mark.parametrize(
    "shapes", [((3, 5, 96), (96, 10)), ((5, 96), (3, 96, 10)), ((2, 1, 4, 96), (3, 96, 10))], ids=str
)
def test_tensor_scales_of_x_broadcast_with_it(rng, machine, shapes):
    x, w = random_operands(rng, *NVFP4, *shapes)
    oracle.assert_product(jbs.matmul(x, w, out_dtype=jnp.float32, implementation="sm100"), x, w)


@thorough
def test_a_few_negative_scales(rng, machine):
    """Most spans are then read in place, and the others from their copies."""

    def with_negatives(q, *places):
        data, scales, tensor_scale = q.to_packed()
        scales = np.array(scales) & 0x7F
        scales[tuple(zip(*places, strict=True))] |= 0x80
        return jbs.from_packed(data, scales, "nvfp4", tensor_scale=tensor_scale, length=q.shape[q.axis])

    x, w = random_operands(rng, *NVFP4, (300, 1040), (1040, 300))
    x, w = with_negatives(x, (0, 64), (255, 16)), with_negatives(w, (127, 15), (299, 32)).mT
    oracle.assert_product(jbs.matmul(x, w, out_dtype=jnp.float32, implementation="sm100"), x, w)


@thorough
@pytest.mark.parametrize("format", [format for x_format, format in oracle.SCALED_PAIRS if x_format == format])
def test_every_code_under_every_scale(machine, format):
    """An identity picks out each value of the other operand, on either side."""
    definition = oracle.FORMATS[format]
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(256 // definition.block, axis=1)
    codes = np.resize(np.flatnonzero(np.isfinite(definition.values)), 256)
    every = jbs.from_packed(oracle.pack(np.tile(codes, (256, 1)), definition.bits), scales, format)
    ones = oracle.pack(np.eye(256, dtype=np.uint8) * np.flatnonzero(definition.values == 1)[0], definition.bits)
    matmul = functools.partial(jbs.matmul, out_dtype=jnp.float32, implementation="sm100")
    # Products are normal floats: the larger identity meets the small scales.
    larger, smaller = (0x40, 0x30) if format == "nvfp4" else (147, 107)
    for byte, rows in (larger, slice(0, 128)), (smaller, slice(128, 256)):
        identity = jbs.from_packed(ones, np.full_like(scales, byte), format)
        expected = definition.scale_values[byte] * oracle.values(every)[rows]
        np.testing.assert_array_equal(matmul(every, identity.T)[rows], expected)
        np.testing.assert_array_equal(matmul(identity, every.T).T[rows], expected)


@pytest.mark.parametrize(
    ("block_m", "blocks", "split_k", "format"),
    [
        pytest.param(32, 1, 1, "mxfp4", marks=thorough),
        pytest.param(64, 1, 2, "fp8_1x128", marks=thorough),
        pytest.param(128, 1, 1, "mxfp6_e3m2", marks=thorough),
        pytest.param(128, 2, 3, "nvfp4", marks=thorough),
        (192, 2, 1, "mxfp8_e4m3"),
    ],
)
def test_every_reader_and_writer(rng, machine, block_m, blocks, split_k, format):
    """There are inner and edge epilogue subtiles."""
    config, m, n = Config(block_m, warpgroups_n=blocks, split_k=split_k), block_m + 34 + split_k // 2, 352
    x, w, y = epilogue_cases.operands(rng, (2, m, 300), (2, 300, n))
    full, half = eighths(rng, 2, m, n, dtype=jnp.bfloat16), eighths(rng, 1, m, n // 2)
    row, column = eighths(rng, 2, m, 1), eighths(rng, 1, 1, n)

    def epilogue(y, full=full, half=half, row=row, column=column):
        return y * column + full, y[..., ::2] * row - y[..., 1::2] * half

    exact = epilogue(y, *map(oracle.values, (full, half, row, column)))
    run = functools.partial(forced, config, jbs.quantize(x, "mxfp8"), w, None)
    assert_close(run(lambda y: (*epilogue(y), y.mT), jnp.float32), (*exact, y.mT), error=0.0)
    scale = 0.01 if format == "nvfp4" else None
    for result, each in zip(run(epilogue, jnp.float32, format, scale), exact, strict=True):
        # The sign of a zero depends on the order of a sum.
        expected = jbs.quantize(each.astype(np.float32), format, tensor_scale=scale)
        np.testing.assert_array_equal(oracle.values(result), oracle.values(expected))


@thorough
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_gradients_under_a_recipe(rng, machine, recipe):
    """Every back end rounds to the same bytes, so only the order of the sums differs from the reference's."""
    x, w = (normal(rng, *shape, dtype=jnp.float32) for shape in ((70, 96), (3, 96, 40)))
    cotangent = normal(rng, 70, 40, dtype=jnp.float32)

    def gradients(implementation):
        options = {"recipe": recipe, "key": jax.random.key(0), "implementation": implementation}

        def layer(x, w):
            return jbs.matmul(x, w[0], **options) + jbs.ragged_dot(x, w, [20, 0, 45], **options)

        return jax.vjp(layer, x, w)[1](cotangent)

    for got, expected in zip(gradients("sm100"), gradients("reference"), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2.0**-14 * np.abs(expected).max())


def faults():
    for name, (_, symptom) in SM100_FAULTS.items():
        yield pytest.param("cpu", name, marks=() if name in ("scale id", "swizzle") else thorough)
        if symptom == WRONG_RESULT:
            yield on("sm90", name)


def check_a_matmul_on_a_pair_of_ctas(rng):
    x, w = random_operands(rng, *MIXED, (130, 384), (384, 200))
    oracle.assert_product(forced(Config(128, warpgroups_n=2), x, w, None, None, jnp.float32), x, w)


def test_with_no_fault(rng, machine):
    check_a_matmul_on_a_pair_of_ctas(rng)


@pytest.mark.parametrize(("place", "fault"), list(faults()))
def test_a_fault_is_caught(rng, place, fault):
    edit, symptom = SM100_FAULTS[fault]
    with (
        sm100_simulator.installed(place, edit),
        pytest.raises((AssertionError, jax.errors.JaxRuntimeError, ValueError), match=symptom),
    ):
        check_a_matmul_on_a_pair_of_ctas(rng)


@pytest.mark.parametrize("place", sm100_simulator.ON_GPUS)
@pytest.mark.parametrize("shard", range(7))
def test_selftest(place, shard):
    """The self-test also runs the kernels that are borrowed from `sm80`."""
    with sm100_simulator.installed(place):
        for name in list(checks.CHECKS)[shard::7]:
            checks.run(name, "sm100")
