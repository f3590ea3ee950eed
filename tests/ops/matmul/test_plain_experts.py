"""Tests the forward matmul, dgrad and wgrad of experts that are not quantized, on kernels and in XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.marks import on
from support.operands import host_normal, normal
from support.oracles import oracle
from support.oracles.moe_oracle import Layer
from support.plain_experts import PlainExperts

SIZES = [7, 70, 0, 1, 131, 64, 9]


@pytest.fixture(params=["cpu", "reference", on("sm90"), on("sm80")])
def options(request):
    """The options for each way to run plain experts. The CPU has no kernel for them, so it is not named."""
    with jax.default_device(jax.devices("cpu")[0] if request.param == "cpu" else jax.devices()[0]):
        yield {"implementation": None if request.param == "cpu" else request.param}


def jitted_passes(**options):
    return jax.jit(functools.partial(PlainExperts.passes, **options))


@pytest.mark.parametrize(
    ("k", "n"), [(200, 136), pytest.param(67, 131, marks=pytest.mark.slow), pytest.param(1, 1, marks=pytest.mark.slow)]
)
def test_any_sizes_share_one_compilation(rng, options, k, n):
    layer, passes = PlainExperts.random(rng, SIZES, k, n), jitted_passes(**options)
    layer.assert_gives(*passes(layer))
    layer = layer._replace(x=np.nan_to_num(layer.x), cotangent=np.nan_to_num(layer.cotangent))
    for sizes, offset in [
        ([0] * 7, 0),
        ([0, 0, 999, 5, 5, 5, 5], 0),
        ([3, -9, 100, 2, 2**31 - 1, 4, 4], -1),
        (SIZES, 4),
    ]:
        layer = layer._replace(sizes=np.array(sizes, np.int32), offset=np.int32(offset))
        layer.assert_gives(*passes(layer))


def test_one_experts_values_reach_no_other(rng, options):
    layer, passes = PlainExperts.random(rng, SIZES, 200, 136), jitted_passes(**options)
    clean, owners = passes(layer), oracle.experts_of_rows(SIZES, len(layer.x), len(layer.w), 1)
    for expert, value in [(0, np.nan), (2, np.inf), (3, np.nan)]:
        spoiled = jax.tree.map(np.copy, layer)
        spoiled.x[owners == expert] = spoiled.cotangent[owners == expert] = value
        spoiled.w[expert] = spoiled.bias[expert] = value
        others = *[owners != expert] * 2, *[np.arange(len(layer.w)) != expert] * 2
        for result, expected, is_other in zip(passes(spoiled), clean, others, strict=True):
            np.testing.assert_array_equal(oracle.values(result)[is_other], oracle.values(expected)[is_other])
            assert not np.isfinite(oracle.values(result)[~is_other]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "w_dtype"), [("bfloat16", "float32"), ("float16", "float16"), ("float32", "bfloat16")]
)
def test_wider_operands_are_not_rounded(rng, dtype, w_dtype):
    layer = PlainExperts.random(rng, SIZES, 40, 24, jnp.dtype(dtype), jnp.dtype(w_dtype))
    layer.assert_gives(*jitted_passes()(layer))


@pytest.mark.slow
def test_a_quantized_x(rng):
    x, w = normal(rng, 20, 64, format="nvfp4"), normal(rng, 3, 64, 8)
    oracle.RaggedProduct(x, w, [9, 0, 8]).assert_is(jbs.ragged_dot(x, w, [9, 0, 8]))


def test_xla_multiplies_each_row_at_most_twice(rng, on_cpu):
    """Each matmul is in a loop over windows of the mean group's size."""
    layer = PlainExperts.random(rng, [0, *[50] * 8, 0], 24, 40)._replace(bias=None)
    dots = [line for line in jitted_passes().lower(layer).as_text().splitlines() if "dot_general" in line]
    assert len(dots) == 3
    assert all("51x" in line and f"{len(layer.x)}x" not in line for line in dots)


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [("x", "cotangent"), ("w", "sizes", "cotangent")], ids=" ".join)
def test_vmap(rng, options, mapped):
    layers = [PlainExperts.random(rng, [0, *sizes, 0], 72, 40) for sizes in ([30, 0, 9], [1, 20, 18])]
    layers[1] = layers[0]._replace(**{name: getattr(layers[1], name) for name in mapped})
    stacked = layers[0]._replace(**{name: np.stack([getattr(each, name) for each in layers]) for name in mapped})
    axes = PlainExperts(*(0 if name in mapped else None for name in PlainExperts._fields))
    results = jax.jit(jax.vmap(functools.partial(PlainExperts.passes, **options), [axes]))(stacked)
    for index, layer in enumerate(layers):
        layer.assert_gives(*(np.asarray(result)[index] for result in results))


@pytest.mark.slow
def test_moe(rng, options):
    gate_up, down = (host_normal(rng, 5, *shape, dtype=jnp.bfloat16) / 4 for shape in [(96, 128), (64, 72)])
    layer = Layer.random(rng, dtype=jnp.bfloat16)._replace(gate_up=gate_up, down=down)
    layer.assert_gives(layer.run(**options))


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "k", "n"), [([1, 2, 1], 0, 4), ([1, 2, 1], 4, 0), ([1, 1], 4, 4)])
def test_empty_operands(rng, sizes, k, n):
    layer = PlainExperts.random(rng, sizes, k, n)
    layer.assert_gives(*jitted_passes()(layer))
