"""Checks the kernels for plain experts: that they compile without spills and are chosen, and what they compute."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import backend as cuda_backend
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm80.matmul.candidates import candidates as sm80_candidates
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm90.matmul.candidates import candidates as sm90_candidates
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul import ragged_dot
from jax_blockscale.ops.matmul.lowering import lower_matmul
from jax_blockscale.ops.matmul.operands_k_grouped import KGroupedOperands
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from support.generators import epilogue_cases
from support.generators.epilogue_cases import assert_close, eighths
from support.gpu import kernel_variants
from support.gpu.cards import CARDS, RTX_3090
from support.marks import NEEDS, on
from support.operands import abstract
from support.oracles import oracle
from support.plain_experts import PlainExperts

# Both end inside a tile, and wrap every pipeline.
K, N = 840, 584
# These give every `tile_m`, groups of several tiles, and rows before and after the local groups.
SIZES = np.array([70, 1, 0, 8, 9, *range(31, 257, 16), 0, 0, 257, 64, 600, 3, 90], np.int32)
PRODUCTS = ("forward", "dgrad", "wgrad")
# The compile test takes these kernels with these marks. The others are thorough.
COMPILED = {
    "sm90-forward-32x128-split1": (),
    "sm90-wgrad-256x128-split1": (),
    "sm90-dgrad-256x128-split1": pytest.mark.slow,
    "sm80-dgrad-16x64-split1": (),
    "sm80-wgrad-128x128-split1": pytest.mark.slow,
}


def configs(backend, product, card=RTX_3090):
    """Returns a product's configs by name: each that does not split K between CTAs, and some that do."""
    problem = kernel_variants.problem("bfloat16", "mxfp4", 4096, 4096, 4096)
    problem = dataclasses.replace(problem, w_type=problem.x_type)
    problem = kernel_variants.k_grouped(problem) if product == "wgrad" else kernel_variants.m_grouped(problem, 4)
    every = sm90_candidates(problem, Sm90.nominal_gpu) if backend == "sm90" else sm80_candidates(problem, card)
    return {f"{each.block_m}x{each.block_n}-split{each.split_k}": each for each in every if each.split_k in (1, 3)}


def multiply(product, config, layer, epilogue=None, out_dtype=jnp.bfloat16, out_format=None):
    """Runs one of a layer's matmuls on the kernel of `config`."""
    backend = kernel_variants.backend_of(config)
    options = MatmulOptions(None, backend, config)
    if product == "wgrad":
        operands = KGroupedOperands(layer.x.T, layer.cotangent, None, options, jnp.cumsum(layer.sizes)[:-1])
        return lower_matmul(operands, (), Program.cast(np.dtype(out_dtype)), Site("cuda", target=backend))[0]
    operands = MGroupedOperands(layer.x, layer.w, layer.bias, options, layer.sizes, layer.offset)
    if product == "dgrad":
        operands = dataclasses.replace(operands, x=layer.cotangent, bias=None).with_transposed_w()
    return ragged_dot.multiply(operands, epilogue, OutputSpec.checked(np.dtype(out_dtype), None, out_format, None))


def kernels(marks, products=PRODUCTS):
    """Returns a mark that runs a test on every kernel, each with its `marks(backend, the case's name)`."""
    cases = [(b, product, shape) for b in ("sm90", "sm80") for product in products for shape in configs(b, product)]
    params = [pytest.param(*case, marks=marks(case[0], "-".join(case))) for case in cases]
    return pytest.mark.parametrize(("backend", "product", "shape"), params)


def abstract_layer(m, experts, k, n, dtype=jnp.bfloat16, w_dtype=jnp.bfloat16):
    x, cotangent = (abstract(m, width, dtype=dtype) for width in (k, n))
    sizes, offset = abstract(experts, dtype=jnp.int32), abstract(dtype=jnp.int32)
    return PlainExperts(x, abstract(experts, k, n, dtype=w_dtype), abstract(experts, n), cotangent, sizes, offset)


