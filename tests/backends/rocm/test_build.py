"""Compiles the gfx950 kernels for the card, and reads their machine code."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import native
from jax_blockscale.backends.rocm import compiler
from jax_blockscale.backends.rocm.matmul import config
from jax_blockscale.backends.rocm.matmul.operands import SCALED_FORMATS, OperandFormats
from jax_blockscale.formats import Format
from jax_blockscale.fusion.operations import ELEMENTWISE
from support.gpu import amd_tools
from support.gpu.kernel_variants import forced, forced_ragged
from support.operands import abstract, abstract_weight
from support.oracles import oracle

pytestmark = pytest.mark.gfx950(simulated=False)

FIELD_VALUES = {"mxfp8_e4m3": 0, "mxfp8_e5m2": 1, "mxfp6_e2m3": 2, "mxfp6_e3m2": 3, "mxfp4": 4}  # of CBSZ and BLGP


@pytest.fixture
def build(monkeypatch):
    """Gives a function that returns the disassembly of each of a function's kernels."""

    def build(function, *arguments):
        kernels = []
        monkeypatch.setattr(compiler, "unavailable", lambda: None)
        monkeypatch.setattr(compiler, "code_object", lambda text: kernels.append(amd_tools.checked(text)) or b"")
        assert {report.implementation for report in jbs.explain(function, *arguments, target="gfx950")} == {"gfx950"}
        return kernels

    return build


def name(value):
    return f"{value.block_m}x{value.block_n}" if isinstance(value, config.Config) else str(value)


SCALED = [
    (x, w, shape) for x in SCALED_FORMATS for w in SCALED_FORMATS for shape in config.shapes(OperandFormats(w, x))
]
DECODING = [
    (terms, w, shape)
    for w in map(Format, sorted(oracle.FORMATS.keys() - {"fp8_128x128", "fp8_row"}))  # those have fp8_1x128's source
    for terms in (1, 2)
    for shape in config.shapes(OperandFormats(w, terms=terms))
]


def mfmas(kernel):
    return set(re.findall(r"v_mfma\w+", kernel))


def assert_copies_stay_in_flight(kernel, shape):
    """Asserts that the mainloop's only wait for global memory is the pipeline's own."""
    before, loop, *_ = kernel.split("s_barrier")
    copies = len(re.findall("global_load_lds", before)) // (shape.stages - 1)
    assert copies > 0
    assert re.findall(r"vmcnt\((\d+)\)", before)[-1] == str(copies * (shape.stages - 2))
    assert "vmcnt" not in loop[: loop.rindex("v_mfma")]
    assert "vmcnt(0)" in loop


@pytest.mark.parametrize(("x_format", "format", "shape"), SCALED, ids=name)
def test_scaled_matmuls(build, x_format, format, shape):
    x, w = abstract(300, 512, format=x_format), abstract_weight(format, 512, 512)
    (kernel,) = build(functools.partial(forced, shape, backend="gfx950"), x, w)
    assert mfmas(kernel) == {f"v_mfma_scale_f32_{shape.mma}x{shape.mma}x{2048 // shape.mma}_f8f6f4"}
    assert_copies_stay_in_flight(kernel, shape)

    lines = re.findall(r"v_mfma.*", kernel)
    for field, expected in (("cbsz", format), ("blgp", x_format)):
        assert {int((re.findall(rf"{field}:(\d)", line) or [0])[0]) for line in lines} == {FIELD_VALUES[expected]}
    scale_bytes = {"op_sel_hi:[0,0,0]"} | ({"op_sel_hi:[1,1,0]"} if shape.mma == 32 else set())
    assert set(re.findall(r"op_sel\S+", "\n".join(lines))) == scale_bytes


@pytest.mark.parametrize(("terms", "format", "shape"), DECODING, ids=name)
def test_decoding_matmuls(build, terms, format, shape):
    x = abstract(300, 512, dtype=jnp.bfloat16 if terms == 1 else jnp.float32)
    (kernel,) = build(functools.partial(forced, shape, backend="gfx950"), x, abstract_weight(format, 512, 512))
    assert mfmas(kernel) == {f"v_mfma_f32_{shape.mma}x{shape.mma}x{512 // shape.mma}_bf16"}
    assert_copies_stay_in_flight(kernel, shape)


