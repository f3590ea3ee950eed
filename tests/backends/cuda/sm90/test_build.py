"""Checks the Hopper matmul kernels as far as is possible without a GPU."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.matmul import candidates, cost
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from support import prologues
from support.gpu import kernel_variants
from support.gpu.disassembly import disassemble
from support.gpu.kernel_variants import problem
from support.gpu.sm90_variants import FP4_PAIRS, PAIRS, Pair
from support.operands import abstract, abstract_weight

pytestmark = pytest.mark.nvrtc


slow = pytest.mark.slow

# These tables name the tile shapes that are compiled for each pair: by default, as slow cases, and as thorough ones.
DENSE_SAMPLES = {
    "bfloat16-mxfp4": ("32x64-n1k2", "128x256-n2k1", "96x192-n3k1 208x128-n2k1 80x128-n2k1"),
    "bfloat16-nvfp4": ("16x64-n1k2", "192x128-n2k1", "96x256-n2k1 64x192-n3k1 64x128-n2k1"),
    "bfloat16-mxfp6_e2m3": ("", "128x256-n2k1", "256x128-n2k1 96x64-n1k2"),
    "bfloat16-mxfp6_e3m2": ("96x256-n2k1", "80x64-n1k2", "224x128-n2k1"),
    "bfloat16-mxfp8_e4m3": ("64x64-n1k2", "", "64x256-n4k1 208x128-n2k1"),
    "bfloat16-mxfp8_e5m2": ("", "48x256-n4k1", "192x128-n2k1 48x64-n1k2"),
    "bfloat16-mxint8": ("32x256-n4k1", "", "176x128-n2k1 32x64-n1k2"),
    "bfloat16-fp8_1x128": ("8x256-n4k1", "", "48x64-n1k2"),
    "bfloat16-fp8_128x128": ("64x192-n3k1", "", "32x64-n1k2"),
    "bfloat16-fp8_row": ("128x128-n2k1", "", "160x192-n3k1 32x64-n1k4"),
    "float32-mxfp4": ("16x64-n1k4", "", "96x192-n3k1 112x128-n2k1"),
    "float32-mxfp6_e2m3": ("96x128-n2k1", "", "64x192-n3k1 8x64-n1k4"),
    "float32-mxfp6_e3m2": ("", "48x192-n3k1", "80x128-n2k1"),
    "float32-mxfp8_e4m3": ("", "32x192-n3k1", "64x128-n2k1"),
    "float32-mxfp8_e5m2": ("48x128-n2k1", "", "16x192-n3k1"),
    "float32-mxint8": ("", "128x64-n1k2", "8x192-n3k1"),
    "float32-nvfp4": ("", "96x64-n1k2", "128x256-n2k1 256x128-n2k1"),
    "float32-fp8_1x128": ("32x256-n4k1", "", "96x64-n1k2"),
    "float32-fp8_128x128": ("", "16x256-n4k1", "64x64-n1k2"),
    "float32-fp8_row": ("", "192x128-n2k1", "48x256-n4k1 48x64-n1k2"),
    "fp8_row-mxfp6_e3m2": ("", "16x256-n4k1", "96x64-n1k2"),
    "fp8_row-mxfp6_e2m3": ("8x256-n4k1", "", "64x64-n1k2"),
    "fp8_row-mxfp4": ("8x256-n4k1", "", "64x64-n1k2"),
    "mxfp8_e4m3-mxfp8_e5m2": ("", "8x64-n1k2", "48x192-n3k1"),
    "mxfp8_e4m3-mxfp8_e4m3": ("32x192-n3k1", "", "16x64-n1k2"),
    "fp8_row-fp8_row": ("8x64-n1k2", "", "32x192-n3k1"),
    "fp8_1x128-mxfp6_e3m2": ("", "64x64-n1k4", "8x192-n3k1"),
    "fp8_1x128-mxfp6_e2m3": ("", "32x64-n1k4", "256x128-n2k1"),
    "fp8_1x128-mxfp4": ("256x128-n2k1", "", "32x64-n1k4"),
    "fp8_1x128-fp8_1x128": ("", "8x64-n1k4 128x256-n2k1", "128x128-n2k1"),
    "fp8_1x128-fp8_128x128": ("128x256-n2k1", "", "96x128-n2k1"),
}
EPILOGUE_SAMPLES = {
    "bfloat16-mxfp4": ("128x256-n2k1", "", "208x128-n2k1 32x64-n1k2"),
    "bfloat16-nvfp4": ("", "192x128-n2k1", "96x256-n2k1 16x64-n1k2"),
    "fp8_1x128-fp8_128x128": ("", "48x192-n3k1 64x64-n1k4", "128x256-n2k1 48x128-n2k1"),
    "fp8_1x128-mxfp4": ("", "64x64-n1k4", "64x256-n2k1 32x192-n3k1 48x128-n2k1"),
}
RAGGED_SAMPLES = {
    "bfloat16-mxfp4": ("32x384-n3k1", "", ""),
    "bfloat16-mxfp8_e5m2": ("", "32x192-n3k1", ""),
    "bfloat16-fp8_128x128": ("", "", "32x192-n3k1"),
    "float32-mxfp8_e4m3": ("", "", "64x128-n2k1"),
    "float32-fp8_row": ("", "64x128-n2k1", ""),
    "mxfp8_e4m3-mxfp8_e5m2": ("", "", "128x128-n2k1"),
    "fp8_1x128-mxfp6_e2m3": ("", "128x128-n2k1", ""),
    "fp8_1x128-mxfp4": ("", "", "32x384-n3k1 64x384-n3k1"),
}


def kernels(samples, pairs, shapes_of):
    """Returns a mark that runs a test on `samples`, or with JBS_TEST_EVERY_KERNEL=1 on every shape of `pairs`."""
    assert set(samples) <= set(map(str, pairs))
    cases = []
    for pair in pairs:
        shapes = {kernel_variants.name(shape): shape for shape in shapes_of(pair)}
        tiers = [" ".join(shapes)] if kernel_variants.EVERY_KERNEL else samples.get(str(pair), ())
        for names, marks in zip(tiers, [(), slow, pytest.mark.thorough], strict=False):
            cases += [pytest.param(pair, shapes[name], id=f"{pair}-{name}", marks=marks) for name in names.split()]
    return pytest.mark.parametrize(("pair", "shape"), cases)


def source_of(problem, config):
    return kernel_variants.planned_kernels(Sm90(), kernel_variants.with_config(problem, config))[-1].source


def abstract_operands(pair, n=4096):
    x = abstract(16, 4096, dtype=jnp.float32 if pair.x_format else pair.x_type, format=pair.x_format)
    return x, abstract_weight(pair.format, 4096, n, target="sm90", input_format=pair.x_format)


def random_sizes(rng, count, most_bits):
    return (2 ** rng.uniform(0, most_bits, count)).astype(int).tolist()


@pytest.fixture
def faults(monkeypatch):
    """Gives a function that compiles another's kernels, and returns what ptxas complains of."""

    def compile(function, *arguments):
        logs = []
        monkeypatch.setattr(compiler, "cubin", lambda *a: logs.append(compiler.build(*a).log) or b"")
        jbs.explain(function, *arguments, target="sm90")
        log = "\n".join(logs)
        assert re.search(r"jbs_(matmul|ragged_dot|segmented_dot).*\s.*bytes spill stores", log)
        return re.findall(r".*(?:serialized|warning|C75\d\d| [1-9]\d* bytes (?:spill|stack)).*", log)

    return compile


