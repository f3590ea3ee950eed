"""Tests the kernels that quantize a recipe's operands for Hopper's FP8 matmul, and the matmuls that read them."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.matmul import candidates, quantize
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import FLOAT32, Program
from jax_blockscale.ops.core import primitive
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from support.cases import pairwise
from support.gpu import kernel_variants
from support.operands import abstract, host_normal
from support.oracles import oracle

DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]
BOOLEANS = [False, True]
MXFP8 = [Format.MXFP8_E4M3, Format.MXFP8_E5M2]
# These segments skip some rows, and include an empty one, a single row, and one too long for its cluster to hold.
BOUNDS = np.array([3, 3, 4, 260, 391, *[391] * 8, 2500], np.int32)


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


def hard_rows(rng, *shape, dtype):
    """Returns heavy-tailed rows of many sizes. The first four are zero, deep, spoiled by a NaN, and infinite."""
    reach = 4 if dtype == jnp.float16 else 30
    x = rng.standard_t(3, shape).clip(-99, 99) * 2.0 ** rng.integers(-reach, reach, (*shape[:-1], 1))
    x[..., 0, :], x[..., 2, -40], x[..., 3, 5] = 0, np.nan, np.inf
    x[..., 1, :] = rng.standard_normal(shape[-1]) * np.where(np.arange(shape[-1]) % 256 < 160, 2.0**9, 2.0**-9)
    return x.astype(dtype)


def quantized(x, format, is_transposed, is_weight, bounds=None):
    """Returns the E4M3 values that the kernel writes, as `[matrices, rows, K]`, and then its scales."""
    length = x.shape[-1] if bounds is None else x.shape[-1] + 127 * (len(bounds) - 1)
    capacity = -(-length // 128) * 128

    @jax.jit
    def run(x, bounds):
        operand = quantize.PlainOperand(x, is_transposed, SPECS[format], is_weight, capacity, bounds)
        return Sm90().launch(quantize.kernel(operand))

    codes, *scales = map(np.asarray, run(np.ascontiguousarray(x.mT) if is_transposed else x, bounds))
    if is_weight:  # a tile is [16 rows][row of the pair][16 of K][row pair][byte]
        codes = codes.reshape(*codes.shape[:3], 4, 2, 4, 8, 16).transpose(0, 1, 3, 6, 4, 2, 5, 7)
        codes = codes.reshape(len(x), -1, capacity)
        assert not codes[:, x.shape[1] :, : length // 128 * 128 * (bounds is None)].any()
    return codes[:, : x.shape[1]].view(jnp.float8_e4m3fn).astype(np.float64), *scales


def segments_of(x, bounds):
    """Yields each segment's values, padded with zeros to whole scale groups, and its columns in the kernel's result."""
    to = 0
    for start, end in itertools.pairwise(bounds):
        padded = np.pad(x[..., start:end], [(0, 0), (0, 0), (0, (start - end) % 128)])
        yield padded, slice(to, to := to + padded.shape[-1])


def operand(rng, layout, is_aligned, dtype):
    """Returns a matrix, whether it lies transposed, and its segments if it has any."""
    rows, length = (136, 712) if is_aligned else (67, 701)
    if layout == "segments":
        return hard_rows(rng, 1, rows, 2600, dtype=dtype), True, BOUNDS
    if layout.startswith("long"):
        rows, length = rows % 64 + 8, length + 70 * 1024
    return hard_rows(rng, 2, rows, length, dtype=dtype), layout.endswith("transposed"), None


@on_hopper
@pairwise(
    format=[Format.FP8_1X128, Format.FP8_128X128],
    layout=["along", "transposed", "segments"],
    is_weight=BOOLEANS,
    is_aligned=BOOLEANS,
    dtype=DTYPES,
)
def test_float_scales_give_the_references_values(rng, format, layout, is_weight, is_aligned, dtype):
    x, is_transposed, bounds = operand(rng, layout, is_aligned, dtype)
    codes, scales = quantized(x, format, is_transposed, is_weight, bounds)
    by_row = np.repeat(scales.mT, SPECS[format].block_rows, axis=1)[:, : x.shape[1]]
    with np.errstate(invalid="ignore"):
        values = codes * np.repeat(by_row, 128, axis=2)
    for segment, columns in segments_of(x, [0, x.shape[-1]] if bounds is None else bounds):
        if segment.size:
            expected = oracle.values(jbs.quantize(segment, format, implementation="reference"))
            np.testing.assert_array_equal(values[..., columns], expected)


@on_hopper
@pairwise(
    format=MXFP8,
    layout=["along", "transposed", "segments", "long", "long transposed"],
    is_weight=BOOLEANS,
    is_aligned=BOOLEANS,
    dtype=DTYPES,
)
def test_folding_moves_a_value_by_no_more_than_its_bound(rng, format, layout, is_weight, is_aligned, dtype):
    x, is_transposed, bounds = operand(rng, layout, is_aligned, dtype)
    codes, row_scales, block_scales = quantized(x, format, is_transposed, is_weight, bounds)
    rows = x.shape[1]
    row_scales = row_scales[:, :rows].reshape(len(x), -1, rows, 1).astype(np.float64)
    own_scales = np.repeat(2.0 ** (block_scales.mT[:, :rows] - 127.0), 32, axis=2)
    for index, (segment, columns) in enumerate(segments_of(x, [0, x.shape[-1]] if bounds is None else bounds)):
        if not segment.size:
            continue
        expected, scale = oracle.values(jbs.quantize(segment, format, implementation="reference")), row_scales[:, index]
        is_finite = np.isfinite(expected).all(-1)
        np.testing.assert_array_equal(np.isfinite(scale[..., 0]), is_finite)
        error = np.abs(codes[..., columns] * np.where(scale < 0, own_scales[..., columns], scale) - expected)[is_finite]
        blocks = np.abs(expected[is_finite]).reshape(len(error), -1, 32)
        assert (error.reshape(blocks.shape) <= 2.0**-7 * blocks.max(-1, keepdims=True)).all()
        assert (error <= 2.0**-17 * blocks.max((1, 2))[:, None]).all()
    assert (row_scales[:, -1, 1] < 0).all()


@on_hopper
@pytest.mark.parametrize(("n", "dtype"), [(328, jnp.bfloat16), (131, jnp.bfloat16), (136, jnp.float16)])
def test_one_kernel_writes_the_bytes_of_the_two_for_each_axis(rng, n, dtype):
    x = hard_rows(rng, 1, 2600, n, dtype=dtype)
    x[:, 300:304] = x[:, :4]  # the first rows are in no segment

    @jax.jit
    def run(x, bounds):
        both, spec = quantize.both_axes(x, bounds), SPECS[Format.FP8_1X128]
        weight = quantize.PlainOperand(x, True, spec, True, both.results[0].shape[2] * 64, bounds)
        rows = quantize.PlainOperand(x, False, spec, False, both.results[2].shape[2])
        return Sm90().launch(both), [*Sm90().launch(quantize.kernel(weight)), *Sm90().launch(quantize.kernel(rows))]

    groups, rows = (-(-np.diff(BOUNDS) // 128)).sum(), slice(BOUNDS[0], BOUNDS[-1])
    written = np.s_[:, :, : 2 * groups], np.s_[:, :groups], np.s_[:, rows], np.s_[..., rows]
    for got, expected, part in zip(*run(x, BOUNDS), written, strict=True):
        np.testing.assert_array_equal(np.asarray(got)[part], np.asarray(expected)[part])


def fp8_gradients(wanted, x, w, cotangent, sizes, **options):
    """Returns the gradients of the `wanted` operands of a ragged layer."""

    def weighted_sum(x, w):
        return (jbs.ragged_dot(x, w, sizes, recipe="fp8", **options) * cotangent).sum()

    return jax.grad(weighted_sum, wanted)(x, w)


@on_hopper
def test_sharing_the_cotangent_changes_no_gradient(rng):
    """Some rows are in other shards' groups or in none, and their NaNs must not matter."""
    x, w, cotangent = (
        host_normal(rng, *shape).astype(jnp.bfloat16) for shape in ((900, 136), (3, 136, 200), (900, 200))
    )
    cotangent[:7], cotangent[837:] = np.nan, np.nan
    run = jax.jit(functools.partial(fp8_gradients, group_offset=1), static_argnums=0)
    arrays = x, w, cotangent, np.array([7, 530, 0, 300, 20], np.int32)
    for index, together in enumerate(run((0, 1), *arrays)):
        assert np.isfinite(together).all()
        np.testing.assert_array_equal(together, run(index, *arrays))


