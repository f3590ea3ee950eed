"""The Hopper kernels, as far as they can be checked without a GPU."""

import dataclasses
import functools
import itertools
import os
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
from jax_blockscale.backends.interface import EpilogueProblem, GroupCounts, MatmulKind, MatmulOptions, MatmulProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from support.gpu import kernel_variants
from support.gpu.sm90_variants import FP4_PAIRS, PAIRS, Pair

pytestmark = pytest.mark.nvrtc


def problem(format, m=16, n=4096, k=4096, *, batch=1, split_k=None, x="bfloat16"):
    casting = EpilogueProblem(Program.cast(np.dtype(jnp.bfloat16)), (batch, m, n), batch_axes=(0,))
    x_type = Format(x) if x in SPECS else jnp.dtype(x)
    return MatmulProblem(x_type, Format(format), k, False, None, casting, MatmulOptions(split_k))


def source_of(problem, config):
    return kernel_variants.planned_kernels(Sm90(), kernel_variants.with_config(problem, config))[-1].source


def array(dtype, *shape):
    return dtype and jax.ShapeDtypeStruct(shape, dtype)


@functools.cache
def operands(pair, n=4096):
    def make():
        return pair.activations(jnp.zeros((16, 4096))), pair.prepare(jbs.quantize(jnp.zeros((4096, n)), pair.w, axis=0))

    return jax.eval_shape(make)


def thinned(cases):
    """CI takes two in three."""
    marks = [(), (), pytest.mark.thorough]
    return [pytest.param(*case.values, id=case.id, marks=marks[index % 3]) for index, case in enumerate(cases)]


def sampled(pairs, stride):
    """Every `stride`-th shape of each pair. JBS_TEST_EVERY_KERNEL=1 takes all."""
    stride = 1 if os.environ.get("JBS_TEST_EVERY_KERNEL") else stride
    return [
        pytest.param(pair, shape, id=f"{pair}-{kernel_variants.name(shape)}")
        for turn, pair in enumerate(pairs)
        for shape in pair.shapes[::-1][turn % stride :: stride]
    ]


@pytest.fixture
def faults(monkeypatch):
    """Compiles a function's kernels, and returns what ptxas complains of."""

    def compile(function, *arguments):
        logs = []
        monkeypatch.setattr(compiler, "cubin", lambda *a: logs.append(compiler.build(*a).log) or b"")
        jbs.explain(function, *arguments, target="sm90")
        log = "\n".join(logs)
        assert re.search(r"jbs_(matmul|ragged_dot|segmented_dot).*\s.*bytes spill stores", log)
        return re.findall(r".*(?:serialized|warning|C75\d\d| [1-9]\d* bytes (?:spill|stack)).*", log)

    return compile


@pytest.mark.parametrize(
    ("pair", "shape"), thinned(sampled(FP4_PAIRS, 8) + sampled([p for p in PAIRS if p not in FP4_PAIRS], 14))
)
def test_no_spills_and_no_serialised_mmas(faults, pair, shape):
    # Writers and biases change the pressure on registers, so the schedules take them in turn.
    kinds = itertools.cycle(
        [(4096, jnp.float32, jnp.bfloat16), (4097, jnp.bfloat16, jnp.float32), (4096, None, jnp.float16)]
    )
    schedules = pair.schedules(shape)
    for config, (n, bias, out) in zip(schedules if pair in FP4_PAIRS else schedules[-1:], kinds, strict=False):
        n, out = (4096, jnp.bfloat16) if config.tma_store else (n, out)
        kernel = functools.partial(kernel_variants.forced, config, out_dtype=out)
        assert not faults(kernel, *operands(pair, n), array(bias, n)), config


@pytest.mark.parametrize(
    ("pair", "shape"),
    thinned(sampled(FP4_PAIRS, 16) + sampled([Pair("fp8_1x128", "fp8_128x128"), Pair("fp8_1x128", "mxfp4")], 8)),
)
def test_no_spills_with_the_common_epilogues(faults, pair, shape):
    schedules = pair.schedules(shape)
    for config in schedules[:1] + schedules[-1:]:
        gelu = functools.partial(kernel_variants.gelu_and_residual, config)
        assert not faults(gelu, *operands(pair), array(jnp.bfloat16, 4096), array(jnp.bfloat16, 16, 4096)), config
        assert not faults(functools.partial(kernel_variants.swiglu, config, out_format="mxfp8"), *operands(pair)), (
            config
        )


