"""Tests which of a model's equations `intercept` fuses into the product before them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_blockscale as jbs
from support import intercepted
from support.intercepted import check, epilogues, parameters

D = 64


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True))


# Each case is a model of the parameters `a`, `b` and `bias` and of x, and what each product's epilogue holds.
CASES = {
    "bias and activation": (lambda p, x: jax.nn.relu(x @ p["a"] + p["bias"][None]), [{"add", "max"}]),
    "gate": (lambda p, x: jax.nn.silu(x @ p["a"]) * (x @ p["b"]), [set(), {"logistic", "mul"}]),
    "interleaved gate": (lambda p, x: jbs.swiglu(x @ p["a"]), [{"slice", "logistic", "mul"}]),
    "residual before a norm": (lambda p, x: rms_norm(x + x @ p["a"]), [{"add"}]),
    "two residuals": (lambda p, x: x + x @ p["a"] + jnp.tanh(x @ p["b"]), [{"tanh"}, {"add"}]),
    "mask": (lambda p, x: jnp.where(x > 0, x @ p["a"], 0), [{"select_n"}]),
    "comparison": (lambda p, x: jnp.floor(x @ p["a"] / 1000) < 0, [{"div", "floor", "lt"}]),
    "read twice": (lambda p, x: (y := 2 * (x @ p["a"]), jnp.exp(y)), [{"mul"}]),
    "operand from the product": (lambda p, x: (y := x @ p["a"]) - y.max(axis=1, keepdims=True), [set()]),
    "operand from a later product": (lambda p, x: jnp.tanh(y := x @ p["a"]) * (y @ p["b"]), [set(), {"mul"}]),
    "broadcast product": (lambda p, x: (x[:1] @ p["a"]) * x, [set()]),
    "heads": (
        lambda p, x: jnp.einsum("td,dhs->hts", x, p["a"].reshape(D, 4, 16)) * p["bias"].reshape(4, 1, 16),
        [{"mul"}],
    ),
    "rows": (lambda p, x: jnp.tanh((x @ p["a"]).reshape(2, 3, D) + x.reshape(2, 3, D)), [{"add", "tanh"}]),
    "on the left": (lambda p, x: jax.vmap(lambda x: jnp.tanh(p["a"] @ x + p["bias"]) + x)(x), [{"add", "tanh"}]),
    "out of a jit": (lambda p, x: jnp.tanh(jax.jit(jnp.dot)(x, p["a"])), [{"tanh"}]),
    "in a scan": (lambda p, x: lax.scan(lambda x, _: (x + x @ p["a"], None), x, length=2)[0], [{"add"}]),
}


@pytest.fixture
def params(rng):
    return parameters(rng, a=(D, D), b=(D, D), bias=(D,))


@pytest.mark.parametrize("name", CASES)
def test_elementwise_work_becomes_the_epilogue(rng, params, name):
    (model, expected), x = CASES[name], rng.standard_normal((6, D)).astype(np.float32)
    packed, _ = check(model, params, x)
    # The casts and comparisons of operands may fuse too.
    assert [names & set().union(*expected) for names in epilogues(jbs.intercept(model), packed, x)] == expected


def test_effects_run_once_and_in_order(rng, params):
    seen = []

    def model(params, x):
        y = x @ params["a"]
        jax.debug.callback(lambda: seen.append("first"), ordered=True)
        y = jnp.tanh(y)
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)
        return 2 * y

    packed = jbs.quantize_params(model, params, x := jnp.ones((2, D)), format="mxfp4")
    jax.jit(jbs.intercept(model))(packed, x)
    jax.effects_barrier()
    assert seen == ["first", (2, D)]


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (jax.nn.silu, {"logistic", "mul"}),
        (lambda y: jax.nn.relu(y) ** 2, {"max", "integer_pow"}),
        (lambda y: jax.nn.sigmoid(2 * y), {"mul"}),
        (lambda y: y + 1, set()),
    ],
)
def test_rows_in_no_group_are_the_activation_of_zero(rng, activation, fused):
    def model(params, x):
        return activation(lax.ragged_dot(x, params["w"], jnp.array([2, 1], jnp.int32)))

    packed, _ = check(model, parameters(rng, w=(2, D, 8)), x := parameters(rng, x=(5, D))["x"])
    assert epilogues(jbs.intercept(model), packed, x) == [fused]


def test_bfloat16_is_read_and_stored_as_bfloat16(params):
    """Flax widens bfloat16 activations to a float32 kernel's dtype, and models widen a product for the next norm."""

    def model(params, x):
        return (x @ params["a"]).astype(jnp.bfloat16).astype(jnp.float32).sum(axis=1)

    packed = jbs.quantize_params(model, params, x := jnp.ones((2, D), jnp.bfloat16), format="mxfp4")
    jaxpr = jax.make_jaxpr(jbs.intercept(model))(packed, x).jaxpr
    (matmul,) = (each for each in intercepted.equations(jaxpr) if each.primitive.name == "jbs_matmul")
    assert (matmul.invars[0].aval.dtype, matmul.outvars[0].aval.dtype) == (jnp.bfloat16, jnp.bfloat16)


def test_a_cast_that_rounds_the_activations_is_kept():
    w, x = jbs.quantize(jnp.eye(D, dtype=jnp.float16), "mxfp4", axis=0), jnp.full(D, 1e-9, jnp.bfloat16)
    y = jbs.intercept(lambda w, x: jnp.dot(x.astype(w.dtype), w, preferred_element_type=jnp.float32))(w, x)
    np.testing.assert_array_equal(y, 0)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_layer_runs_on_each_back_end(rng, implementation, dtype):
    def layer(x, p):
        q = jnp.einsum("btd,dhs->bhts", rms_norm(x), p["q"]) + p["bias"][None, :, None]
        x += jnp.einsum("bhts,hsd->btd", jnp.tanh(q), p["o"])
        return x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"] / 8, None

    def model(params, tokens):
        return lax.scan(layer, params["table"][tokens], params["layers"])[0] @ params["table"].T

    shapes = {"q": (D, 3, 32), "bias": (3, 32), "o": (3, 32, D), "gate": (D, 96), "up": (D, 96), "down": (96, D)}
    layers = parameters(rng, **{name: (2, *shape) for name, shape in shapes.items()})
    params = jax.tree.map(lambda x: x.astype(dtype), {"layers": layers, **parameters(rng, table=(100, D))})
    tokens = rng.integers(0, 100, (2, 5), np.int32)
    packed = jbs.quantize_params(model, params, tokens, format=lambda path, weight: "nvfp4")
    logits = jax.jit(jbs.intercept(model))(packed, tokens)
    # In bfloat16 each of a dozen steps rounds to 8 bits.
    intercepted.assert_close(
        logits, intercepted.in_float64(model, packed, tokens), 2.0 ** (-13 if dtype == jnp.float32 else -5)
    )
