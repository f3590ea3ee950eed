"""A prologue gives what its plain form does, and an NVIDIA GPU runs it in the matmul's own call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from support import meshes, prologues
from support.cases import covering_cases
from support.marks import on
from support.operands import abstract, abstract_weight, normal, random_weight
from support.oracles import oracle
from support.prologues import rms_norm

BF16, F16, F32 = "bfloat16", "float16", "float32"
CASES = covering_cases(
    prologues.ALL,
    [(), (2,), (3, 1), (4,), (16,), (300,)],
    [8, 1000, 4096],
    [BF16, F16, F32],
    ["mxfp4", "nvfp4", "mxfp8"],
)
MORE = [(rms_norm, (1,), k, BF16, "mxfp4") for k in (100, 14336, 32768, 32776)]
MORE += [(rms_norm, (1,), 512, BF16, format) for format in ("mxfp6_e2m3", "mxint8", "fp8_row", "fp8_128x128")]


def normed(gain, dtype=BF16):
    return prologues.in_jax(rms_norm, gain, dtype)


@pytest.mark.parametrize(
    ("kernel_backend", "function", "rows", "k", "dtype", "format"),
    [
        *(on("sm90", *case) for case in (*CASES, *MORE)),
        *(on("sm80", *case) for case in CASES[::6]),
        *(on("cpu", *case) for case in CASES[:12:5]),
    ],
    indirect=["kernel_backend"],
)
def test_values(kernel_backend, rng, function, rows, k, dtype, format):
    h, gain = normal(rng, *rows, k, dtype=F32), normal(rng, k)
    w = jbs.prepare(jbs.quantize(normal(rng, k, 200), format, axis=0), target=kernel_backend)

    @jax.jit
    def run(h, gain, w):
        prologue = prologues.in_jax(function, gain, dtype)
        return jbs.matmul(h, w, prologue=prologue, out_dtype=F32, implementation=kernel_backend)

    prologues.product(function, h, gain, dtype, w).assert_is(run(h, gain, w))


def test_eagerly_and_under_vmap(implementation, rng):
    h, gains, w = normal(rng, 2, 64, dtype=F32), normal(rng, 3, 64), random_weight(rng, "mxfp4", 64, 24)

    def run(gain):
        return jbs.matmul(h, w, prologue=normed(gain), implementation=implementation)

    for gain, mapped in zip(gains, jax.jit(jax.vmap(run))(gains), strict=True):
        expected = prologues.product(rms_norm, h, gain, BF16, w)
        expected.assert_is(mapped)
    expected.assert_is(run(gain))


def test_ragged_dot(implementation, rng):
    h, gain, sizes = normal(rng, 9, 64, dtype=F32), normal(rng, 64), [2, 0, 6]
    w = random_weight(rng, "mxfp4", 3, 64, 24)
    y = jax.jit(lambda h: jbs.ragged_dot(h, w, sizes, prologue=normed(gain), implementation=implementation))(h)
    prologues.product(rms_norm, h, gain, BF16, w, functools.partial(oracle.RaggedProduct, sizes=sizes)).assert_is(y)


def test_einsum_and_dot_general_apply_it_to_the_activations(rng):
    h, gain, w = normal(rng, 2, 64, dtype=F32), normal(rng, 64), random_weight(rng, "mxfp4", 64, 24)
    expected = prologues.product(rms_norm, h, gain, BF16, w)
    expected.assert_is(jbs.einsum("kn,mk->mn", w, h, prologue=normed(gain), out_dtype=F32))
    expected.assert_is(jbs.dot_general(h, w, (((1,), (0,)), ((), ())), prologue=normed(gain)))


def test_derivatives_are_those_of_the_plain_form(rng):
    h, gain, w = (normal(rng, *shape, dtype=F32) for shape in ((2, 32), (32,), (32, 8)))

    def fused(h, gain, w):
        return jbs.matmul(h, w, prologue=normed(gain, F32), epilogue=jnp.tanh, precision="highest").sum()

    def plain(h, gain, w):
        return jnp.tanh(jnp.matmul(normed(gain, F32)(h), w, precision="highest")).sum()

    for transform in functools.partial(jax.grad, argnums=(0, 1, 2)), jax.hessian:
        got, expected = (jax.tree.leaves(jax.jit(transform(f))(h, gain, w)) for f in (fused, plain))
        for left, right in zip(got, expected, strict=True):
            np.testing.assert_allclose(left, right, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("w_spec", [P(None, "model"), P("model", None)], ids=str)
def test_sharded(mesh, rng, w_spec):
    h, gain, w = normal(rng, 4, 256, dtype=F32), normal(rng, 256), random_weight(rng, "mxfp4", 256, 64)
    run = meshes.run(
        mesh,
        lambda h, gain, w: jbs.matmul(h, w, prologue=normed(gain)),
        (h, gain, w),
        (P("data", w_spec[0]), P(w_spec[0]), w_spec),
    )
    prologues.product(rms_norm, h, gain, BF16, w).assert_is(run.result)


@pytest.mark.nvrtc
@pytest.mark.parametrize(("target", "rows", "kernels"), [("sm90", 1, 1), ("sm90", 500, 2), ("sm80", 1, 2)])
def test_its_operations_are_in_the_matmuls_report(monkeypatch, target, rows, kernels):
    sources, cubin = [], compiler.cubin
    monkeypatch.setattr(compiler, "cubin", lambda source, *rest: sources.append(source) or cubin(source, *rest))

    def run(h, gain, w):
        return jbs.matmul(h, w, prologue=prologues.in_jax(prologues.after_a_roll, gain, BF16), epilogue=jnp.tanh)

    arguments = abstract(rows, 64, dtype=F32), abstract(64), abstract_weight("mxfp4", 64, 64, target=target)
    (report,) = jbs.explain(run, *arguments, target=target)
    assert {*report.fused} == {"mul", "reduce_sum", "div", "add", "sqrt", "cast", "tanh"}
    assert len(sources) == kernels
    assert not any("1e-05" in source for source in sources)


@pytest.mark.parametrize(
    ("prologue", "message"),
    [("norm", "prologue must be a function"), (lambda h: (h, h), "the prologue's result")],
)
def test_errors(rng, prologue, message):
    with pytest.raises(TypeError, match=message):
        jbs.matmul(jnp.ones((1, 32)), random_weight(rng, "mxfp4", 32, 8), prologue=prologue)
