"""The `sm80` kernels, as far as they can be checked without a GPU."""

import dataclasses
import functools
import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import backend, compiler
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm80.matmul import candidates, cost, epilogue
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import EpilogueProblem, GroupCounts, MatmulKind, MatmulOptions, MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from support.gpu import kernel_variants
from support.gpu.cards import CARDS, RTX_3090
from support.oracles import oracle

pytestmark = pytest.mark.nvrtc

build = functools.partial(kernel_variants.build, "sm80")


def array(*shape, dtype=jnp.bfloat16, format=None, axis=-1):
    plain = jax.ShapeDtypeStruct(shape, dtype)
    return plain if format is None else jax.eval_shape(lambda x: jbs.quantize(x, format, axis=axis), plain)


@functools.cache
def weight(format, *leading):
    return jax.eval_shape(
        functools.partial(jbs.prepare, target="sm80"), array(*leading, 2880, 4096, format=format, axis=-2)
    )


def problem(format, m, n, k, batch=1, split_k=None, x=jnp.bfloat16):
    casting = EpilogueProblem(Program.cast(np.dtype(jnp.bfloat16)), (batch, m, n), batch_axes=(0,))
    options = MatmulOptions(split_k)
    return MatmulProblem(jnp.dtype(x), Format(format), k, False, None, casting, options)


@pytest.fixture
def card(request, monkeypatch):
    monkeypatch.setattr(backend, "local_gpu", lambda: request.param)
    return request.param


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name, indirect=True)
def test_each_card_compiles_each_operation(card):
    """The cards take the formats in turn."""
    format = ["mxfp4", "nvfp4", "mxfp8_e4m3", "fp8_128x128", "mxfp6_e2m3"][CARDS.index(card)]

    def layer(x, w, experts, sizes, query, key, cache):
        return (
            jbs.matmul(x, w, epilogue=jbs.swiglu, out_format="mxfp8", split_k=2),
            jbs.ragged_dot(x, experts, sizes, bias=jnp.ones(4096)),
            jbs.dot_product_attention(query, key, key, is_causal=True),
            cache.attend(query[:, :1]),
        )

    query, key = array(1, 2048, 8, 64), array(1, 2048, 2, 64, format=format)
    cache = jax.eval_shape(lambda: jbs.KVCache.create(1, 256, 2, 64, "mxfp8"))
    operands = array(16, 2880), weight(format), weight(format, 8), array(8, dtype=jnp.int32), query, key, cache
    reports, spilled = build(layer, *operands)
    assert [(report.implementation, report.outside) for report in reports] == [("sm80", ())] * 4
    assert reports[0].config["architecture"] == "sm_{}{}".format(*card.capability)
    assert spilled == 0


def test_a_float32_weight_can_be_quantized_in_large_square_blocks():
    """Transposing one of them would take more than the static shared memory of any card but Hopper."""
    reports, spilled = build(lambda w: jbs.quantize(w, "fp8_128x128", axis=0), array(512, 512, dtype=jnp.float32))
    assert ([report.implementation for report in reports], spilled) == (["sm80"], 0)


def samples():
    """Each shape once, with the cards and operands in turn. JBS_TEST_EVERY_KERNEL=1 takes all with all."""
    every_operands = [OperandFormats(Format(format), terms=terms) for terms in (1, 2) for format in oracle.FORMATS]
    cases = [
        (card, operands, shape)
        for card, operands in itertools.product(CARDS, every_operands)
        for shape in (*candidates.shapes(operands, card), *candidates.shapes(operands, card, is_ragged=True))
    ]
    if not os.environ.get("JBS_TEST_EVERY_KERNEL"):
        random.Random(0).shuffle(cases)
        cases = {(kernel_variants.name(case[2]), case[2].is_ragged): case for case in cases}.values()
    return [
        pytest.param(card, pair, shape, id=f"{card.name}-{pair.format}-{pair.terms}-{kernel_variants.name(shape)}")
        for card, pair, shape in cases
    ]


@pytest.mark.parametrize(("card", "operands", "shape"), samples(), indirect=["card"])
def test_no_spills(card, operands, shape):
    x = array(16, 2880, dtype=jnp.float32 if operands.terms == 2 else jnp.bfloat16)
    if shape.is_ragged:
        kernel, arguments = kernel_variants.forced_ragged, (weight(operands.format, 8), array(8, dtype=jnp.int32))
    else:
        kernel, arguments = kernel_variants.forced, (weight(operands.format), array(4096))
    assert build(functools.partial(kernel, shape), x, *arguments)[1] == 0


def test_that_check_can_fail():
    crowded = dataclasses.replace(candidates.shapes(OperandFormats(Format.MXFP4), RTX_3090)[-1], resident_blocks=6)
    assert build(functools.partial(kernel_variants.forced, crowded), array(16, 2880), weight("mxfp4"))[1] > 0


def test_the_source_refuses_a_wrong_plan(monkeypatch):
    product = problem("mxfp4", 1, 64, 64, split_k=1)
    plan = epilogue.plan(product, cost.choose(product, RTX_3090), RTX_3090.shared_bytes)
    cramped = dataclasses.replace(plan, shared_bytes=plan.shared_bytes - 16)
    monkeypatch.setattr(epilogue, "plan", lambda *_: cramped)
    (kernel,) = kernel_variants.planned_kernels(Sm80(), product)
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compiler.build(kernel.source, "sm_86")


@pytest.mark.parametrize("gpu", CARDS, ids=lambda card: card.name)
def test_every_size_has_a_kernel_that_fits(rng, gpu):
    for turn, (format, x) in enumerate(itertools.product(oracle.FORMATS, (jnp.bfloat16, jnp.float32))):
        *mnk, groups = (2 ** rng.uniform(0, 15, 4)).astype(int).tolist()
        dense = problem(format, *mnk, split_k=turn % (MAX_SPLIT_K + 1) or None, x=x)
        ragged = dataclasses.replace(dense, kind=MatmulKind.M_GROUPED, group_counts=GroupCounts(groups, groups, 1))
        segmented = dataclasses.replace(problem(format, *mnk, batch=groups, x=x), kind=MatmulKind.K_GROUPED)
        for product in dense, ragged, segmented:
            config = cost.choose(product, gpu)
            assert epilogue.plan(product, config, gpu.shared_bytes).shared_bytes <= gpu.shared_bytes
            assert product.options.split_k in (None, config.split_k)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name, indirect=True)
def test_it_is_the_default_on_each_card(card, monkeypatch):
    monkeypatch.setattr(compiler, "cubin", lambda _, architecture: architecture.encode())
    jax.clear_caches()
    lowered = jax.jit(jbs.matmul).trace(array(1, 2880), weight("mxfp4")).lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    assert "jbs_matmul_sm80" in lowered
    assert "sm_{}{}".format(*card.capability) in lowered