@pytest.mark.nvrtc
@pytest.mark.parametrize(("wanted", "shared"), [((0, 1), 1), (0, 0), (1, 0)])
def test_xla_merges_the_two_calls_that_quantize_the_cotangent(monkeypatch, wanted, shared):
    """The CPU's compiler stands in for the GPU's, so the calls get a target that it knows. They never run."""
    monkeypatch.setattr(primitive, "Site", lambda _, shards: Site("cuda", target="sm90", shards=shards))
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    monkeypatch.setattr(native, "CUDA_LAUNCH", native.CPU_QUANTIZE)
    arrays = abstract(700, 128), abstract(3, 128, 256), abstract(700, 256), abstract(3, dtype=jnp.int32)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:1], "x")):
        program = jax.jit(functools.partial(fp8_gradients, wanted)).lower(*arrays).compile().as_text()
    assert program.count("jbs_quantize_both_axes") == shared


@on_hopper
@pytest.mark.parametrize(("m", "n"), [(300, 328), (131, 330)], ids=["scales by TMA", "scales by lanes"])
def test_holding_the_scales_of_x_changes_no_bit_of_a_wgrad(rng, m, n):
    """There are more tiles than CTAs, and with an M of 300 a CTA of each last cluster has no rows."""
    formats = OperandFormats(Format.FP8_1X128, Format.FP8_1X128)
    (shape,) = (shape for shape in candidates.shapes(formats) if shape.holds_x_scales)
    holding = dataclasses.replace(shape, persistent=True, tma_store=True, cluster_blocks=2, stages=3)
    x, w = (hard_rows(rng, rows, 2600, dtype=jnp.bfloat16) for rows in (m, n))
    bounds = np.concatenate([BOUNDS, np.arange(2502, 2600, 4, dtype=np.int32)])

    def wgrad(config, x, w, bounds):
        options = MatmulOptions(None, "sm90", config, formats.x_format, weight_format=formats.format)
        operands = KGroupedOperands(x, w, None, options, bounds).with_options(x_is_transposed=True)
        return lower_matmul(operands, (), Program.cast(np.dtype(jnp.bfloat16)), Site("cuda"))[0].astype(jnp.float32)

    got, expected = (
        jax.jit(functools.partial(wgrad, config))(x, w.T, bounds)
        for config in (holding, dataclasses.replace(holding, holds_x_scales=False))
    )
    np.testing.assert_array_equal(got, expected)