@kernels(DENSE_SAMPLES, PAIRS, lambda pair: pair.shapes)
def test_no_spills_and_no_serialised_mmas(faults, pair, shape):
    # Writers and biases change the pressure on registers, so the schedules rotate through them.
    kinds = itertools.cycle(
        [(4096, jnp.float32, jnp.bfloat16), (4097, jnp.bfloat16, jnp.float32), (4096, None, jnp.float16)]
    )
    schedules = pair.schedules(shape)
    for config, (n, bias, out) in zip(schedules if pair in FP4_PAIRS else schedules[-1:], kinds, strict=False):
        n, out = (4096, jnp.bfloat16) if config.tma_store else (n, out)
        kernel = functools.partial(kernel_variants.forced, config, out_dtype=out)
        assert not faults(kernel, *abstract_operands(pair, n), bias and abstract(n, dtype=bias)), config


@pytest.mark.parametrize(
    ("format", "m", "k", "n"),
    [
        ("mxfp4", 1, 14336, 4096),
        pytest.param("nvfp4", 4, 4096, 28672, marks=slow),
        pytest.param("mxfp6_e2m3", 2, 4096, 6144, marks=slow),
        pytest.param(None, 1, 2880, 5120, marks=slow),
        pytest.param(None, 16, 4096, 14336, marks=slow),
    ],
)
def test_no_spills_with_a_norm_before_few_rows(faults, format, m, k, n):
    def layer(h, gain, w):
        return jbs.matmul(h, w, prologue=prologues.in_jax(prologues.rms_norm, gain, jnp.bfloat16), epilogue=jbs.swiglu)

    w = abstract_weight(format, k, n, target="sm90") if format else abstract(k, n)
    assert not faults(layer, abstract(m, k, dtype=jnp.float32), abstract(k), w)