@pytest.mark.parametrize("pair", PAIRS[::3] + PAIRS[-4:], ids=str)
def test_every_operand_has_the_size_that_was_planned(monkeypatch, pair):
    """Otherwise only the launcher, on a GPU, would say so."""
    sizes = []

    def ffi_call(_, results, input_output_aliases):
        def call(*operands, buffer_bytes, **_):
            sizes.append(([x.size * x.dtype.itemsize for x in (*operands, *results)], buffer_bytes.tolist()))
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        return call

    for m, k, input_format in ((3, 300, pair.input_format), (2051, 330, None)):
        x = array(jnp.float32, m, k) if input_format else jax.eval_shape(pair.activations, array(jnp.float32, m, k))
        w = jax.eval_shape(lambda w: jbs.quantize(w, pair.w, axis=0), array(jnp.float32, k, 130))
        precision = None if pair.input_format else "highest"
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "cubin", lambda *_: b"")
            patch.setattr(jax.ffi, "ffi_call", ffi_call)
            options = {"input_format": input_format, "precision": precision}
            jbs.explain(functools.partial(jbs.matmul, **options), x, w, target="sm90")
            experts = jax.tree.map(lambda leaf: array(leaf.dtype, 2, 3, *leaf.shape), w)
            ragged = functools.partial(
                jbs.ragged_dot, group_sizes=[1] * 5, group_offset=1, bias=jnp.ones(130), **options
            )
            jbs.explain(jax.vmap(ragged, (None, 0)), x, experts, target="sm90")
    given, planned = zip(*sizes, strict=True)
    assert given == planned


@pytest.mark.parametrize(
    "pair", [Pair("fp8_1x128", "mxfp4"), Pair("mxfp8_e5m2", "mxfp8_e5m2"), Pair("fp8_row", "mxfp6_e2m3")], ids=str
)
def test_no_spills_in_the_kernels_around_a_large_product(faults, pair):
    product = functools.partial(jbs.matmul, input_format=pair.input_format)
    assert not faults(product, array(jnp.bfloat16, 8192, 4096), operands(pair)[1])


def ragged_samples():
    """The narrow shapes of the common pairs, which compile quickly, and some of the others'."""
    every = [(pair, shape) for pair in PAIRS for shape in pair.ragged_shapes if pair.ragged_schedules(shape)]
    common = [(pair, shape) for pair, shape in every if str(pair) in ("bfloat16-mxfp4", "fp8_1x128-mxfp4")]
    some = [*(case for case in common if case[1].wg_n_tiles == 2 and case[1].block_m <= 64), *every[3::25]]
    cases = every if os.environ.get("JBS_TEST_EVERY_KERNEL") else some
    return [pytest.param(pair, shape, id=f"{pair}-{kernel_variants.name(shape)}") for pair, shape in cases]


@pytest.mark.parametrize(("pair", "shape"), thinned(ragged_samples()))
def test_no_spills_in_ragged_kernels(faults, pair, shape):
    x, w = operands(pair)
    w = jax.tree.map(lambda leaf: array(leaf.dtype, 4, *leaf.shape), w)
    kernel = functools.partial(kernel_variants.forced_ragged, pair.ragged_schedules(shape)[-1])
    assert not faults(kernel, x, w, array(jnp.int32, 4), array(jnp.bfloat16, 4, 4096))


def test_no_spills_in_a_segmented_kernel(faults):
    def gradients(x, w, bounds):
        operands = KGroupedOperands(x, w, None, MatmulOptions(input_format=Format.FP8_1X128), bounds)
        return lower_matmul(operands, (), Program.cast(np.dtype(jnp.bfloat16)), Site("cuda", target="sm90"))

    w = operands(Pair("fp8_1x128", "fp8_1x128"))[1]
    assert not faults(gradients, array(jnp.bfloat16, 1024, 4096), w, array(jnp.int32, 9))


