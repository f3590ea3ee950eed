"""Tests derivatives without a recipe, against those of plain JAX in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.derivatives import NESTINGS, assert_agrees, gradients, mapped, plain_moe
from support.operands import host_normal, random_weight
from support.oracles import oracle


def plain_ragged_dot(x, w, sizes, bias, epilogue=lambda y: y, offset=0):
    experts = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right") - offset
    y = epilogue(jnp.einsum("mk,mkn->mn", x, w[experts]) + bias[experts])
    return jnp.where(((experts >= 0) & (experts < len(w)))[:, None], y, 0)


@pytest.fixture
def matmul(implementation):
    return functools.partial(jbs.matmul, precision="highest", implementation=implementation)


exact_matmul = functools.partial(jbs.matmul, precision="highest")


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", jnp.bfloat16), ("fp8_128x128", jnp.float32)])
def test_the_dgrad_flows_through_a_frozen_weight(rng, implementation, format, dtype):
    w = jbs.prepare(random_weight(rng, format, 150, 70), target=implementation)
    x, cotangent = host_normal(rng, 9, 150, dtype=dtype), host_normal(rng, 9, 70, dtype=dtype)
    _, pull_back = jax.vjp(lambda x: jbs.matmul(x, w, implementation=implementation), x)
    oracle.assert_product(*pull_back(jnp.asarray(cotangent)), cotangent, oracle.values(w).T)


def test_with_all_ones_the_dgrad_is_n():
    w = jbs.quantize(jnp.ones((64, 32)), "mxfp4", axis=0)
    np.testing.assert_array_equal(jax.grad(lambda x: (x @ w).sum())(jnp.ones((2, 64))), np.full((2, 64), 32))


def test_a_frozen_weight_is_kept_packed_for_the_backward_pass(rng):
    w = jbs.prepare(random_weight(rng, "nvfp4", 256, 512))

    def layer(x, down, up):
        return jbs.matmul(x, w, epilogue=lambda y: jbs.swiglu(y + x @ down @ up))

    _, pull_back = jax.eval_shape(
        functools.partial(jax.vjp, layer), *(host_normal(rng, *s) for s in [(2, 256), (256, 4), (4, 512)])
    )
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back)) < w.nbytes + 2**16


def test_a_quantized_array_is_a_constant(rng):
    w = random_weight(rng, "fp8_row", 32, 4)
    gradient = jax.grad(lambda w: jbs.matmul(jnp.ones((1, 32)), w, epilogue=jnp.tanh).sum(), allow_int=True)(w)
    assert not jax.tree.leaves(gradient)[1].any()


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 5, 40), (40, 6), (6,)),
        ((5, 40), (3, 40, 6), (3, 1, 1)),
        ((2, 1, 5, 8), (3, 8, 6), (5, 1)),
        ((8,), (8,), ()),
        ((0, 8), (8, 3), (3,)),
    ],
    ids=str,
)
def test_plain_operands_that_broadcast(rng, shapes):
    arrays = [host_normal(rng, *shape) for shape in shapes]
    assert_agrees(gradients(0, 1, 2), lambda x, w, b: jbs.matmul(x, w, bias=b), lambda x, w, b: x @ w + b, *arrays)


def test_through_an_epilogue_and_what_it_closes_over(rng, matmul):
    def epilogue(alpha, gain, residual, y):
        z = jbs.swiglu(alpha * y, limit=3.0) * gain[None] + residual + jnp.arange(8, dtype=y.dtype)[None]
        return z.mT, jax.nn.softmax(z / 8), y * jax.lax.stop_gradient(y)

    def ours(x, w, bias, *closed):
        return matmul(x, w, bias=bias, epilogue=functools.partial(epilogue, *closed))

    w = jbs.quantize(host_normal(rng, 40, 16) / 4, "mxfp6", axis=0)
    arrays = (
        host_normal(rng, 5, 40),
        w,
        host_normal(rng, 16),
        np.float32(0.5),
        host_normal(rng, 8),
        host_normal(rng, 5, 8),
    )
    assert_agrees(gradients(0, 2, 3, 4, 5), ours, lambda x, w, b, *closed: epilogue(*closed, x @ w + b), *arrays)


def test_an_epilogue_keeps_its_custom_rules_and_its_integers():
    reversed_gradient = jax.custom_vjp(lambda y: y)
    reversed_gradient.defvjp(lambda y: (y, None), lambda _, cotangent: (-cotangent,))

    def total(y):
        values, signs = jbs.apply_epilogue(lambda y: (jax.nn.relu(y) + 4 * reversed_gradient(y), y > 0), y)
        return (values * ~signs).sum()

    np.testing.assert_array_equal(jax.grad(total)(jnp.array([-1.0, 0.0, 1.0])), [-4, -4, 0])


def test_quantizing_x_passes_the_gradient_straight_through(rng):
    x, w, cotangent = host_normal(rng, 5, 64), host_normal(rng, 64, 8), host_normal(rng, 5, 8)
    _, pull_back = jax.vjp(functools.partial(exact_matmul, input_format="nvfp4"), x, w)
    dx, dw = pull_back(jnp.asarray(cotangent))
    oracle.assert_product(dx, cotangent, w.T)
    oracle.assert_product(dw, jbs.quantize(x, "nvfp4", tensor_scale="row").mT, cotangent)


def test_the_wgrad_of_a_quantized_x(rng):
    x = oracle.random_quantized(rng, "mxfp8_e4m3", (5, 40))
    ours = functools.partial(exact_matmul, out_dtype=jnp.float32)
    assert_agrees(gradients(1), ours, jnp.matmul, x, host_normal(rng, 40, 6))


def test_a_quantized_x_may_exceed_a_float16_cotangents_range():
    x = jbs.quantize(np.full((1, 32), 2.0**20, np.float32), "mxfp8")
    _, pull_back = jax.vjp(lambda w: jbs.matmul(x, w, out_dtype=jnp.float16), jnp.zeros((32, 1)))
    np.testing.assert_array_equal(*pull_back(jnp.full((1, 1), 2.0**-10, jnp.float16)), np.full((32, 1), 2.0**10))


@pytest.mark.parametrize("options", [{}, {"recipe": "mxfp8"}])
def test_out_format_is_refused(options):
    def total(x):
        return jbs.dequantize(jbs.matmul(x, jnp.ones((32, 32)), out_format="mxfp8", **options)).sum()

    with pytest.raises(TypeError, match=r"out_format cannot be differentiated.*fake_quantize"):
        jax.grad(total)(jnp.ones((1, 32)))


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("is_ragged", [False, True], ids=["matmul", "ragged_dot"])
def test_nested_transformations(rng, nesting, is_ragged):
    def ours(x, w, bias, sizes):
        options = {"bias": bias, "epilogue": lambda y: jnp.tanh(y) + x}
        return jbs.ragged_dot(x, w, sizes, group_offset=1, **options) if is_ragged else jbs.matmul(x, w, **options)

    def plain(x, w, bias, sizes):
        if is_ragged:
            return plain_ragged_dot(x, w, sizes, bias, lambda y: jnp.tanh(y) + x, offset=1)
        return jnp.tanh(x @ w + bias) + x

    experts = (3,) * is_ragged
    arrays = (
        host_normal(rng, 12, 8),
        host_normal(rng, *experts, 8, 8) / 3,
        host_normal(rng, *experts, 8),
        np.array([2, 3, 0, 5]),
    )
    assert_agrees(NESTINGS[nesting], ours, plain, *arrays)


def test_ragged_rows_in_no_group_may_hold_anything(rng):
    w, sizes = random_weight(rng, "mxfp4", 3, 40, 6), np.array([2, 0, 5])
    x, cotangent = host_normal(rng, 9, 40), host_normal(rng, 9, 6)
    x[7:] = cotangent[7:] = np.nan

    @jax.jit
    def pulled_back(w):
        return jax.vjp(lambda *x: jbs.ragged_dot(*x, sizes), x, w)[1](cotangent)

    oracle.RaggedProduct(cotangent, oracle.values(w).mT, sizes).assert_is(pulled_back(w)[0])
    _, gradient = pulled_back(jbs.dequantize(w, jnp.float32))
    for expert, rows in enumerate((slice(2), slice(0), slice(2, 7))):
        oracle.assert_product(gradient[expert], x[rows].T, cotangent[rows])


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_empty_experts_get_zero_gradients(implementation, recipe):
    def total(w, bias):
        options = {"recipe": recipe, "implementation": implementation if recipe else None}
        return jbs.ragged_dot(jnp.ones((16, 32)), w, [8, 0, 8, 0], bias=bias, **options).sum()

    for gradient in jax.jit(jax.grad(total, (0, 1)))(jnp.ones((4, 32, 8)), jnp.ones((4, 8))):
        np.testing.assert_array_equal(gradient.T, np.broadcast_to([8, 0, 8, 0], gradient.T.shape))


def squared_relu(y):
    return jax.nn.relu(y[:, ::2]) ** 2 * y[:, 1::2]


@pytest.mark.parametrize(
    ("activation", "format", "transform"),
    [
        (jbs.swiglu, "mxfp4", gradients(0, 3, 4, 5)),
        (squared_relu, None, gradients(0, 1, 2, 3, 4, 5)),
        pytest.param(jbs.swiglu, None, NESTINGS["vmap over w of grad"], marks=pytest.mark.slow),
        pytest.param(
            jbs.geglu, None, lambda f: gradients(0, 1)(mapped(jax.checkpoint(f), (0,))), marks=pytest.mark.slow
        ),
        pytest.param(jbs.swiglu, None, NESTINGS["jvp of grad"], marks=pytest.mark.slow),
    ],
    ids=["frozen", "custom rule", "vmap of grad", "grad of vmap", "jvp of grad"],
)
def test_moe(rng, activation, format, transform):
    def ours(x, gate_up, down, weights, gate_up_bias, down_bias, ids):
        options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "precision": "highest"}
        return jbs.moe(x, gate_up, down, ids, weights, activation=activation, **options)

    weights = [host_normal(rng, 3, 16, 24) / 4, host_normal(rng, 3, 12, 16) / 4]
    weights = [jbs.quantize(w, format, axis=1) if format else w for w in weights]
    rest = (host_normal(rng, 7, 2), host_normal(rng, 3, 24), host_normal(rng, 3, 16), rng.integers(-1, 4, (7, 2)))
    assert_agrees(transform, ours, functools.partial(plain_moe, activation), host_normal(rng, 7, 16), *weights, *rest)