def configs(kind):
    """Yields a config of each tile shape that reads a folded weight in place, as a matmul of this kind may choose."""
    formats = OperandFormats(Format.FP8_ROW, Format.MXFP8_E4M3, is_dequantized=True)
    for shape in candidates.ragged_shapes(formats) if kind == "ragged" else candidates.shapes(formats):
        is_unsplit = shape.warpgroups_k == 1
        config = dataclasses.replace(shape, persistent=is_unsplit, tma_store=is_unsplit, split_k=2 - is_unsplit)
        config = candidates.with_stages(config, formats, Sm90.nominal_gpu.shared_bytes)
        if config and (kind == "ragged" or (shape.block_m in (8, 64, 128, 192) and (is_unsplit or kind == "dense"))):
            yield pytest.param(kind, config, id=f"{kind}-{kernel_variants.name(shape)}")


def folding_matmul(kind, config, x, w, groups):
    options = MatmulOptions(None, "sm90", config, Format.MXFP8_E4M3, weight_format=Format.MXFP8_E4M3)
    if kind == "segmented":
        operands = KGroupedOperands(x, w, None, dataclasses.replace(options, x_is_transposed=True), groups)
    elif kind == "ragged":
        operands = MGroupedOperands(x, w, None, options, groups, jnp.int32(0))
    else:
        operands = MatmulOperands(x, w, None, options)
    return lower_matmul(operands, (), Program.cast(FLOAT32), Site("cuda"))[0]


