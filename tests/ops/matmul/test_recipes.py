"""Tests training recipes: fprop, dgrad and wgrad against float64, on the operands that the recipe defines."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import abstract
from support.oracles import oracle

KEY = jax.random.key(0)
NAMES = ["mxfp8", "fp8", "nvfp4", "mxfp4"]
HADAMARD_SIGNS = 0x5B4F8C2D  # a training run can be repeated only while these stay the same


def uneven_normal(rng, *shape, dtype=jnp.bfloat16):
    """Returns values whose rows and columns differ in magnitude, so that blocks along the wrong axis would show."""
    sizes = 2.0 ** rng.integers(-2, 3, (*shape[:-1], 1)) * 2.0 ** rng.integers(-2, 3, shape[-1])
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def without_stochastic_rounding(name):
    return dataclasses.replace(jbs.Recipe.named(name), stochastic_gradients=False)


def quantized_rows(x, format):
    return jbs.quantize(x, format, tensor_scale="row" if format == "nvfp4" else None)


def quantized_weight(w, recipe):
    """Returns `w` as the recipe rounds it, blocked along its first axis."""
    if not recipe.square_weight_blocks:
        return jbs.quantize(w, recipe.weights, axis=0)
    w = oracle.values(w)
    scale, values = np.float32(np.abs(w).max() / (6 * 448)), np.zeros_like(w)
    for k, n in np.ndindex(-(-len(w) // 16), -(-w.shape[1] // 16)):
        at = np.s_[16 * k : 16 * k + 16, 16 * n : 16 * n + 16]
        size = scale * oracle.round_to_grid(np.abs(w[at]).max() / 6 / scale, oracle.FORMATS["mxfp8_e4m3"].grid)
        values[at] = size * oracle.round_to_grid(w[at] / size, oracle.FORMATS["nvfp4"].grid)
    return values


def hadamard_along_m(x, recipe, divides=False):
    """Applies the recipe's Hadamard transform, if any. One of wgrad's two operands `divides` by its size."""
    if not recipe.hadamard:
        return x
    size = oracle.FORMATS[recipe.gradients].block
    x = np.pad(oracle.values(x), [(0, -len(x) % size), (0, 0)]).reshape(-1, size, x.shape[1])
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * int(np.log2(size)))
    matrix = hadamard * [1 - 2 * (HADAMARD_SIGNS >> column & 1) for column in range(size)]
    return (matrix @ x / (size if divides else 1)).reshape(-1, x.shape[2]).astype(np.float32)


def three_passes(function, x, w, cotangent):
    """Returns the results of fprop, dgrad and wgrad."""
    y, pull_back = jax.vjp(function, x, w)
    return (y, *pull_back(cotangent))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("name", NAMES)
def test_fprop_dgrad_and_wgrad(rng, implementation, name):
    recipe, x, w, cotangent = (
        without_stochastic_rounding(name),
        uneven_normal(rng, 3, 47, 160),
        uneven_normal(rng, 160, 136),
        uneven_normal(rng, 3, 47, 136),
    )
    layer = functools.partial(jbs.matmul, recipe=recipe, implementation=implementation)
    y, dx, dw = jax.jit(functools.partial(three_passes, layer))(x, w, cotangent)

    check = functools.partial(oracle.assert_product, is_tight=False)
    check(y, quantized_rows(x, recipe.activations), quantized_weight(w, recipe))
    check(dx, quantized_rows(cotangent, recipe.gradients), quantized_weight(w.T, recipe))
    x, cotangent = (
        hadamard_along_m(x.reshape(141, -1), recipe),
        hadamard_along_m(cotangent.reshape(141, -1), recipe, divides=True),
    )
    check(dw, quantized_rows(x.T, recipe.activations), quantized_rows(cotangent.T, recipe.gradients).mT)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("name", ["mxfp8", pytest.param("fp8", marks=pytest.mark.thorough), "mxfp4"])
def test_the_blocks_of_a_ragged_wgrad_restart_at_each_group(rng, implementation, name):
    recipe, sizes = without_stochastic_rounding(name), [5, 131, 0, 40]
    x, w, cotangent = uneven_normal(rng, 180, 72), uneven_normal(rng, 3, 72, 40), uneven_normal(rng, 180, 40)
    x[176:] = cotangent[176:] = np.nan
    options = {"group_offset": 1, "recipe": recipe, "implementation": implementation}
    y, dx, dw = jax.jit(functools.partial(three_passes, lambda *x: jbs.ragged_dot(*x, sizes, **options)))(
        x, w, cotangent
    )

    for result, rows, matrices in ((y, x, w), (dx, cotangent, w.mT)):
        operands = quantized_rows(rows, recipe.activations), jbs.quantize(matrices, recipe.weights, axis=1)
        oracle.RaggedProduct(*operands, sizes, offset=1, is_tight=False).assert_is(result)
    assert not dw[1].any()
    for expert, rows in ((0, slice(5, 136)), (2, slice(136, 176))):
        left, right = hadamard_along_m(x[rows], recipe), hadamard_along_m(cotangent[rows], recipe, divides=True)
        operands = quantized_rows(left.T, recipe.activations), quantized_rows(right.T, recipe.gradients).mT
        oracle.assert_product(dw[expert], *operands, is_tight=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "fp8_row"])
def test_one_experts_values_do_not_reach_anothers_gradient(rng, implementation, name):
    recipe = without_stochastic_rounding(name) if name in NAMES else jbs.Recipe(name, name, name)
    sizes = [100, 60, 130]
    x, w, cotangent = (uneven_normal(rng, *shape, dtype=np.float32) for shape in ((290, 40), (3, 40, 24), (290, 24)))
    layer = functools.partial(jbs.ragged_dot, group_sizes=sizes, recipe=recipe, implementation=implementation)
    run, others = jax.jit(functools.partial(three_passes, layer)), np.r_[:100, 160:290]
    for factor in 1e9, 1e-9, np.nan, np.inf:
        sized = np.where(np.isin(np.arange(290), others), 1, factor).astype(x.dtype)[:, None]
        y, dx, dw = map(np.asarray, run(x * sized, w, cotangent * sized))
        assert np.isfinite(y[others]).all()
        assert np.isfinite(dx[others]).all()
        assert np.isfinite(dw[1]).all() if np.isfinite(factor) else np.isnan(dw[1]).all()
        for expert, rows in (0, slice(100)), (2, slice(160, 290)):
            left, right = hadamard_along_m(x[rows], recipe), hadamard_along_m(cotangent[rows], recipe, divides=True)
            operands = quantized_rows(left.T, recipe.activations), quantized_rows(right.T, recipe.gradients).mT
            oracle.assert_product(dw[expert], *operands, is_tight=False)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_stochastic_gradients_are_unbiased_and_follow_the_key(rng, name):
    recipe = dataclasses.replace(jbs.Recipe.named(name), activations="mxfp8")
    x, w, cotangent = (uneven_normal(rng, *shape, dtype=np.float32) for shape in ((32, 16), (16, 32), (32, 32)))

    def gradients(key):
        return three_passes(functools.partial(jbs.matmul, recipe=recipe, key=key), x, w, cotangent)[1:]

    keys = jax.random.split(KEY, 400)
    draws = jax.jit(jax.vmap(gradients))(keys)
    left, right = (
        quantized_rows(hadamard_along_m(x, recipe).T, "mxfp8"),
        hadamard_along_m(cotangent, recipe, divides=True),
    )
    means = cotangent @ oracle.values(quantized_weight(w.T, recipe)), oracle.values(left) @ right
    for draw, mean in zip(map(np.asarray, draws), means, strict=True):
        assert (draw[0] != draw[1]).mean() > 0.5
        # NVFP4's nearest scale may clip a block's largest value by a sixteenth.
        clipping = (np.abs(mean).mean() + np.abs(mean)) / 16 if name == "nvfp4" else 0
        assert (np.abs(draw.mean(0) - mean) < 5 * draw.std(0) / 20 + clipping).all()


def test_the_gradient_of_a_map_over_keys_alone():
    def total(x, w):
        return jax.vmap(lambda key: jbs.matmul(x, w, recipe="mxfp4", key=key))(jax.random.split(KEY, 3)).sum()

    dx, dw = jax.jit(jax.grad(total, (0, 1)))(jnp.ones((32, 32)), jnp.ones((32, 32)))
    np.testing.assert_array_equal(dx, np.full((32, 32), 96))
    np.testing.assert_allclose(dw.mean(), 96, rtol=0.1)


def test_bias_epilogue_and_forward_mode_pass_straight_through(rng):
    x, w, bias = (uneven_normal(rng, *shape, dtype=np.float32) / 8 for shape in ((4, 32), (32, 8), (8,)))

    def layer(x, w, bias):
        return jbs.matmul(x, w, bias=bias, epilogue=jnp.sin, recipe="mxfp8", precision="highest")

    y, tangent = jax.jit(lambda *x: jax.jvp(layer, x, x))(x, w, bias)
    exact = oracle.Product(jbs.quantize(x, "mxfp8"), jbs.quantize(w, "mxfp8", axis=0), bias).exact
    np.testing.assert_allclose(y, np.sin(exact), atol=1e-3)
    np.testing.assert_allclose(tangent, np.cos(exact) * (2 * oracle.values(x) @ w + bias[None]), atol=1e-3)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_zero_and_tiny_blocks_have_finite_gradients(name):
    x = jnp.ones((3, 32)) * jnp.array([[0.0], [1e-38], [1.0]])
    w = jnp.stack([jnp.ones((32, 32)), jnp.zeros((32, 32))])
    layer = functools.partial(jbs.matmul, recipe=name, key=KEY)
    y, dx, dw = map(np.asarray, jax.jit(functools.partial(three_passes, layer))(x, w, np.stack([x, x])))
    assert all(np.isfinite(result).all() for result in (y, dx, dw))
    assert not any(zeros.any() for zeros in (y[1], y[0, 0], dx[0]))


@pytest.mark.parametrize(("m", "k"), [(0, 32), (4, 0)])
def test_an_empty_layer_has_zero_gradients(implementation, m, k):
    layer = functools.partial(jbs.matmul, recipe="mxfp8", implementation=implementation)
    results = jax.jit(functools.partial(three_passes, layer))(jnp.ones((m, k)), jnp.ones((k, 8)), jnp.ones((m, 8)))
    for result, shape in zip(results, [(m, 8), (m, k), (k, 8)], strict=True):
        np.testing.assert_array_equal(result, np.zeros(shape, np.float32), strict=True)


def test_moe_trains_under_scan_and_checkpoint(rng):
    x, ids, weights = (
        uneven_normal(rng, 40, 32, dtype=np.float32),
        rng.integers(0, 3, (40, 2)),
        np.full((40, 2), 0.5, "f4"),
    )
    stacks = [rng.standard_normal((2, 3, 32, n), np.float32) / 32 for n in (64, 32)]

    def gradients(**options):
        def layer(x, pair):
            return x + jbs.moe(x, *pair, ids, weights, **options), None

        return jax.jit(jax.grad(lambda w: (jax.lax.scan(jax.checkpoint(layer), x, w)[0] ** 2).sum()))(stacks)

    for got, unquantized in zip(gradients(recipe="mxfp8"), gradients(), strict=True):
        assert 0.01 < np.linalg.norm(got - unquantized) / np.linalg.norm(unquantized) < 0.15


@pytest.mark.parametrize(
    ("lhs", "rhs", "numbers"),
    [
        ((2, 3, 40), (40, 2, 4), (((2,), (0,)), ((), ()))),
        ((4, 5, 2, 8), (8, 3, 2, 4), (((0, 3), (3, 0)), ((2,), (2,)))),
        ((32,), (32,), (((0,), (0,)), ((), ()))),
        ((3,), (2,), (((), ()), ((), ()))),
    ],
    ids=["DenseGeneral", "batched", "vectors", "outer"],
)
def test_dot_general_takes_any_dimension_numbers(rng, lhs, rhs, numbers):
    """E4M3 holds small integers exactly."""
    x, w = (rng.integers(-8, 9, shape).astype(np.float32) for shape in (lhs, rhs))
    theirs = functools.partial(jax.lax.dot_general, dimension_numbers=numbers)
    cotangent = rng.integers(-8, 9, jax.eval_shape(theirs, x, w).shape).astype(np.float32)
    ours = functools.partial(jbs.make_dot_general("mxfp8"), dimension_numbers=numbers)
    got, expected = (jax.jit(functools.partial(three_passes, dot))(x, w, cotangent) for dot in (ours, theirs))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, expected)


def test_dot_general_quantizes(rng):
    x, w = uneven_normal(rng, 64, 5), uneven_normal(rng, 7, 64)
    y = jbs.make_dot_general("mxfp4", key=KEY)(x, w, (((0,), (1,)), ((), ())), None, jnp.float32)
    assert y.dtype == jnp.float32
    oracle.assert_product(y, jbs.quantize(x.T, "mxfp4"), jbs.quantize(w, "mxfp4").mT, is_tight=False)


@pytest.mark.slow
@pytest.mark.nvrtc
def test_ragged_fprop_dgrad_and_wgrad_have_hopper_kernels():
    x, w = abstract(512, 256), abstract(2, 256, 256)

    def step(x, w):
        return three_passes(lambda *x: jbs.ragged_dot(*x, [200, 312], recipe="fp8"), x, w, x)

    reports = jbs.explain(step, x, w, target="sm90")
    assert {report.implementation for report in reports} == {"sm90"}
    matmuls = [report for report in reports if report.op.endswith("dot")]
    assert sorted(report.op for report in matmuls) == ["ragged_dot", "ragged_dot", "segmented_dot"]
    assert {report.config["tensor_cores"] for report in matmuls} == {"fp8"}


X = np.ones((32, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jbs.matmul(X, X, recipe="nvfp4"), ValueError, "pass a key"),
        (lambda: jbs.make_dot_general("mxfp4"), ValueError, "pass a key"),
        (lambda: jbs.matmul(X, X, recipe="nvfp4", key=0), TypeError, "jax.random.key"),
        (lambda: jbs.matmul(X, X, key=KEY), ValueError, "recipe is None"),
        (lambda: jbs.matmul(X, X, recipe="int8"), ValueError, "mxfp8, fp8, nvfp4, mxfp4"),
        (lambda: jbs.matmul(X, X, recipe="fp8", input_format="mxfp8"), ValueError, "leave input_format out"),
        (lambda: jbs.matmul(X, jbs.quantize(X, "mxfp4", axis=0), recipe="fp8"), TypeError, "w is mxfp4"),
        (lambda: jbs.Recipe("mxfp8", "mxfp9", "mxfp8"), ValueError, "weights='mxfp9'"),
        (lambda: jbs.Recipe("mxfp8", "nvfp4", "mxfp8", scale_rule="floor"), ValueError, "weights' format"),
        (lambda: jbs.Recipe("mxfp8", "mxfp8", "mxfp8", square_weight_blocks=True), ValueError, "for nvfp4"),
        (lambda: jbs.Recipe("mxfp8", "mxfp8", "mxfp8", hadamard=16), TypeError, "True or False"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
