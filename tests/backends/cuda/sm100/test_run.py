"""Each `sm100` kernel against float64: on the simulator of its instructions, or on a B200."""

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
from ops.matmul.test_segmented import SegmentedProduct, segmented
from simulators.sm100 import sm100_simulator
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.gpu import kernel_variants
from support.oracles import oracle

thorough = pytest.mark.thorough
forced = functools.partial(kernel_variants.forced, backend="sm100")
forced_ragged = functools.partial(kernel_variants.forced_ragged, backend="sm100")

# One for each kind of MMA.
MIXED, MXFP4, NVFP4 = KINDS = [("mxfp8_e4m3", "mxfp4"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
# Groups of every width, of several tiles, and of none; and tokens before and after the local groups.
SIZES = np.array([70, 1, 0, 8, 17, 33, 64, 0, 0, 131, 3, 40], np.int32)
ROWS, EXPERTS = int(SIZES.sum()) + 5, len(SIZES) - 2


@pytest.fixture(params=["cpu", *sm100_simulator.ON_GPUS])
def machine(request):
    with sm100_simulator.installed(request.param):
        yield


def shapes(pair, **problem):
    return heuristics.shapes(OperandFormats(*map(Format, reversed(pair))), **problem)


def variants(in_ci, **problem):
    """Every shape of every kind. They take the splits in turn."""
    cases = ((pair, shape) for pair in KINDS for shape in shapes(pair, **problem))
    for (pair, shape), split_k in zip(cases, itertools.cycle([1, 1, 3, 1, 2, 1, 8]), strict=False):
        name = f"{pair[0]}-{shape.block_m}x{shape.block_n}"
        config = dataclasses.replace(shape, split_k=split_k)
        yield pytest.param(pair, config, id=f"{name}-split{split_k}", marks=() if name in in_ci else thorough)


def operands(rng, pair, x_shape, w_shape):
    """NVFP4's have negative scales among them."""
    return oracle.random_quantized(rng, pair[0], x_shape), oracle.random_quantized(rng, pair[1], w_shape, axis=-2)


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, id="-".join(pair), marks=() if pair == ("mxfp6_e2m3", "mxfp8_e5m2") else thorough)
        for pair in oracle.SCALED_PAIRS
    ],
)
def test_every_pair(rng, machine, pair):
    for m, n, k in (1, 1, 1), (3, 65, 33), (19, 131, 650):
        x, w = operands(rng, pair, (m, k), (k, n))
        oracle.assert_product(jbs.matmul(x, w, out_dtype=jnp.float32, split_k=1, implementation="sm100"), x, w)


@pytest.mark.parametrize(("pair", "config"), list(variants({"mxfp4-128x256", "nvfp4-128x128"})))
def test_dense(rng, machine, pair, config):
    """Each axis ends inside a tile, a pair's second block past the last channel, and every ring wraps."""
    m = config.block_m + 35
    (x, w), bias = operands(rng, pair, (2, m, 1100), (2, 1100, 328)), eighths(rng, 2, 1, 328)
    oracle.assert_product(forced(dataclasses.replace(config, stages=3), x, w, bias, None, jnp.float32), x, w, bias)


@pytest.mark.parametrize(("pair", "config"), list(variants({"nvfp4-32x128"}, is_ragged=True)))
def test_ragged(rng, machine, pair, config):
    (x, w), bias = operands(rng, pair, (ROWS, 600), (EXPERTS, 600, 136)), eighths(rng, EXPERTS, 136)
    result = forced_ragged(config, x, w, SIZES, bias, None, jnp.float32, offset=1)
    oracle.RaggedProduct(x, w, SIZES, bias, 1).assert_is(result)


@pytest.mark.parametrize(("pair", "config"), list(variants({"mxfp4-192x256"}, is_k_grouped=True)))
def test_segmented(rng, machine, pair, config):
    bounds = 128 * np.cumsum([1, 0, 1, 3, 0, 0, 2, 1, 0])
    x, w = operands(rng, pair, (config.block_m + 3, 1152), (1152, 136))
    SegmentedProduct(x, w, bounds, "sm100").assert_is(segmented(x, w, bounds, "sm100", config=config))


@thorough
@pytest.mark.parametrize("blocks", [1, 2])
def test_one_accumulator_of_the_widest_mma(rng, machine, blocks):
    x, w = operands(rng, NVFP4, (800, 520), (520, 300))
    config = Config(256, warpgroups_n=blocks, wg_k_tiles=4, accumulators=1)
    oracle.assert_product(forced(config, x, w, None, None, jnp.float32), x, w)


@thorough
@pytest.mark.parametrize(
    "shapes", [((3, 5, 96), (96, 10)), ((5, 96), (3, 96, 10)), ((2, 1, 4, 96), (3, 96, 10))], ids=str
)
def test_tensor_scales_of_x_broadcast_with_it(rng, machine, shapes):
    x, w = operands(rng, NVFP4, *shapes)
    oracle.assert_product(jbs.matmul(x, w, out_dtype=jnp.float32, implementation="sm100"), x, w)