@pytest.mark.parametrize("split_k", [1, 4])
def test_a_ragged_matmul_with_a_long_epilogue_in_the_largest_tile(build, split_k):
    shape = dataclasses.replace(config.shapes(OperandFormats(Format.MXFP8, Format.MXFP8))[-1], split_k=split_k)

    def layer(x, w, sizes, bias, residual):
        def epilogue(y):
            return jbs.geglu(y + residual)

        return forced_ragged(shape, x, w, sizes, bias, epilogue, out_format="mxfp4", backend="gfx950")

    x, w = abstract(300, 512, format="mxfp8"), abstract_weight("mxfp8", 4, 512, 512)
    kernels = build(layer, x, w, abstract(4, dtype=jnp.int32), abstract(4, 512), abstract(300, 512))
    assert [bool(mfmas(kernel)) for kernel in kernels] == ([True] if split_k == 1 else [True, False])
    assert not any("atomic" in kernel for kernel in kernels)


ATTENTION_MFMAS = {
    "bfloat16": {"v_mfma_f32_16x16x32_bf16"},
    "float16": {"v_mfma_f32_16x16x32_f16"},
    "float32": {"v_mfma_f32_16x16x32_bf16"},
    "fp8": {"v_mfma_i32_16x16x64_i8", "v_mfma_f32_16x16x128_f8f6f4"},
}


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("queries", [1, 16, 300])
@pytest.mark.parametrize("kind", ATTENTION_MFMAS)
def test_attention(build, kind, queries, size):
    dtype, compute = ("bfloat16", "fp8") if kind == "fp8" else (kind, None)
    query, key = abstract(1, queries, 2, size, dtype=dtype), abstract(1, 300, 1, size, dtype=dtype)
    attend = functools.partial(jbs.dot_product_attention, is_causal=True, compute=compute)
    kernel, *recomputing = build(attend, query, key, key)
    assert mfmas(kernel) == ATTENTION_MFMAS[kind]
    assert [*map(mfmas, recomputing)] == [ATTENTION_MFMAS["bfloat16"]] * (kind == "fp8")
    assert all("vmcnt(0)" in part for part in kernel.split("s_barrier")[:-1])
    # On its way through LDS, P takes one more for its row max and one for each term.
    assert kernel.count("s_barrier") == (2 if queries == 300 else 5 if kind == "float32" else 4)


def test_the_portable_kernels(build):
    def layer(x, gate_up, down, ids, weights):
        return jbs.dequantize(jbs.quantize(jbs.moe(x, gate_up, down, ids, weights), "mxfp4", axis=0))

    w = abstract_weight("mxfp4", 4, 128, 256), abstract_weight("mxfp4", 4, 128, 128)
    kernels = build(layer, abstract(9, 128), *w, abstract(9, 2, dtype=jnp.int32), abstract(9, 2))
    names = [re.search(r"<jbs_([a-z]+)", kernel)[1] for kernel in kernels]
    assert names == ["dispatch", "ragged", "ragged", "combine", "quantize", "dequantize"]


def test_hiprtc_has_every_function_that_an_epilogue_can_call(build):
    functions = {name: each.function for name, each in ELEMENTWISE.items() if each.source == f"{name}f({{all}})"}
    assert len(functions) > 20

    def epilogue(y):
        terms = (function(*[y] * (1 + (name in ("pow", "atan2")))) for name, function in functions.items())
        return sum(terms) + jnp.round(y) % y

    assert len(build(functools.partial(jbs.apply_epilogue, epilogue), abstract(8, 1, dtype=jnp.float32))) == 1


def test_it_lowers_for_rocm(monkeypatch):
    monkeypatch.setattr(compiler, "unavailable", lambda: None)
    monkeypatch.setattr(compiler, "code_object", lambda _: b"code")
    traced = jax.jit(functools.partial(jbs.matmul, implementation="gfx950")).trace(
        abstract(3, 128), abstract_weight("mxfp4", 128, 8)
    )
    assert native.ROCM_LAUNCH in traced.lower(lowering_platforms=("rocm",)).as_text()
