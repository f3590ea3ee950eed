"""Checks what only a Hopper GPU can of `matmul`, beyond the contract."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda.sm90.matmul import candidates
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.gpu import kernel_variants, sm90_variants
from support.gpu.kernel_variants import forced
from support.gpu.sm90_variants import Pair
from support.marks import NEEDS
from support.operands import abstract, abstract_weight, normal
from support.oracles import oracle

pytestmark = NEEDS["sm90"]

COMMON_PAIRS = [*sm90_variants.FP4_PAIRS, Pair("fp8_1x128", "fp8_128x128"), Pair("fp8_1x128", "mxfp4")]


def features(kernel):
    """Asks for every tile shape of a common pair or of a mainloop, and every layout of warpgroups of any pair."""
    pair, shape = kernel
    mainloop = pair.formats.x_scaling, pair.formats.terms, pair.formats.promotes, pair.formats.is_in_place
    return {(pair if pair in COMMON_PAIRS else mainloop, shape), (pair, kernel_variants.warpgroup_layout(shape))}


KERNELS = kernel_variants.covering([(pair, shape) for pair in sm90_variants.PAIRS for shape in pair.shapes], features)


def one_schedule_each(shapes, schedules, start=0):
    """Yields a config for each of `shapes` that has any `schedules`. The shapes rotate through theirs."""
    for index, shape in enumerate(shapes, start):
        if configs := schedules(shape):
            yield configs[index % len(configs)]


def unevenly_scaled(rng, *shape):
    """Returns normal bfloat16 values whose neighbouring blocks and rows differ in scale."""
    scales = 2 ** rng.uniform(-2, 2, (*shape[:-1], shape[-1] // 32 + 1)).repeat(32, -1)[..., : shape[-1]]
    return jnp.asarray((rng.standard_normal(shape, np.float32) * scales).astype(jnp.bfloat16))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("pair", sm90_variants.PAIRS, ids=str)
def test_every_tile_shape(rng, pair, persistent):
    """Each axis ends inside a tile, K wraps every pipeline, and persistent CTAs get several tiles."""
    batch, k = (36, 1160) if persistent else (2, 4200)
    x = unevenly_scaled(rng, batch, 259, k) if pair.x_format else normal(rng, batch, 259, k, dtype=pair.x_type)
    x = pair.activations(x)
    w, bias = pair.prepare(oracle.random_quantized(rng, pair.format, (batch, 328, k))).mT, normal(rng, batch, 1, 328)
    expected = oracle.Product(x, w, bias, is_tight=not pair.x_format)

    def schedules(shape):
        return [config for config in pair.schedules(shape) if config.persistent == persistent]

    shapes = [shape for own, shape in KERNELS if own == pair]
    for config in one_schedule_each(shapes[::-1], schedules, sm90_variants.PAIRS.index(pair)):
        expected.assert_is(forced(config, x, w, bias, None, "bfloat16" if config.tma_store else "float32"), config)


@pytest.mark.parametrize(
    ("pair", "shape"),
    [
        pytest.param(pair, shape, id=f"{pair}-{kernel_variants.name(shape)}")
        for pair in (Pair("bfloat16", "mxfp4"), Pair("mxfp8_e4m3", "mxfp4"))
        for shape in (kernel_variants.varied_shapes(pair.shapes[::-1]) if pair.x_format else pair.shapes)
    ],
)
def test_every_reader_and_writer_on_every_tile_shape(rng, pair, shape):
    """There are inner and edge tiles. The schedules rotate through the operands' dtypes and the formats."""
    index = pair.shapes.index(shape)
    dtypes = itertools.islice(itertools.cycle([jnp.bfloat16, jnp.float32, jnp.int8]), index, None)
    formats = itertools.islice(itertools.cycle([*oracle.MX, "nvfp4", "fp8_1x128"]), index, None)
    for config, dtype, format in zip(pair.schedules(shape), dtypes, formats, strict=False):
        batch, m, n = 24 if config.persistent else 2, 2 * shape.block_m + 2 + index % 2, 352
        x, w, y = epilogue_cases.operands(rng, (batch, m, 600), (batch, 600, n))
        x = pair.activations(x)
        full, half = eighths(rng, batch, m, n, dtype=dtype), eighths(rng, 1, m, n // 2, dtype=dtype)
        row, column = eighths(rng, batch, m, 1), eighths(rng, 1, 1, n)

        def epilogue(y, full=full, half=half, row=row, column=column):
            return y * column + full, y[..., ::2] * row - y[..., 1::2] * half

        first, second = epilogue(y, *map(oracle.values, (full, half, row, column)))
        out_dtype = jnp.float32 if dtype == jnp.float32 else jnp.float16
        results = forced(config, x, w, None, lambda y, epilogue=epilogue: (*epilogue(y), y.mT), out_dtype)
        assert_close(results, (first, second, y.mT), error=0.0)

        scale = 0.01 if format == "nvfp4" else None
        results = forced(config, x, w, None, epilogue, jnp.float32, format, scale)
        for result, exact in zip(results, (first, second), strict=True):
            # The sign of a zero depends on the order of a sum.
            expected = jbs.quantize(exact.astype(np.float32), format, tensor_scale=scale)
            np.testing.assert_array_equal(oracle.values(result), oracle.values(expected))


DEEP_PAIRS = [
    Pair("fp8_1x128", "mxfp4"),
    Pair("fp8_1x128", "mxfp6_e3m2"),
    Pair("fp8_row", "mxfp6_e2m3"),
    Pair("mxfp8_e5m2", "mxfp4"),
    Pair("mxfp8_e4m3", "mxfp8_e4m3"),
    Pair("mxfp8_e4m3", "mxfp8_e5m2"),
]


def with_deep_rows(rng, pair, m, n, k, *stack):
    """Returns x and w, of which some rows and columns have one block far above their others.

    That block meets zeros in the other operand, so that the small blocks decide the result.
    """
    x, w = np.array(unevenly_scaled(rng, m, k), np.float32), np.array(unevenly_scaled(rng, *stack, n, k), np.float32)
    x[:, -128:], w[..., :128] = 0, 0
    for rows, block in (x, np.s_[:32]), (w, np.s_[-32:]):
        for row in 5, 6, rows.shape[-2] - 2:
            rows[..., row, block] *= 2.0 ** rng.integers(14, 40)
    w[..., 70, 200] = np.nan
    return pair.activations(x), pair.prepare(jbs.quantize(w, pair.format)).mT


@pytest.mark.parametrize("pair", DEEP_PAIRS, ids=str)
def test_deep_rows_on_every_tile_shape(rng, pair):
    x, w = with_deep_rows(rng, pair, 600, 840, 1160)
    expected = oracle.Product(x, w, is_tight=False)
    shapes = pair.shapes[::-1]
    shapes = shapes if pair in (DEEP_PAIRS[0], DEEP_PAIRS[4]) else kernel_variants.varied_shapes(shapes)
    for config in one_schedule_each(shapes, pair.schedules):
        expected.assert_is(forced(config, x, w), config)


@pytest.mark.parametrize(
    "pair", [Pair("fp8_1x128", "mxfp4"), Pair("fp8_row", "mxfp6_e2m3"), Pair("mxfp8_e4m3", "mxfp8_e4m3")], ids=str
)
def test_deep_rows_in_ragged_matmuls(rng, pair):
    (x, w), sizes = with_deep_rows(rng, pair, 600, 330, 1160, 4), jnp.array([3, 9, 300, 287])
    expected = oracle.RaggedProduct(x, w, sizes, is_tight=False)
    for config in one_schedule_each(pair.ragged_shapes, pair.ragged_schedules, start=1):
        expected.assert_is(kernel_variants.forced_ragged(config, x, w, sizes), config)


@pytest.mark.parametrize("pair", DEEP_PAIRS, ids=str)
@pytest.mark.parametrize(("m", "n"), [(2051, 330), (4100, 2500)])
def test_deep_rows_of_dequantized_weights(rng, pair, m, n):
    x, w = with_deep_rows(rng, pair, m, n, 700)
    assert jbs.explain(jbs.matmul, x, w)[0].config["expands"]
    for out_dtype in jnp.float32, jnp.bfloat16:
        oracle.assert_product(jbs.matmul(x, w, out_dtype=out_dtype), x, w, is_tight=False)


@pytest.mark.parametrize("m", [40, 2048])
@pytest.mark.parametrize("x_format", ["fp8_1x128", "fp8_row", "mxfp8"])
def test_a_column_that_overflows_does_not_take_its_neighbours(x_format, m):
    """The neighbours' weights are tiny, under activations that are huge."""
    x = jbs.quantize(jnp.full((m, 256), 2.0**120), x_format)
    w = jbs.quantize(jnp.full((256, 256), 2.0**-100).at[:, 7].set(2.0**20), "mxfp4", axis=0)
    expected = np.full((m, 256), 2.0**28)
    expected[:, 7] = np.inf
    np.testing.assert_allclose(jbs.matmul(x, w), expected, rtol=1e-6)


@pytest.mark.parametrize("pair", [DEEP_PAIRS[0], DEEP_PAIRS[1], DEEP_PAIRS[3]], ids=str)
def test_tiny_rows_under_huge_activations(rng, pair):
    """Some tiles have a row whose blocks lie far apart, or whose values are all tiny. Other tiles have none."""
    data, scales, _ = map(np.array, oracle.random_quantized(rng, pair.format, (520, 700)).to_packed())
    scales[[5, 400]] -= rng.integers(0, 40, (2, scales.shape[1]), np.uint8)
    scales[130:132] -= 100
    w = pair.prepare(jbs.from_packed(data, scales, pair.format, length=700)).T
    x = pair.activations(unevenly_scaled(rng, 259, 700) * 2.0**105)
    expected = oracle.Product(x, w, is_tight=False)
    shapes = pair.shapes[::-1]
    shapes = shapes if pair in COMMON_PAIRS else kernel_variants.varied_shapes(shapes)
    for config in one_schedule_each(shapes, pair.schedules):
        expected.assert_is(forced(config, x, w), config)


@pytest.mark.parametrize("k", [700, 1024])
@pytest.mark.parametrize(
    "pair",
    [
        Pair("fp8_1x128", "mxfp4"),
        Pair("fp8_1x128", "mxfp6_e2m3"),
        Pair("fp8_row", "mxfp6_e3m2"),
        Pair("mxfp8_e4m3", "mxfp8_e5m2"),
        Pair("mxfp8_e4m3", "mxfp8_e4m3"),
    ],
    ids=str,
)
def test_weights_that_are_dequantized_first(rng, pair, k):
    """One row's blocks lie far apart, a block of 128 rows is tiny, and a row is NaN."""
    data, scales, _ = map(np.array, oracle.random_quantized(rng, pair.format, (2, 330, k)).to_packed())
    scales[0, 5] -= rng.integers(0, 40, scales.shape[-1], np.uint8)
    scales[1, 128:256], scales[1, 300, 1] = scales[1, 128:256] - 90, 255
    w = pair.prepare(jbs.from_packed(data, scales, pair.format, length=k)).mT
    x, bias = pair.activations(unevenly_scaled(rng, 2, 2051, k) * 2.0**110), normal(rng, 330)
    assert jbs.explain(jbs.matmul, x, w)[0].config["expands"]
    oracle.assert_product(jbs.matmul(x, w, bias=bias), x, w, bias, is_tight=False)


@pytest.mark.parametrize("m", [3, 200, 5000])
@pytest.mark.parametrize(
    ("x_format", "format"), [("fp8_1x128", "fp8_128x128"), ("fp8_row", "mxfp6_e2m3"), ("mxfp8", "mxfp4")]
)
def test_a_matmul_waits_for_its_quantized_activations(rng, x_format, format, m):
    """The two kernels overlap, and each call finds the last one's activations in its scratch memory."""
    w = jbs.prepare(oracle.random_quantized(rng, format, (2, 520, 1100)), input_format=x_format).mT
    for _ in range(10):
        x = unevenly_scaled(rng, 2, m, 1100)
        np.testing.assert_array_equal(jbs.matmul(x, w, input_format=x_format), jbs.matmul(jbs.quantize(x, x_format), w))


@pytest.mark.parametrize("out_dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_several_raster_groups(rng, out_dtype):
    x, w = normal(rng, 2500, 8192), jbs.prepare(oracle.random_quantized(rng, "nvfp4", (2056, 8192))).T
    persistent = Pair("bfloat16", "nvfp4").schedules(candidates.SHAPES[-1])[-1]
    assert persistent.tma_store
    oracle.assert_product(forced(persistent, x, w, out_dtype=out_dtype), x, w)


@pytest.mark.parametrize("pair", [Pair("fp8_1x128", "fp8_1x128"), Pair("fp8_1x128", "fp8_128x128")], ids=str)
def test_scales_that_are_transposed_first(rng, pair):
    x, w = (
        pair.activations(unevenly_scaled(rng, 2, 2051, 700)),
        oracle.random_quantized(rng, pair.format, (2, 520, 700)).mT,
    )
    oracle.assert_product(jbs.matmul(x, w), x, w, is_tight=False)


@pytest.mark.parametrize(("m", "split_k"), [(1, None), (64, 2), (100, 5), (4096, None)])
@pytest.mark.parametrize("pair", [Pair("bfloat16", "mxfp4"), Pair("fp8_1x128", "fp8_128x128")], ids=str)
def test_repeats_give_the_same_bits(rng, pair, m, split_k):
    x = pair.activations(unevenly_scaled(rng, m, 4096))
    w = pair.prepare(oracle.random_quantized(rng, pair.format, (4096, 4096))).T
    first = jbs.matmul(x, w, split_k=split_k)
    assert all((jbs.matmul(x, w, split_k=split_k) == first).all() for _ in range(100))


def test_the_coarse_tanh_keeps_the_promise():
    """The coarse tanh serves 16-bit results only, so the error is taken inside the kernel."""
    y = np.linspace(-10, 10, 1 << 22, dtype=np.float32)
    tanh, gelu = np.tanh(y.astype(np.float64)).astype(np.float32), epilogue_cases.gelu(y.astype(np.float64))

    def errors(y):
        return jnp.tanh(y) + -tanh, (jax.nn.gelu(y) - gelu.astype(np.float32)) / np.maximum(1, gelu).astype(np.float32)

    for error in jbs.apply_epilogue(errors, y, out_dtype=jnp.bfloat16, implementation="sm90"):
        assert jnp.abs(error).max() < 8e-6


@pytest.mark.large
def test_offsets_past_32_bits(rng):
    """The last of 257 experts lies past 2^32 bytes, and its rows of the result past 2^31 elements."""
    last = jbs.prepare(oracle.random_quantized(rng, "mxfp4", (8192, 4096))).T
    experts = jax.tree.map(lambda leaf: jnp.zeros((257, *leaf.shape), leaf.dtype).at[-1].set(leaf), last)
    x = normal(rng, 1024, 4096)
    oracle.assert_product(jbs.matmul(x, experts)[-1, -8:], x[-8:], last)


@pytest.mark.parametrize("m", [1, 8192])
def test_a_prepared_weight_is_not_copied_or_expanded(m):
    w = abstract_weight("nvfp4", 4096, 4096, target="sm90")
    compiled = jax.jit(jbs.matmul).lower(abstract(m, 4096), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes == 0


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older XLA may copy the slices")
def test_scan_reads_stacked_weights_in_place(rng):
    up, down = (
        jbs.prepare(oracle.random_quantized(rng, "nvfp4", shape)).mT for shape in ((3, 2880, 1024), (3, 1024, 2880))
    )

    def step(x, layer):
        hidden = jbs.matmul(x, layer[0], bias=layer[1])
        y = jbs.matmul(jnp.tanh(hidden), layer[2])
        return y, (x, hidden)

    x, bias = normal(rng, 2, 1024), normal(rng, 3, 2880)
    compiled = jax.jit(lambda x, layers: jax.lax.scan(step, x, layers)[1]).lower(x, (up, bias, down)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < up[0].nbytes / 10
    inputs, hidden = compiled(x, (up, bias, down))
    oracle.assert_product(hidden, inputs, up, bias[:, None])


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older XLA may copy the slices")
def test_the_backward_pass_of_a_scan_reads_stacked_weights_in_place(rng):
    weights = jbs.prepare(oracle.random_quantized(rng, "mxfp4", (3, 2048, 2048))).mT

    def gradients(xs, weights, cotangents):
        return jax.vjp(lambda xs: jax.lax.map(lambda each: jbs.matmul(*each), (xs, weights)), xs)[1](cotangents)[0]

    xs, cotangents = normal(rng, 3, 2, 2048), normal(rng, 3, 2, 2048)
    compiled = jax.jit(gradients).lower(xs, weights, cotangents).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weights[0].nbytes / 4
    oracle.assert_product(compiled(xs, weights, cotangents), cotangents, oracle.values(weights).mT)


def test_the_launcher_checks_buffer_sizes(rng, monkeypatch):
    # The weight is prepared beforehand, so that the matmul is the only call to lose a row.
    x, w = normal(rng, 2, 64), jbs.prepare(oracle.random_quantized(rng, "mxfp4", (8, 64)), target="sm90").T
    kernel_variants.cut_first_operand(monkeypatch)
    with pytest.raises(Exception, match="buffer 0 has 128 bytes, but the kernel was planned for 256"):
        forced(candidates.SHAPES[0], x, w).block_until_ready()


CHAIN = """
import jax, jax.numpy as jnp, jax_blockscale as jbs
w = jbs.prepare(jbs.quantize(2 * jnp.eye(256), "mxfp4", axis=0))
@jax.jit
def chain(x, w):
    for _ in range(8):
        x = jbs.matmul(x, w, implementation="sm90")
    return x
results = [chain(jnp.full((4, 256), i, jnp.bfloat16), w) for i in range(5)]
assert all((y == 256 * i).all() for i, y in enumerate(results))
"""


def test_calls_are_captured_in_a_cuda_graph(tmp_path):
    environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit_chain"}
    subprocess.run([sys.executable, "-c", CHAIN], env=environment, check=True)
    (thunks,) = tmp_path.glob("*jit_chain*thunk_sequence_after_thunk_passes*")
    assert "command_buffer" in thunks.read_text().lower().replace("commandbuffer", "command_buffer")
