"""Tests derivatives of intercepted models: through frozen weights, by custom rules, and by a recipe."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_blockscale as jbs
from support.cases import marked
from support.intercepted import assert_close, in_float64, parameters

D = 64


# These rules are wrong on purpose, so that a test can tell whether they ran.
@jax.custom_jvp
def doubled_jvp(x, w):
    return jnp.tanh(x @ w)


doubled_jvp.defjvp(lambda primals, tangents: (doubled_jvp(*primals), 2 * (tangents[0] @ primals[1])))


@jax.custom_vjp
def doubled_vjp(x, w, steps):
    return jnp.tanh(x @ w), steps


doubled_vjp.defvjp(
    lambda x, w, steps: ((jnp.tanh(x @ w), steps), (x, w.T)),
    lambda saved, cotangents: (2 * cotangents[0] @ saved[1], 3 * saved[0].T @ cotangents[0], None),
)


@jax.custom_vjp
def clipped_gradient(y):
    return y


clipped_gradient.defvjp(lambda y: (y, None), lambda _, dy: (dy.clip(-0.01, 0.01),))

LAYERS = {
    "epilogue": lambda x, w, gain: x + jax.nn.gelu(x @ w) * gain,
    "heads": lambda x, w, gain: (jnp.einsum("td,dhs->hts", x, w.reshape(D, 2, 32)) * gain.reshape(2, 1, 32)).mT.reshape(
        -1, D
    ),
    "remat": jax.checkpoint(lambda x, w, gain: jnp.tanh(x @ w * gain)),
    "cond": lambda x, w, gain: lax.cond(x.sum() != 0, lambda: x @ w * gain, lambda: x),
    "jit": jax.jit(lambda x, w, gain: x @ w * gain @ w),
    "custom_jvp": lambda x, w, gain: doubled_jvp(x * gain, w),
    "custom_vjp": lambda x, w, gain: doubled_vjp(x * gain, w, jnp.int32(1))[0],
    "rule in the epilogue": lambda x, w, gain: clipped_gradient(x @ w * gain),
    "own": lambda x, w, gain: jbs.matmul(x, w, epilogue=lambda y: jnp.tanh(y * gain)),
}


def loss_of(layer):
    def loss(stack, gain, x):
        return jnp.sin(lax.scan(lambda x, w: (layer(x, w, gain), None), x, stack)[0]).sum()

    return loss


@pytest.fixture
def operands(rng):
    stack, gain, x = parameters(rng, stack=(2, D, D), gain=(1, D), x=(32, D)).values()
    return stack, 1 + gain, 8 * x


@pytest.mark.parametrize("name", marked(LAYERS, slow=["heads", "cond", "jit", "rule in the epilogue", "own"]))
def test_gradients_pass_through_frozen_weights(operands, name):
    loss, (stack, gain, x) = loss_of(LAYERS[name]), operands
    packed = jbs.quantize_params(loss, stack, gain, x, format="nvfp4")
    plain = loss_of(lambda x, w, gain: jnp.tanh(x @ w * gain)) if name == "own" else loss
    expected = in_float64(jax.value_and_grad(plain, (1, 2)), packed, gain, x)
    assert_close(jax.jit(jax.value_and_grad(jbs.intercept(loss), (1, 2)))(packed, gain, x), expected)
    assert_close(jax.jit(jbs.intercept(jax.value_and_grad(loss, (1, 2))))(packed, gain, x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["epilogue", "custom_jvp"])
def test_second_derivatives(operands, name):
    def along_x(loss, stack, gain, x):
        return jax.jvp(jax.grad(functools.partial(loss, stack, gain)), (x,), (x,))[1]

    loss, (stack, gain, x) = loss_of(LAYERS[name]), operands
    packed = jbs.quantize_params(loss, stack, gain, x, format="nvfp4")
    expected = in_float64(functools.partial(along_x, loss), packed, gain, x)
    assert_close(jax.jit(functools.partial(along_x, jbs.intercept(loss)))(packed, gain, x), expected)


def test_a_rule_is_told_which_inputs_are_perturbed(operands):
    seen = []

    @jax.custom_vjp
    def layer(x, w, gain):
        return x @ w * gain

    def forward(*primals):
        seen.append([each.perturbed for each in primals])
        x, w, gain = (each.value for each in primals)
        return x @ w * gain, (w, gain)

    layer.defvjp(forward, lambda saved, dy: (dy * saved[1] @ saved[0].T, None, None), symbolic_zeros=True)
    stack, gain, x = operands
    jax.grad(lambda x: jbs.intercept(layer)(x, jbs.quantize(stack[0], "mxfp4", axis=0), gain).sum())(x)
    assert seen == [[True, False, False]]


@pytest.mark.parametrize("recipe", marked(["mxfp8", "fp8"], slow=["fp8"]))
def test_a_recipe_trains_as_by_hand(rng, recipe):
    def loss(multiply, params, tokens):
        def layer(x, w):
            heads = multiply("td,dhs->ths", x, w["in"].astype(jnp.float32))
            mixed = jnp.einsum("ths,uhs->htu", heads, heads)  # no weight, so no recipe
            return x + multiply("ths,hsd->td", jnp.einsum("htu,uhs->ths", jax.nn.softmax(mixed), heads), w["out"]), None

        x = lax.scan(jax.checkpoint(layer), params["table"][tokens], params["layers"])[0]
        return jnp.sin(multiply("td,vd->tv", x, params["table"])).sum()

    params = {
        "layers": parameters(rng, **{"in": (2, D, 2, 16), "out": (2, 2, 16, D)}),
        **parameters(rng, table=(32, D)),
    }
    tokens, plain = rng.integers(0, 32, 32, np.int32), functools.partial(loss, jnp.einsum)
    got = jax.jit(jax.value_and_grad(jbs.intercept(plain, recipe=recipe)))(params, tokens)
    by_hand = jax.jit(jax.value_and_grad(functools.partial(loss, functools.partial(jbs.einsum, recipe=recipe))))
    assert_close(got, jax.tree.map(np.asarray, by_hand(params, tokens)), 2.0**-20)
    exact = in_float64(jax.value_and_grad(plain), params, tokens)
    assert_close(got[1], exact[1], 2.0**-3)
    assert not np.allclose(got[1]["table"], exact[1]["table"], atol=2.0**-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp", "own"])
def test_a_recipe_keeps_custom_rules(operands, name):
    loss = loss_of(LAYERS[name])
    trained = jbs.intercept(loss, recipe="mxfp8")
    value, gradients = jax.jit(jax.value_and_grad(trained, (0, 1)))(*operands)
    np.testing.assert_allclose(value, jax.jit(trained)(*operands), rtol=1e-5)
    assert not np.isclose(value, loss(*operands), rtol=1e-4)
    assert_close(gradients, jax.tree.map(np.asarray, jax.grad(loss, (0, 1))(*operands)), 2.0**-3)


def test_a_models_own_recipe_quantizes_the_values_of_a_packed_weight(rng):
    def model(w, x):
        return jbs.matmul(x, w, recipe="mxfp8")

    w, x = jbs.quantize(parameters(rng, w=(D, D))["w"], "nvfp4", axis=0), jnp.eye(D)
    np.testing.assert_array_equal(jax.jit(jbs.intercept(model))(w, x), jax.jit(model)(jbs.dequantize(w), x))


def test_a_recipe_takes_only_the_first_arguments_matrices(rng):
    def model(params, x, other):
        return x @ params["w"] @ other @ params["frozen"] @ (params["w"] @ params["w"]) @ params["vector"]

    params, x = parameters(rng, w=(D, D), frozen=(D, D), vector=(D,)), jnp.ones((2, D))
    params["frozen"] = jbs.quantize(params["frozen"], "nvfp4", axis=0)
    reports = jbs.explain(jbs.intercept(model, recipe="mxfp8"), params, x, params["w"])
    assert [each.config["w"] for each in reports if each.op == "matmul"] == ["mxfp8_e4m3[64,64]", "nvfp4[64,64]"]


def test_stochastic_rounding_differs_by_step_and_is_unbiased(rng):
    recipe = jbs.Recipe("mxfp8", "mxfp8", "mxfp4", stochastic_gradients=True)
    cotangent, w = parameters(rng, dy=(1, D))["dy"], jnp.eye(D)
    loss = jbs.intercept(lambda w, x: (x @ w * cotangent).sum(), recipe=recipe)
    steps = rng.standard_normal((256, 1, D)).astype(np.float32)
    gradients = np.asarray(jax.jit(lambda steps: lax.map(functools.partial(jax.grad(loss, 1), w), steps))(steps))
    assert len(np.unique(gradients, axis=0)) == len(steps)
    # One rounding is off by up to a third of its block's largest value, and the mean of 256 by a sixteenth of that.
    np.testing.assert_allclose(gradients.mean(axis=0), cotangent, atol=np.abs(cotangent).max() / 24)


def test_a_recipe_trains_ragged_dot(rng):
    def loss(multiply, w, x):
        return jnp.sin(multiply(x, w, jnp.array([20, 12], jnp.int32))).sum()

    w, x = parameters(rng, w=(2, D, 32), x=(32, D)).values()
    got = jax.jit(jax.grad(jbs.intercept(functools.partial(loss, lax.ragged_dot), recipe="mxfp8"), (0, 1)))(w, x)
    by_hand = jax.jit(jax.grad(functools.partial(loss, functools.partial(jbs.ragged_dot, recipe="mxfp8")), (0, 1)))
    assert_close(got, jax.tree.map(np.asarray, by_hand(w, x)), 2.0**-20)
