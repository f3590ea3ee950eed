"""On Hopper, a plain 16-bit weight takes the matmul kernel for few rows, in whichever orientation it lies."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from support.cases import pairwise
from support.operands import abstract, normal
from support.oracles import oracle


@pytest.mark.gpu
@pytest.mark.hopper
@pairwise(
    m=[1, 3, 7, 16],
    sizes=[(8, 8), (2880, 136), (200, 20000), (20000, 72)],
    dtype=["bfloat16", "float16"],
    is_transposed=[False, True],
)
def test_values(rng, m, sizes, dtype, is_transposed):
    (k, n), x = sizes, normal(rng, m, sizes[0], dtype=dtype)
    n += is_transposed  # a row of the stored array must be whole vectors, but their number is free
    w, bias, residual = normal(rng, k, n, dtype=dtype), normal(rng, n), normal(rng, m, n, dtype="float32")

    @jax.jit
    def run(x, stored):
        w = stored.T if is_transposed else stored
        return jbs.matmul(x, w, bias=bias, epilogue=lambda y: y + residual, out_dtype="float32", implementation="sm90")

    oracle.assert_product(run(x, w.T if is_transposed else w), x, w, oracle.values(bias) + oracle.values(residual))


@pytest.mark.gpu
@pytest.mark.hopper
def test_gradients(rng):
    x, w, cotangent = normal(rng, 2, 64), normal(rng, 40, 64), normal(rng, 2, 40)
    dx, dw = jax.jit(lambda x, w: jax.vjp(lambda x, w: jbs.matmul(x, w.T), x, w)[1](cotangent))(x, w)
    oracle.assert_product(dx, cotangent, w)
    oracle.assert_product(dw, cotangent.T, x)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("x", "w", "implementation"),
    [
        (abstract(16, 64), abstract(64, 8), "sm90"),
        (abstract(2, 1, 64, dtype="float16"), abstract(64, 8, dtype="float16"), "sm90"),
        (abstract(17, 64), abstract(64, 8), "reference"),
        (abstract(1, 64), abstract(64, 9), "reference"),
        (abstract(1, 60), abstract(60, 8), "reference"),
        (abstract(1, 64, dtype="float32"), abstract(64, 8), "reference"),
        (abstract(2, 1, 64), abstract(2, 64, 8), "reference"),
    ],
)
def test_xla_multiplies_what_the_kernel_could_not_read_in_place(x, w, implementation):
    (report,) = jbs.explain(lambda x, w: jbs.matmul(x, w, epilogue=jnp.tanh), x, w, target="sm90")
    assert (report.implementation, report.fused) == (implementation, ("tanh",) * (implementation == "sm90"))


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("function", "implementation"),
    [
        (lambda x, w: jbs.matmul(x, w.T), "reference"),
        (jbs.matmul, "sm90"),
        (lambda x, w: jbs.matmul(x, w.T, epilogue=jnp.tanh), "sm90"),
        (lambda x, w: jbs.matmul(x, w.T, implementation="sm90"), "sm90"),
        (jbs.overlap(lambda x, w: jbs.matmul(x, w.T)), "sm90"),
    ],
)
def test_xla_keeps_a_lone_row_by_a_transposed_weight(monkeypatch, function, implementation):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    (report,) = jbs.explain(function, abstract(1, 64), abstract(64, 64), target="sm90")
    assert report.implementation == implementation


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("function", "shape", "read"),
    [
        (jbs.matmul, (64, 24), "64x24"),
        (lambda x, w: jbs.matmul(x, w.T), (24, 64), "24x64"),
        (lambda x, w: jbs.matmul(x, w.T.T), (64, 24), "64x24"),
        (lambda x, w: jbs.einsum("mk,hsk->mhs", x, w), (3, 8, 64), "24x64"),
        (lambda x, w: jbs.einsum("mk,khs->mhs", x, w), (64, 3, 8), "64x24"),
        (lambda x, w: jax.jvp(lambda w: jbs.matmul(x, w.T), (w,), (w,))[0], (24, 64), "24x64"),
    ],
)
def test_the_kernel_reads_the_weight_as_it_lies(monkeypatch, function, shape, read):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    text = jax.jit(function).trace(abstract(2, 64), abstract(*shape)).lower(lowering_platforms=("cuda",)).as_text()
    (line,) = (line for line in text.splitlines() if "custom_call @jax_blockscale" in line)
    assert re.findall(r"tensor<1x(\d+x\d+)xbf16>", line)[0] == read