@on_hopper
@pytest.mark.parametrize(("kind", "config"), [*configs("dense"), *configs("ragged"), *configs("segmented")])
def test_each_tile_shape_takes_deep_rows_of_both_operands(rng, kind, config):
    def mxfp8(rows):
        return jbs.quantize(rows, "mxfp8", implementation="reference")

    run = jax.jit(functools.partial(folding_matmul, kind, config))
    x, w = hard_rows(rng, 450, 700, dtype=jnp.bfloat16), hard_rows(rng, 3, 600, 700, dtype=jnp.bfloat16)
    x[1, np.arange(700) % 256 < 160] = 0  # so that only the small blocks of the weight's deep row count
    x[300], w[:, 400] = w[0, 1], x[1]
    if kind == "segmented":
        result = run(x, w[0].T, np.array([2, 2, 290, 700], np.int32))
        assert not np.asarray(result[0]).any()
        for got, k in zip(result[1:], (slice(2, 290), slice(290, 700)), strict=True):
            oracle.assert_product(got, mxfp8(x[:, k]), mxfp8(w[0][:, k]).mT, is_tight=False)
    elif kind == "ragged":
        sizes = np.array([20, 270, 150], np.int32)
        oracle.RaggedProduct(mxfp8(x), mxfp8(w).mT, sizes, is_tight=False).assert_is(run(x, w.mT, sizes))
    else:
        oracle.assert_product(run(x, w[0].T, None), mxfp8(x), mxfp8(w[0]).mT, is_tight=False)


@on_hopper
@pytest.mark.parametrize(
    "recipe",
    ["fp8", "mxfp8", jbs.Recipe("mxfp8", "mxfp8", "mxfp8_e5m2"), jbs.Recipe("fp8_1x128", "fp8_1x128", "fp8_128x128")],
    ids=["fp8", "mxfp8", "E5M2 gradients", "square gradients"],
)
def test_a_batch_of_uneven_ragged_layers_agrees_with_quantizing_first(rng, recipe):
    """With a `scale_rule`, even the default one, a recipe's operands are quantized before the matmul."""
    recipe = jbs.Recipe.named(recipe) if isinstance(recipe, str) else recipe
    x, w, cotangent = (host_normal(rng, 2, *shape) for shape in ((4500, 136), (4, 136, 200), (4500, 200)))
    sizes = np.array([[4000, 0, 129, 300], [1, 2000, 2000, 499]], np.int32)

    def passes(recipe, x, w, cotangent, sizes):
        y, pull_back = jax.vjp(functools.partial(jbs.ragged_dot, group_sizes=sizes, recipe=recipe), x, w)
        return y, pull_back(cotangent)[1]

    first = dataclasses.replace(recipe, scale_rule=SPECS[recipe.weights].scale.rules[0])
    results = (jax.jit(jax.vmap(functools.partial(passes, each)))(x, w, cotangent, sizes) for each in (recipe, first))
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2.0**-12 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.nvrtc
@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_the_kernels_of_a_large_ragged_layer_do_not_spill(recipe):
    def step(x, w, sizes):
        y, pull_back = jax.vjp(functools.partial(jbs.ragged_dot, group_sizes=sizes, recipe=recipe), x, w)
        return y, pull_back(y)

    arrays = abstract(32768, 2048), abstract(16, 2048, 2048), abstract(16, dtype=jnp.int32)
    reports, spilled = kernel_variants.build("sm90", step, *arrays)
    assert [report.op for report in reports].count("quantize") == 6
    assert spilled == 0