@thorough
def test_a_few_negative_scales(rng, machine):
    """Most spans are then read in place, and the others from their copies."""

    def with_negatives(q, *places):
        data, scales, tensor_scale = q.to_packed()
        scales = np.array(scales) & 0x7F
        scales[tuple(zip(*places, strict=True))] |= 0x80
        return jbs.from_packed(data, scales, "nvfp4", tensor_scale=tensor_scale, length=q.shape[q.axis])

    x, w = operands(rng, NVFP4, (300, 1040), (1040, 300))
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
    """There are inner and edge slices."""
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
    x, w = (jnp.asarray(rng.standard_normal(shape), jnp.float32) for shape in ((70, 96), (3, 96, 40)))
    cotangent = jnp.asarray(rng.standard_normal((70, 40)), jnp.float32)

    def gradients(implementation):
        options = {"recipe": recipe, "key": jax.random.key(0), "implementation": implementation}

        def layer(x, w):
            return jbs.matmul(x, w[0], **options) + jbs.ragged_dot(x, w, [20, 0, 45], **options)

        return jax.vjp(layer, x, w)[1](cotangent)

    for got, expected in zip(gradients("sm100"), gradients("reference"), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2.0**-14 * np.abs(expected).max())


# A header, a piece of it, what breaks that, and how the simulator shows it.
WRONG = r"\d+ of \d+ wrong"
FAULTS = {
    "scale id": ("descriptors", "scale_byte << 4 |", "(scale_byte ^ 1) << 4 |", WRONG),
    "swizzle": ("descriptors", "kRowBytes == 128 ? 2", "kRowBytes == 128 ? 4", WRONG),
    "row of a scale": ("matmul/config", "words[row % 32][row / 32]", "words[row / 4][row % 4]", WRONG),
    "element type": ("descriptors", "3 - e.mantissa_bits", "e.mantissa_bits - 2", WRONG),
    "stride": ("descriptors", "= 8 * kRowBytes / 16", "= 4 * kRowBytes / 16", WRONG),
    "stage's columns": (
        "matmul/mainloop",
        "x_scales.of_block(block)",
        "memory.x_scales(0).of_block(block)",
        WRONG,
    ),
    "accumulation": ("matmul/mainloop", "step > job.first_step || mma > 0", "true", WRONG),
    "neighbours": ("tensor_memory", "threadIdx.x & 4", "!(threadIdx.x & 4)", WRONG),
    # On a GPU these would trap, or need not show.
    "version": ("descriptors", "kVersion = 1", "kVersion = 0", "bits 46 to 48"),
    "scale type": ("descriptors", "kind != Kind::kNvf4", "kind == Kind::kNvf4", "only UE8M0"),
    "shape": ("descriptors", "mma_m / 128 << 27", "mma_m / 256 << 27", "no such shape"),
    "lanes": ("tensor_memory", "warp_index() % 4 * 32", "0", "lanes that are not its own"),
    "columns": ("tensor_memory", "{address_ + index * C.block_m}", "{512 - 4}", "not allocated"),
    "counted bytes": ("matmul/loader", "* kBits / C.formats.container_bits()", "", "deadlock"),
    "fence": ("matmul/accumulators", "fence_before_sync();", "", "no fence::before_thread_sync"),
    "other fence": ("matmul/mainloop", "fence_after_sync();", "", "no fence::after_thread_sync"),
    "deallocation": ("matmul/kernel", "memory.deallocate()", "", "leaves with tensor memory"),
    "peer's stage": ("matmul/kernel", "Blocks::is_leader() ? C.blocks() : 1", "1", f"{WRONG}|the simulator refuses"),
    "accumulator's wait": (
        "matmul/accumulators",
        "barriers.full[cursor.stage].wait(cursor.parity);",
        "",
        f"{WRONG}|refuses",
    ),
}


def faults():
    for name, (*_, symptom) in FAULTS.items():
        yield pytest.param("cpu", name, marks=() if name in ("scale id", "swizzle") else thorough)
        if symptom == WRONG:
            yield pytest.param("sm90", name, marks=pytest.mark.gpu)


def product_of_a_pair_of_blocks(rng):
    x, w = operands(rng, MIXED, (130, 384), (384, 200))
    oracle.assert_product(forced(Config(128, warpgroups_n=2), x, w, None, None, jnp.float32), x, w)


def test_with_no_fault(rng, machine):
    product_of_a_pair_of_blocks(rng)


@pytest.mark.parametrize(("place", "fault"), list(faults()))
def test_a_fault_is_caught(rng, place, fault):
    header, right, wrong, symptom = FAULTS[fault]
    with (
        sm100_simulator.installed(place, (f"sm100/{header}.cuh", right, wrong)),
        pytest.raises((AssertionError, jax.errors.JaxRuntimeError, ValueError), match=symptom),
    ):
        product_of_a_pair_of_blocks(rng)


@pytest.mark.parametrize("place", sm100_simulator.ON_GPUS)
@pytest.mark.parametrize("share", range(7))
def test_selftest(place, share):
    """It also has the kernels that are borrowed from `sm80`."""
    with sm100_simulator.installed(place):
        for name in list(checks.CHECKS)[share::7]:
            checks.run(name, "sm100")
