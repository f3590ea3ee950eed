"""Under `overlap`, an RMS norm between two matmuls runs in their epilogues, and gives what a prologue would."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.fusion.evaluate import evaluate
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul.split_norms import split_norms
from jax_blockscale.ops.overlap.region import Region
from jax_blockscale.ops.overlap.schedule import Schedule
from support import prologues
from support.cases import covering_cases
from support.operands import abstract, abstract_weight, normal
from support.oracles import oracle
from support.prologues import rms_norm

BF16, F32 = "bfloat16", "float32"
MESH = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))


def gain_first(xp, h, gain):
    return h * ((xp.sum(xp.square(h), axis=-1, keepdims=True) / h.shape[-1] + 1e-6) ** -0.5 * (1 + gain))


def all_divided(xp, h, gain):
    return (h / (2 + gain * gain)) / (xp.sqrt(xp.sum(h**2, axis=-1, keepdims=True)) / 3)


def of_a_product(xp, h, gain):
    return rms_norm(xp, h * gain, 2.0)


def less_a_mean_of_zero(xp, h, gain):
    return (h - 0.0) / xp.sqrt(xp.mean(h * h, axis=-1, keepdims=True)) * gain


def less_a_constant(xp, h, gain):
    return (h - 1.0) / xp.sqrt(xp.mean(h * h, axis=-1, keepdims=True)) * gain


def by_the_largest(xp, h, gain):
    return h / xp.max(h * h, axis=-1, keepdims=True) * gain


def shifted(xp, h, gain):
    return rms_norm(xp, h, gain) + 0.5


def of_other_values(xp, h, gain):
    return h / xp.sum(xp.square(h * gain), axis=-1, keepdims=True)


NORMS = rms_norm, gain_first, all_divided, of_a_product, less_a_mean_of_zero


class Layer:
    """A `Layer` is `h = residual + x @ first`, and then two products of its norm. The second of them has a bias."""

    def __init__(self, rng, rows, width, format=None, dtype=F32, n=200, target=None):
        def weight(k, n):
            w = normal(rng, k, n)
            return w if format is None else jbs.prepare(jbs.quantize(w, format, axis=0), target=target)

        # Each row has a magnitude of its own, so that no row's factor will do for another.
        size = 10.0 ** rng.integers(-8, 9, (*rows, 1))
        x, residual = (jnp.asarray(rng.standard_normal((*rows, k)) * size, t) for k, t in ((512, BF16), (width, dtype)))
        self.arguments = x, residual, normal(rng, width), normal(rng, n), weight(512, width), weight(width, n)

    def function(self, norm, adds_in_epilogue=True, x_dtype=BF16, **options):
        def run(x, residual, gain, bias, first, second):
            if adds_in_epilogue:
                h = jbs.matmul(x, first, epilogue=lambda y: residual + y, out_dtype=residual.dtype, **options)
            else:
                h = residual + jbs.matmul(x, first, **options)
            normed = prologues.in_jax(norm, gain.astype(F32), x_dtype)(h)
            product = functools.partial(jbs.matmul, normed, second, out_dtype=F32, **options)
            return h, product(), product(bias=bias, epilogue=jnp.negative)

        return run

    def check(self, norm, h, plain, biased):
        x, residual, gain, bias, first, second = self.arguments
        expected_h = oracle.Product(x, first, residual)
        expected_h.bound += 2.0**-8 * np.abs(expected_h.exact - oracle.values(residual))  # where y is rounded first
        expected_h.assert_is(h)
        expected = prologues.product(norm, h, gain, BF16, second)
        expected.assert_is(plain)
        expected.exact += oracle.values(bias)
        expected.assert_is(-biased)


def rewritten(function, arguments):
    region = Region(jax.make_jaxpr(function)(*arguments), any_rows=False)
    split_norms(region, Schedule(region, Site("cuda", target="sm90")))
    return region


def is_split(function, arguments):
    programs = (each.params.get("program") for each in rewritten(function, arguments).equations)
    return any("next norm" in program.names for program in programs if program)


def in_jax(region, leaves):
    """Returns a region's results, with each matmul's program run in plain JAX on a float64 product."""
    arrays = dict(zip(region.inputs, leaves, strict=True)) | region.constants

    def array(value):
        if value not in arrays:
            equation = value.producer
            inputs = [*map(array, equation.inputs)]
            if equation.name == "jbs_matmul":
                operands, _, *others = equation.params["tree"].unflatten(inputs)
                assert operands.bias is None
                y = jnp.asarray(oracle.Product(operands.x, operands.w).exact, F32)
                run = jax.jit(functools.partial(evaluate, equation.params["program"], shape=y.shape))
                results = run(y, others)
            else:
                results = equation.bind(inputs)
            arrays.update((each, x.reshape(each.shape)) for each, x in zip(equation.outputs, results, strict=True))
        return arrays[value]

    return [*map(array, region.results)]


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("norm", "rows", "dtype", "adds_in_epilogue"), covering_cases(NORMS, [(2,), (3, 1), (2, 5)], [F32, BF16], [1, 0])
)
def test_the_programs_give_the_products(rng, norm, rows, dtype, adds_in_epilogue):
    layer = Layer(rng, rows, 136, dtype=dtype)
    region = rewritten(layer.function(norm, adds_in_epilogue), layer.arguments)
    layer.check(norm, *in_jax(region, layer.arguments))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("rows", "width", "format", "split_k", "norm"),
    [
        *(
            (*case, NORMS[index % len(NORMS)])
            for index, case in enumerate(
                covering_cases(
                    [(2,), (3,), (5, 1), (16,), (3, 11), (64,)], [136, 4096, 9000], ["mxfp4", "fp8_128x128"], [None, 3]
                )
            )
        ),
        *((rows, 1024, format, None, rms_norm) for rows in ((2,), (13,)) for format in (None, "nvfp4")),
    ],
)
def test_the_kernels_give_the_products(rng, rows, width, format, split_k, norm):
    layer = Layer(rng, rows, width, format)
    function = layer.function(norm, adds_in_epilogue=width != 136, split_k=split_k)
    assert is_split(function, layer.arguments)
    run = jax.jit(jbs.overlap(function))
    layer.check(norm, *(results := run(*layer.arguments)))
    jax.tree.map(np.testing.assert_array_equal, run(*layer.arguments), results)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("rows", "width", "n"), [(16, 64, 70000), (40, 32768, 64), (40, 64, 70000)])
def test_a_cta_with_several_tiles(rng, rows, width, n):
    layer = Layer(rng, (rows,), width, "mxfp4", n=n)
    layer.check(rms_norm, *jax.jit(jbs.overlap(layer.function(rms_norm)))(*layer.arguments))


@pytest.mark.nvrtc
@pytest.mark.parametrize(("rows", "format"), [(2, "mxfp4"), (64, "fp8_128x128")])
def test_the_norm_has_no_kernel(monkeypatch, rng, rows, format):
    sources, cubin = [], compiler.cubin
    monkeypatch.setattr(compiler, "cubin", lambda source, *rest: sources.append(source) or cubin(source, *rest))
    layer = Layer(rng, (rows,), 128, format, target="sm90")
    first, *others = jbs.explain(jbs.overlap(layer.function(rms_norm)), *layer.arguments, target="sm90")
    assert first.fused == ("add", "next norm")
    assert [{"reduce_sum", "sqrt"} <= {*each.fused} for each in others] == [True, True]
    assert [each.config["call"] for each in (first, *others)] == [0, 0, 0]
    assert len(sources) == 3
    assert not any("1e-05" in source for source in sources)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("norm", "rows", "options"),
    [
        *((norm, 2, {}) for norm in (prologues.layer_norm, prologues.after_a_roll)),
        *((norm, 2, {}) for norm in (by_the_largest, less_a_constant, shifted, of_other_values)),
        (rms_norm, 1, {}),
        (rms_norm, 65, {}),
        (rms_norm, 2, {"x_dtype": "float16"}),  # which could overflow before the row's factor
        (rms_norm, 2, {"input_format": "mxfp8"}),
        (rms_norm, 2, {"implementation": "sm80"}),
    ],
)
def test_other_prologues_are_left_whole(rng, norm, rows, options):
    layer = Layer(rng, (rows,), 128, "mxfp4")
    assert not is_split(layer.function(norm, **options), layer.arguments)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("after", "splits"),
    [
        (lambda product, norm, h: product(norm(h, jnp.cumsum(jnp.ones(64)))), True),
        (lambda product, norm, h: product(norm(h, h[0])), False),
        (lambda product, norm, h: product(norm(h, product(jnp.ones(64, BF16)))), False),
        (lambda product, norm, h: (product(x := norm(h, jnp.ones(64))), x), False),
        (lambda product, norm, h: product(norm(h.reshape(4, 32), jnp.ones(32)).reshape(2, 64)), False),
    ],
    ids=["a later gain", "a gain from h", "a gain from a later product", "another reader", "other rows"],
)
def test_the_first_matmul_must_have_all_that_the_norm_needs(after, splits):
    def function(x, w):
        product = functools.partial(jbs.matmul, w=w)
        return after(product, lambda h, gain: prologues.in_jax(rms_norm, gain, BF16)(h), product(x))

    assert is_split(function, (jnp.ones((2, 64), BF16), jnp.ones((64, 64), BF16))) == splits


def _in_flax(x, w):
    norm = linen.RMSNorm(dtype=BF16)
    return norm.apply({"params": {"scale": jnp.ones(64)}}, x + x @ w) @ w


def _with_two_casts(x, w):
    h = (x @ w).astype(F32)
    return (jnp.full((1, 64), 2, BF16) * (h * jax.lax.rsqrt((h**2).mean(-1, keepdims=True))).astype(BF16)) @ w


def _by_hand(x, w):
    return jbs.matmul(jbs.matmul(x, w), w, prologue=prologues.in_jax(rms_norm, jnp.ones(64), BF16))


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    "function",
    [
        jbs.intercept(_in_flax),
        jbs.intercept(_with_two_casts),
        jax.vmap(jbs.overlap(_by_hand), (0, None)),
        jbs.overlap(lambda x, w: jax.lax.scan(lambda x, _: (_by_hand(x, w), None), x, length=3)),
        jax.shard_map(jbs.overlap(_by_hand), mesh=MESH, in_specs=(P("x"), P()), out_specs=P("x")),
    ],
    ids=["flax", "two casts", "vmap", "scan", "shard_map"],
)
def test_a_norm_is_split_in_users_code(monkeypatch, function):
    sources = []
    monkeypatch.setattr(compiler, "cubin", lambda source, _: sources.append(source) or b"")
    w = abstract_weight("mxfp4", 64, 64, target="sm90")
    jax.jit(function).trace(abstract(8, 64), w).lower(lowering_platforms=("cuda",))
    assert [re.findall(r"Summing(Writer|Reader)", source)[:1] for source in sources] == [["Writer"], ["Reader"]]
