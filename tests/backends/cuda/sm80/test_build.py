"""Checks the `sm80` kernels as far as is possible without a GPU."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import backend, compiler
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm80.matmul import candidates, cost, epilogue
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.formats import Format
from support.gpu import kernel_variants
from support.gpu.cards import CARDS, RTX_3090
from support.operands import abstract, abstract_weight
from support.oracles import oracle

pytestmark = pytest.mark.nvrtc

slow = pytest.mark.slow
build = functools.partial(kernel_variants.build, "sm80")


def weight(format, *leading):
    return abstract_weight(format, *leading, 2880, 4096, target="sm80")


@pytest.fixture
def card(request, monkeypatch):
    monkeypatch.setattr(backend, "local_gpu", lambda: request.param)
    return request.param


@pytest.mark.parametrize(
    ("card", "format"),
    [
        pytest.param(card, format, id=card.name, marks=() if card is RTX_3090 else slow)
        for card, format in zip(CARDS, ["mxfp4", "nvfp4", "mxfp8_e4m3", "fp8_128x128", "mxfp6_e2m3"], strict=True)
    ],
    indirect=["card"],
)
def test_each_card_compiles_each_operation(card, format):
    def layer(x, w, experts, sizes, query, key, cache):
        return (
            jbs.matmul(x, w, epilogue=jbs.swiglu, out_format="mxfp8", split_k=2),
            jbs.ragged_dot(x, experts, sizes, bias=jnp.ones(4096)),
            jbs.dot_product_attention(query, key, key, is_causal=True),
            cache.attend(query[:, :1]),
        )

    query, key = abstract(1, 2048, 8, 64), abstract(1, 2048, 2, 64, format=format)
    cache = jax.eval_shape(lambda: jbs.KVCache.create(1, 256, 2, 64, "mxfp8"))
    operands = abstract(16, 2880), weight(format), weight(format, 8), abstract(8, dtype=jnp.int32), query, key, cache
    reports, spilled = build(layer, *operands)
    assert [(report.implementation, report.outside) for report in reports] == [("sm80", ())] * 4
    assert reports[0].config["architecture"] == "sm_{}{}".format(*card.capability)
    assert spilled == 0


def test_a_float32_weight_can_be_quantized_in_large_square_blocks():
    """Transposing one such block would take more than the static shared memory of any card but Hopper."""
    reports, spilled = build(lambda w: jbs.quantize(w, "fp8_128x128", axis=0), abstract(512, 512, dtype=jnp.float32))
    assert ([report.implementation for report in reports], spilled) == (["sm80"], 0)


# These have each tile shape once: a card, the weight's format, the terms of x, the shape, and whether it is ragged.
SAMPLES = {
    ("RTX 4090", "mxfp6_e2m3", 1, "8x64-n1k4", False): (),
    ("B200", "fp8_1x128", 2, "16x64-n1k4", False): slow,
    ("RTX 5090", "mxfp6_e2m3", 1, "32x64-n1k4", False): (),
    ("B200", "mxfp8_e5m2", 1, "64x64-n1k4", False): (),
    ("RTX 4090", "mxfp8_e5m2", 1, "8x64-n1k1", False): slow,
    ("B200", "nvfp4", 1, "16x64-n1k1", False): (),
    ("RTX 3090", "mxfp6_e2m3", 1, "32x64-n1k1", False): (),
    ("B200", "mxfp6_e2m3", 1, "8x128-n1k2", False): slow,
    ("RTX 3090", "mxfp8_e4m3", 2, "16x128-n1k2", False): (),
    ("RTX 4090", "mxint8", 1, "32x128-n1k2", False): (),
    ("RTX 4090", "mxfp6_e2m3", 2, "64x128-n1k2", False): slow,
    ("B200", "fp8_row", 1, "64x128-n1k1", False): (),
    ("RTX 3090", "fp8_row", 2, "8x64-n1k4", True): (),
    ("A100", "mxfp6_e2m3", 1, "32x128-n1k1", True): slow,
    ("RTX 4090", "nvfp4", 2, "64x128-n1k1", True): slow,
}


def kernels():
    """Returns the samples as cases, or with JBS_TEST_EVERY_KERNEL=1 every kernel of every card."""
    every = {}
    for card, format, terms, is_ragged in itertools.product(CARDS, oracle.FORMATS, (1, 2), (False, True)):
        formats = OperandFormats(Format(format), terms=terms)
        for shape in candidates.shapes(formats, card, is_ragged):
            every[card.name, format, terms, kernel_variants.name(shape), is_ragged] = card, formats, shape
    chosen = dict.fromkeys(every, ()) if kernel_variants.EVERY_KERNEL else SAMPLES
    return [pytest.param(*every[key], id="-".join(map(str, key)), marks=marks) for key, marks in chosen.items()]


@pytest.mark.parametrize(("card", "formats", "shape"), kernels(), indirect=["card"])
def test_no_spills(card, formats, shape):
    x = abstract(16, 2880, dtype=jnp.float32 if formats.terms == 2 else jnp.bfloat16)
    if shape.is_ragged:
        kernel, arguments = kernel_variants.forced_ragged, (weight(formats.format, 8), abstract(8, dtype=jnp.int32))
    else:
        kernel, arguments = kernel_variants.forced, (weight(formats.format), abstract(4096))
    assert build(functools.partial(kernel, shape), x, *arguments)[1] == 0


def test_the_check_for_spills_can_fail():
    crowded = dataclasses.replace(candidates.shapes(OperandFormats(Format.MXFP4), RTX_3090)[-1], resident_blocks=6)
    assert build(functools.partial(kernel_variants.forced, crowded), abstract(16, 2880), weight("mxfp4"))[1] > 0


def test_the_source_refuses_a_wrong_plan(monkeypatch):
    problem = kernel_variants.problem("bfloat16", "mxfp4", 1, 64, 64, split_k=1)
    plan = epilogue.plan(problem, cost.choose(problem, RTX_3090), RTX_3090.shared_bytes)
    cramped = dataclasses.replace(plan, shared_bytes=plan.shared_bytes - 16)
    monkeypatch.setattr(epilogue, "plan", lambda *_: cramped)
    (kernel,) = kernel_variants.planned_kernels(Sm80(), problem)
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compiler.build(kernel.source, "sm_86")


@pytest.mark.parametrize("gpu", CARDS, ids=lambda card: card.name)
def test_every_size_has_a_kernel_that_fits(rng, gpu):
    splits = itertools.cycle([None, *range(1, MAX_SPLIT_K + 1)])
    for format, x_type in itertools.product(oracle.FORMATS, ("bfloat16", "float32")):
        *mnk, groups = (2 ** rng.uniform(0, 15, 4)).astype(int).tolist()
        dense = kernel_variants.problem(x_type, format, *mnk, split_k=next(splits))
        segmented = kernel_variants.k_grouped(kernel_variants.problem(x_type, format, *mnk, batch=groups))
        for problem in dense, kernel_variants.m_grouped(dense, groups), segmented:
            config = cost.choose(problem, gpu)
            assert epilogue.plan(problem, config, gpu.shared_bytes).shared_bytes <= gpu.shared_bytes
            assert problem.options.split_k in (None, config.split_k)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name, indirect=True)
def test_it_is_the_default_on_each_card(card, monkeypatch):
    monkeypatch.setattr(compiler, "cubin", lambda _, architecture: architecture.encode())
    jax.clear_caches()
    lowered = (
        jax.jit(jbs.matmul).trace(abstract(1, 2880), weight("mxfp4")).lower(lowering_platforms=("cuda",)).as_text()
    )
    jax.clear_caches()
    assert "jbs_matmul_sm80" in lowered
    assert "sm_{}{}".format(*card.capability) in lowered