@pytest.mark.parametrize(("format", "m"), [("mxfp4", 16), pytest.param("fp8_128x128", 64, marks=slow)])
def test_no_spills_with_a_norm_between_two_matmuls(faults, format, m):
    @jbs.overlap
    def layer(x, residual, gain, out, gate_up):
        h = jbs.matmul(x, out, epilogue=lambda y: residual + y, out_dtype=jnp.float32)
        return h, jbs.matmul(prologues.in_jax(prologues.rms_norm, gain, jnp.bfloat16)(h), gate_up, epilogue=jbs.swiglu)

    weights = (abstract_weight(format, 4096, n, target="sm90") for n in (4096, 28672))
    assert not faults(layer, abstract(m, 4096), abstract(m, 4096, dtype=jnp.float32), abstract(4096), *weights)


@pytest.mark.slow
def test_a_kernel_does_not_read_its_tiling_from_global_memory():
    """The addresses of global variables are in constant bank 4."""
    pair = Pair("fp8_1x128", "fp8_128x128")
    ragged = kernel_variants.m_grouped(problem(Format(pair.x_format), pair.format, 64, 256, 256), 4)
    source = source_of(ragged, pair.ragged_schedules(pair.ragged_shapes[1])[-1])
    assert "c[0x4]" not in disassemble(compiler.build(source, Sm90.architecture).cubin)


@pytest.mark.slow
@kernels(EPILOGUE_SAMPLES, [pair for pair in PAIRS if str(pair) in EPILOGUE_SAMPLES], lambda pair: pair.shapes)
def test_no_spills_with_the_common_epilogues(faults, pair, shape):
    schedules = pair.schedules(shape)
    for config in schedules[:1] + schedules[-1:]:
        gelu = functools.partial(kernel_variants.gelu_and_residual, config)
        assert not faults(gelu, *abstract_operands(pair), abstract(4096), abstract(16, 4096)), config
        swiglu = functools.partial(kernel_variants.swiglu, config, out_format="mxfp8")
        assert not faults(swiglu, *abstract_operands(pair)), config


@pytest.mark.parametrize(
    "pair",
    [
        # These have each weight format, each type of activations, and each decoder under `fp8_1x128`.
        *(Pair("bfloat16", format) for format in ("mxfp4", "mxfp8_e4m3", "nvfp4", "fp8_row")),
        *(Pair("float32", format) for format in ("mxfp6_e3m2", "mxint8", "fp8_128x128")),
        *(Pair("mxfp8_e4m3", format) for format in ("mxfp8_e4m3", "mxfp8_e5m2")),
        Pair("fp8_row", "mxfp6_e2m3"),
        *(Pair("fp8_1x128", format) for format in ("mxfp6_e2m3", "mxfp4", "fp8_1x128", "fp8_128x128")),
    ],
    ids=str,
)
def test_every_operand_has_the_size_that_was_planned(monkeypatch, pair):
    """Without this test only the launcher, on a GPU, would notice a wrong size."""
    sizes = []

    def ffi_call(_, results, input_output_aliases):
        def call(*operands, buffer_bytes, **_):
            sizes.append(([x.size * x.dtype.itemsize for x in (*operands, *results)], buffer_bytes.tolist()))
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        return call

    for m, k, input_format in ((3, 300, pair.x_format), (2051, 330, None)):
        x = abstract(m, k, dtype=jnp.float32)
        x = x if input_format else jax.eval_shape(pair.activations, x)
        w = abstract_weight(pair.format, k, 130)
        precision = None if pair.x_format else "highest"
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "cubin", lambda *_: b"")
            patch.setattr(jax.ffi, "ffi_call", ffi_call)
            options = {"input_format": input_format, "precision": precision}
            jbs.explain(functools.partial(jbs.matmul, **options), x, w, target="sm90")
            experts = jax.tree.map(lambda leaf: abstract(2, 3, *leaf.shape, dtype=leaf.dtype), w)
            ragged = functools.partial(
                jbs.ragged_dot, group_sizes=[1] * 5, group_offset=1, bias=jnp.ones(130), **options
            )
            jbs.explain(jax.vmap(ragged, (None, 0)), x, experts, target="sm90")
    given, planned = zip(*sizes, strict=True)
    assert given == planned


@pytest.mark.parametrize(
    "pair",
    [
        Pair("fp8_1x128", "mxfp4"),
        pytest.param(Pair("mxfp8_e5m2", "mxfp8_e5m2"), marks=slow),
        pytest.param(Pair("fp8_row", "mxfp6_e2m3"), marks=slow),
    ],
    ids=str,
)
def test_no_spills_in_the_kernels_around_a_large_matmul(faults, pair):
    matmul = functools.partial(jbs.matmul, input_format=pair.x_format)
    assert not faults(matmul, abstract(8192, 4096), abstract_operands(pair)[1])


