"""Checks the `sm100` kernels as they compile for a B200, and which matmuls are routed to them."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import registry
from jax_blockscale.backends.cuda import backend, compiler
from jax_blockscale.backends.cuda.sm100.backend import Sm100
from jax_blockscale.backends.cuda.sm100.matmul import heuristics
from jax_blockscale.backends.cuda.sm100.matmul.config import COLUMNS, Config, OperandFormats
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.formats import Format
from simulators.sm100 import sm100_simulator
from support.gpu import kernel_variants
from support.gpu.cards import CARDS
from support.gpu.disassembly import disassemble
from support.operands import abstract, abstract_weight
from support.oracles import oracle

pytestmark = pytest.mark.nvrtc

B200 = Sm100.nominal_gpu
build = functools.partial(kernel_variants.build, "sm100")


def scaled_problem(pair, m=300, n=4096, k=2880, **options):
    return kernel_variants.problem(*pair, m, n, k, bias_dtype=np.dtype(jnp.float32), **options)


def matmul_kernel(problem, config):
    return kernel_variants.planned_kernels(Sm100(), kernel_variants.with_config(problem, config))[1]


def assert_compiles_to(mma, problem, config):
    cubin, log = compiler.build(matmul_kernel(problem, config).source, "sm_100a")
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
    assert "warning" not in log
    pair = ".2CTA" * (config.blocks == 2)
    expected = {mma.format(pair), f"UTCCP.T.S{pair}.4x32dp128bit", f"UTCBAR{pair and '.2CTA.MULTICAST'}"}
    assert set(re.findall(r"\b(?:UTC[A-Z]*MMA|UTCCP|UTCBAR|[HQO]G?MMA)\S*", disassemble(cubin))) == expected


KINDS = [(("mxfp8", "mxfp4"), "UTCQMMA{}"), (("mxfp4",) * 2, "UTCOMMA{}"), (("nvfp4",) * 2, "UTCOMMA{}.4X")]
# These have each kind of MMA and of matmul, and both one CTA and a pair. The others are slow.
DEFAULT_VARIANTS = {"mxf8f6f4-matmul-192x256", "mxf4-segmented_dot-64x128", "mxf4nvf4-ragged_dot-32x128"}


def variants():
    """Yields every kernel of each kind of MMA."""
    for pair, mma in KINDS:
        dense = scaled_problem(pair)
        for problem in dense, kernel_variants.m_grouped(dense, 8), kernel_variants.k_grouped(dense):
            for shape in heuristics.shapes(OperandFormats.of(problem), problem.is_m_grouped, problem.is_k_grouped):
                name = f"{OperandFormats.of(problem).kind}-{problem.kind}-{shape.block_m}x{shape.block_n}"
                yield pytest.param(
                    mma, problem, shape, id=name, marks=() if name in DEFAULT_VARIANTS else pytest.mark.slow
                )


@pytest.mark.parametrize(("mma", "problem", "shape"), list(variants()))
def test_every_variant_has_its_instruction_and_no_spills(mma, problem, shape):
    assert_compiles_to(mma, problem, shape)


@pytest.mark.thorough
@pytest.mark.parametrize("pair", oracle.SCALED_PAIRS, ids="-".join)
def test_every_pair_with_split_k(pair):
    mma = next((mma for own, mma in KINDS if own == pair), "UTCQMMA{}")
    shapes = heuristics.shapes(OperandFormats.of(scaled_problem(pair)))
    shape = shapes[oracle.SCALED_PAIRS.index(pair) % len(shapes)]
    assert_compiles_to(mma, scaled_problem(pair), dataclasses.replace(shape, split_k=2))


def test_whole_calls_with_heavy_epilogues():
    def layer(x, w, experts, sizes, residual):
        return (
            jbs.matmul(x, w, epilogue=lambda y: (jax.nn.gelu(y) + residual, jbs.swiglu(y)), out_format="mxfp4"),
            jbs.ragged_dot(residual, experts, sizes, input_format="nvfp4", split_k=2, epilogue=jbs.swiglu),
        )

    weights = abstract(2880, 4096, format="mxfp6", axis=-2), abstract(8, 4096, 512, format="nvfp4", axis=-2)
    reports, spilled = build(
        layer, abstract(2048, 2880, format="mxfp8"), *weights, abstract(8, dtype=jnp.int32), abstract(2048, 4096)
    )
    matmuls = [report for report in reports if report.op != "quantize"]
    assert [(report.config["tensor_cores"], report.outside) for report in matmuls] == [
        ("mxf8f6f4", ()),
        ("mxf4nvf4", ()),
    ]
    assert spilled == 0


def test_a_plan_of_more_than_512_columns_does_not_compile(monkeypatch):
    problem, config = scaled_problem(("nvfp4", "nvfp4")), Config(192, warpgroups_n=2, wg_k_tiles=4, stages=3)
    assert config.columns(OperandFormats.of(problem)) == 528
    plan = heuristics.plan(problem, config, B200.shared_bytes)
    assert plan.config.stages == 2
    forced = dataclasses.replace(plan, config=config, shared_bytes=config.shared_bytes(OperandFormats.of(problem), 0))
    monkeypatch.setattr(heuristics, "plan", lambda *_: forced)
    with pytest.raises(RuntimeError, match="more than tensor memory's 512 columns"):
        compiler.build(matmul_kernel(problem, config).source, "sm_100a")


def test_every_size_has_a_kernel_that_fits(rng):
    for pair, split_k in zip(oracle.SCALED_PAIRS * 4, itertools.cycle([None, *range(1, MAX_SPLIT_K + 1)])):
        *mnk, groups = (2 ** rng.uniform(0, 15, 4)).astype(int).tolist()
        dense = scaled_problem(pair, *mnk, split_k=split_k)
        segmented = kernel_variants.k_grouped(scaled_problem(pair, *mnk, batch=groups, split_k=split_k))
        for problem in dense, kernel_variants.m_grouped(dense, groups), segmented:
            plan = heuristics.plan(problem, heuristics.choose(problem, B200), B200.shared_bytes)
            assert plan.shared_bytes <= B200.shared_bytes
            assert plan.config.columns(OperandFormats.of(problem)) <= COLUMNS
            assert plan.config.stages >= 4
            assert problem.options.split_k in (None, plan.config.split_k)


def test_it_takes_the_pairs_that_its_tensor_cores_scale():
    pairs = itertools.product(Format, repeat=2)
    assert {pair for pair in pairs if Sm100().takes_quantized(*pair)} == set(oracle.SCALED_PAIRS)


def test_all_else_is_borrowed_from_sm80_and_says_so(monkeypatch):
    def layer(x, w, query):
        return (
            jbs.matmul(x, w),
            jbs.matmul(x, w, input_format="fp8_1x128"),
            jbs.matmul(x, w, input_format="mxfp4", precision="highest"),
            jbs.dot_product_attention(query, query, query),
            jbs.matmul(x, w, input_format="mxfp4"),
        )

    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    arguments = abstract(16, 256), abstract(256, 128, format="mxfp4", axis=-2), abstract(1, 256, 2, 64)
    reports = [report for report in jbs.explain(layer, *arguments, target="sm100") if report.op != "quantize"]
    assert {report.implementation for report in reports} == {"sm100"}
    assert [report.config.get("borrowed_from") for report in reports] == [*["sm80"] * 4, None]


@pytest.mark.thorough
def test_borrowed_kernels_compile():
    def layer(x, w, query):
        return jbs.matmul(x, w, split_k=2), jbs.dot_product_attention(query, query, query, is_causal=True)

    assert (
        build(layer, abstract(16, 2880), abstract(2880, 4096, format="mxfp4", axis=-2), abstract(1, 2048, 8, 64))[1]
        == 0
    )


def test_a_prepared_weight_is_read_as_it_is(monkeypatch):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    w = abstract_weight("mxfp4", 256, 128, target="sm100", input_format="mxfp8")
    (report,) = jbs.explain(jbs.matmul, abstract(16, 256, format="mxfp8"), w, target="sm100")
    assert report.config["prepared"]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_it_runs_only_when_named_and_only_on_its_card(card, monkeypatch):
    monkeypatch.setattr(backend, "local_gpu", lambda: card)
    assert registry.choose(None, "cuda", None)[0].name == "sm80"
    if card.name == "B200":
        assert registry.choose("sm100", "cuda", None)[0].name == "sm100"
    else:
        with pytest.raises(ValueError, match=f"{card.name} does not have compute capability 10.0"):
            registry.choose("sm100", "cuda", None)


@pytest.mark.slow
def test_the_simulator_compiles_for_hopper():
    kernel = sm100_simulator.instrumented(
        matmul_kernel(scaled_problem(("mxfp8", "mxfp4")), Config(128, warpgroups_n=2))
    )
    assert "UTMALDG" in disassemble(compiler.build(sm100_simulator.OnHopper().source(kernel), "sm_90a").cubin)