@pytest.mark.nvrtc
@kernels(lambda _, name: COMPILED.get(name, () if kernel_variants.EVERY_KERNEL else pytest.mark.thorough))
def test_no_spills(monkeypatch, backend, product, shape):
    cards = CARDS if kernel_variants.EVERY_KERNEL else [RTX_3090]
    for card in cards if backend == "sm80" else [Sm90.nominal_gpu]:
        monkeypatch.setattr(cuda_backend, "local_gpu", lambda card=card: card)
        own = configs(backend, product, card)
        config = own.get(shape) or own[shape.replace("128x", "64x")]  # some cards have no taller tile
        run = functools.partial(multiply, product, config, epilogue=jbs.swiglu if product == "forward" else None)
        assert kernel_variants.build(backend, run, abstract_layer(4096, 4, 4096, 4096))[1] == 0, card


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "dtype", "w_dtype", "precision", "reasons"),
    [
        ("sm90", "bfloat16", "bfloat16", "highest", [None] * 4),
        ("sm80", "float32", "float32", "BF16_BF16_F32", [None] * 4),
        ("sm90", "bfloat16", "float32", None, ["would round float32", None, None, "would round float32"]),
        ("sm90", "float16", "bfloat16", None, ["would round float16"] * 4),
        ("cpu", "bfloat16", "bfloat16", None, ["cpu has no kernel for plain experts"] * 4),
    ],
)
def test_explain_lists_the_kernels_or_says_why_not(monkeypatch, target, dtype, w_dtype, precision, reasons):
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    passes = functools.partial(PlainExperts.passes, precision=precision)
    reports = jbs.explain(passes, abstract_layer(300, 4, 70, 90, dtype, w_dtype), target=target)
    assert [report.op for report in reports] == ["ragged_dot", "segmented_dot", "segmented_dot", "ragged_dot"]
    for report, reason in zip(reports, reasons, strict=True):
        assert reason in report.config["reason"] if reason else report.implementation == target


@functools.cache
def case():
    layer = PlainExperts.random(np.random.default_rng(0), SIZES, K, N)
    return layer, {"forward": layer.forward().assert_is, "dgrad": layer.dgrad().assert_is, "wgrad": layer.assert_wgrad}


@kernels(lambda backend, _: NEEDS[backend])
def test_every_kernel(backend, product, shape):
    (layer, checks), config = case(), configs(backend, product)[shape]
    run = jax.jit(functools.partial(multiply, product, config))
    checks[product](result := run(layer))
    for _ in range(20):
        np.testing.assert_array_equal(np.asarray(run(layer)).view(np.uint16), np.asarray(result).view(np.uint16))


@kernels(lambda backend, _: NEEDS[backend], ["forward"])
def test_every_reader_and_writer(rng, backend, product, shape):
    rows, experts = int(SIZES.sum()) + 5, len(SIZES) - 2
    x, w, _ = epilogue_cases.operands(rng, (rows, 128), (experts, 128, 336))
    layer = PlainExperts(x, jbs.dequantize(w, jnp.bfloat16), None, None, SIZES, np.int32(1))
    residual, by_row = eighths(rng, rows, 336, dtype=jnp.bfloat16), eighths(rng, rows, 1)
    y = layer.forward().exact * oracle.values(by_row) + oracle.values(residual)
    y[oracle.experts_of_rows(SIZES, rows, experts, 1) < 0] = 0

    def epilogue(y):
        y = y * by_row + residual
        return y[:, ::2] + y[:, 1::2], y.mT

    run = functools.partial(multiply, product, configs(backend, product)[shape], layer, out_dtype=jnp.float32)
    assert_close(run(epilogue), (y[:, ::2] + y[:, 1::2], y.T))
    quantized = run(lambda y: y * by_row + residual, out_format="mxfp8")
    oracle.assert_same_bytes(quantized, jbs.quantize(y.astype(np.float32), "mxfp8"))


@pytest.mark.parametrize("backend", [on("sm90"), on("sm80")])
def test_no_operand_is_copied(backend):
    passes = jax.jit(functools.partial(PlainExperts.passes, implementation=backend))
    compiled = passes.lower(abstract_layer(2048, 4, 1000, 1032)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20