def test_that_check_can_fail(faults):
    too_wide = dataclasses.replace(candidates.SHAPES[-1], block_m=208)
    assert faults(functools.partial(kernel_variants.forced, too_wide), *operands(Pair("bfloat16", "nvfp4")))


def test_the_source_refuses_a_wrong_plan():
    text = source_of(problem("mxfp4"), candidates.SHAPES[0]).replace(".stages = 2", ".stages = 3")
    with pytest.raises(RuntimeError, match=r"sizeof\(Kernel::Shared\)"):
        compiler.build(text, "sm_90a")


def test_sizes_stay_out_of_the_source():
    first, second = problem("mxfp4", 3, 128, 64), problem("mxfp4", 7, 8192, 4096, batch=5)
    assert source_of(first, candidates.SHAPES[0]) == source_of(second, candidates.SHAPES[0])


@pytest.mark.parametrize("split_k", [None, *range(1, MAX_SPLIT_K + 1)])
def test_every_size_has_a_kernel_that_fits(rng, split_k):
    for pair, (m, n, k) in zip(PAIRS, (2 ** rng.uniform(0, 17, (len(PAIRS), 3))).astype(int).tolist(), strict=True):
        config = cost.choose(problem(pair.w, m, n, k, split_k=split_k, x=pair.x), Sm90.nominal_gpu)
        assert config.shared_bytes(pair.loop.stage_bytes(config)) <= Sm90.nominal_gpu.shared_bytes
        assert split_k in (None, config.split_k)


def test_every_ragged_size_has_a_kernel(rng):
    for turn, (pair, sizes) in enumerate(
        zip(PAIRS, (2 ** rng.uniform(0, 15, (len(PAIRS), 4))).astype(int).tolist(), strict=True)
    ):
        *mnk, experts = sizes
        dense = problem(pair.w, *mnk, split_k=turn % (MAX_SPLIT_K + 1) or None, x=pair.x)
        ragged = dataclasses.replace(dense, kind=MatmulKind.M_GROUPED, group_counts=GroupCounts(experts, experts, 1))
        config = cost.choose(ragged, Sm90.nominal_gpu)
        assert config.is_ragged
        assert dense.options.split_k in (None, config.split_k)


def test_every_segmented_size_has_a_kernel(rng):
    for pair, (*mnk, segments) in zip(
        PAIRS, (2 ** rng.uniform(0, 15, (len(PAIRS), 4))).astype(int).tolist(), strict=True
    ):
        dense = problem(pair.w, *mnk, batch=segments, split_k=2, x=pair.x)
        config = cost.choose(dataclasses.replace(dense, kind=MatmulKind.K_GROUPED), Sm90.nominal_gpu)
        assert config.persistent
        assert config.block_k_tiles <= 2


@pytest.mark.parametrize(("m", "n", "changes"), [(19, 330, False), (300, 1024, False), (160, 25000, True)])
def test_a_quantized_result_changes_the_tile_only_where_k_is_not_split(monkeypatch, m, n, changes):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    w = jax.eval_shape(lambda: jbs.quantize(jnp.zeros((520, n)), "nvfp4", axis=0))

    def tile(**options):
        (report,) = jbs.explain(functools.partial(jbs.matmul, **options), array(jnp.bfloat16, m, 520), w, target="sm90")
        return [report.config[name] for name in ("warpgroups_k", "split_k", "block_m", "warpgroups_n", "wg_k_tiles")]

    plain, quantized = tile(), tile(out_format="fp8_1x128")
    assert (plain != quantized, plain[:2] == quantized[:2] == [1, 1]) == (changes, changes)


def test_a_batch_past_the_grid_limit_is_persistent():
    assert cost.choose(problem("mxfp4", 1, 64, 64, batch=70_000), Sm90.nominal_gpu).persistent
    with pytest.raises(ValueError, match="split_k=2"):
        cost.choose(problem("mxfp4", 1, 64, 64, batch=70_000, split_k=2), Sm90.nominal_gpu)