@kernels(RAGGED_SAMPLES, PAIRS, lambda pair: pair.ragged_shapes)
def test_no_spills_in_ragged_kernels(faults, pair, shape):
    x, w = abstract_operands(pair)
    w = jax.tree.map(lambda leaf: abstract(4, *leaf.shape, dtype=leaf.dtype), w)
    kernel = functools.partial(kernel_variants.forced_ragged, pair.ragged_schedules(shape)[-1])
    assert not faults(kernel, x, w, abstract(4, dtype=jnp.int32), abstract(4, 4096))


def test_no_spills_in_a_segmented_kernel(faults):
    def gradients(x, w, bounds):
        operands = KGroupedOperands(x, w, None, MatmulOptions(input_format=Format.FP8_1X128), bounds)
        return lower_matmul(operands, (), Program.cast(np.dtype(jnp.bfloat16)), Site("cuda", target="sm90"))

    w = abstract_operands(Pair("fp8_1x128", "fp8_1x128"))[1]
    assert not faults(gradients, abstract(1024, 4096), w, abstract(9, dtype=jnp.int32))


@slow
def test_the_check_for_spills_can_fail(faults):
    too_wide = dataclasses.replace(candidates.SHAPES[-1], block_m=208)
    assert faults(functools.partial(kernel_variants.forced, too_wide), *abstract_operands(Pair("bfloat16", "nvfp4")))


def test_the_source_refuses_a_wrong_plan():
    text = source_of(problem("bfloat16", "mxfp4", 16, 4096, 4096), candidates.SHAPES[0])
    with pytest.raises(RuntimeError, match=r"sizeof\(Kernel::Shared\)"):
        compiler.build(text.replace(".stages = 2", ".stages = 3"), "sm_90a")


def test_sizes_stay_out_of_the_source():
    first, second = problem("bfloat16", "mxfp4", 3, 128, 64), problem("bfloat16", "mxfp4", 7, 8192, 4096, batch=5)
    assert source_of(first, candidates.SHAPES[0]) == source_of(second, candidates.SHAPES[0])


@pytest.mark.parametrize("split_k", [None, *range(1, MAX_SPLIT_K + 1)])
def test_every_size_has_a_kernel_that_fits(rng, split_k):
    for pair in PAIRS:
        config = cost.choose(problem(*pair, *random_sizes(rng, 3, 17), split_k=split_k), Sm90.nominal_gpu)
        assert config.shared_bytes(pair.formats.stage_bytes(config)) <= Sm90.nominal_gpu.shared_bytes
        assert split_k in (None, config.split_k)


def test_every_ragged_size_has_a_kernel(rng):
    for pair, split_k in zip(PAIRS, itertools.cycle([None, *range(1, MAX_SPLIT_K + 1)])):
        *mnk, experts = random_sizes(rng, 4, 15)
        ragged = kernel_variants.m_grouped(problem(*pair, *mnk, split_k=split_k), experts)
        config = cost.choose(ragged, Sm90.nominal_gpu)
        assert config.is_ragged
        assert split_k in (None, config.split_k)


def test_every_segmented_size_has_a_kernel(rng):
    for pair in PAIRS:
        *mnk, segments = random_sizes(rng, 4, 15)
        segmented = kernel_variants.k_grouped(problem(*pair, *mnk, batch=segments, split_k=2))
        config = cost.choose(segmented, Sm90.nominal_gpu)
        assert config.persistent
        assert config.block_k_tiles <= 2


@pytest.mark.parametrize(("m", "n", "changes"), [(19, 330, False), (300, 1024, False), (160, 25000, True)])
def test_a_quantized_result_changes_the_tile_only_where_k_is_not_split(monkeypatch, m, n, changes):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    w = abstract_weight("nvfp4", 520, n)

    def tile(**options):
        (report,) = jbs.explain(functools.partial(jbs.matmul, **options), abstract(m, 520), w, target="sm90")
        return [report.config[name] for name in ("warpgroups_k", "split_k", "block_m", "warpgroups_n", "wg_k_tiles")]

    plain, quantized = tile(), tile(out_format="fp8_1x128")
    assert (plain != quantized, plain[:2] == quantized[:2] == [1, 1]) == (changes, changes)


def test_a_batch_past_the_grid_limit_is_persistent():
    assert cost.choose(problem("bfloat16", "mxfp4", 1, 64, 64, batch=70_000), Sm90.nominal_gpu).persistent
    with pytest.raises(ValueError, match="split_k=2"):
        cost.choose(problem("bfloat16", "mxfp4", 1, 64, 64, batch=70_000, split_k=2), Sm90.nominal_gpu)
