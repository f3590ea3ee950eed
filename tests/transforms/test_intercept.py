"""Tests `intercept`'s arguments and results, the expansions that it reports, and its use with our own operations."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_blockscale as jbs
from support import intercepted
from support.intercepted import assert_close, assert_packed, check, in_float64, parameters
from support.operands import abstract, abstract_weight, host_normal
from support.oracles import oracle

D = 64


@pytest.fixture
def w(rng):
    return jbs.prepare(jbs.quantize(parameters(rng, w=(D, D))["w"], "nvfp4", axis=0))


@pytest.fixture
def x(rng):
    return host_normal(rng, 3, D)


EXPANSIONS = {
    "sum": (lambda w, x: x @ (w + 1), "add", "not a product"),
    "other axis": (lambda w, x: x @ w.T, "dot_general", "does not contract the axes that are blocked"),
    "integers": (lambda w, x: (w.astype(jnp.int32) > 0) * x[:1], "convert_element_type", "cast to int32"),
    "stride": (lambda w, x: x @ lax.slice(w, (0, 0), (D, D), (1, 2)), "slice", "with a stride"),
    "inside a block": (lambda w, x: x[:, :8] @ w[:8], "slice", "inside its blocks"),
    "repeated": (
        lambda w, x: jnp.einsum("td,tdf->tf", x, jnp.broadcast_to(w, (3, D, D))),
        "broadcast_in_dim",
        "repeated",
    ),
    "lookup along K": (lambda w, x: w[x.argmax(axis=1)], "gather", "indexed"),
    "scan along K": (lambda w, x: lax.map(lambda row: x @ row, w), "scan", "scanned along"),
    "changed carry": (lambda w, x: x @ lax.fori_loop(0, 2, lambda _, w: 2 * w, w), "scan", "a loop changes it"),
    "branch": (lambda w, x: x @ lax.cond(x.sum() != 0, lambda: w.T, lambda: x.T @ x), "cond", "a branch returns it"),
    "result": (lambda w, x: w.T, "the result", "returns a cast, a view or a part"),
}


@pytest.mark.parametrize("name", EXPANSIONS)
def test_any_other_use_expands_and_is_named(w, x, name):
    model, operation, reason = EXPANSIONS[name]
    _, reports = check(lambda params, x: model(params["layers"][0], x), {"layers": [w]}, x, format=None)
    (report,) = reports
    assert (report.op, report.config["weight"]) == ("dequantize", "layers/0")
    assert reason in report.config["reason"]
    assert report.config["at"].startswith(operation)
    assert name == "result" or f"{__file__}:{inspect.getsourcelines(model)[1]}" in report.config["at"]


def test_layers_share_a_trace_unless_it_names_a_weight(w, x):
    def model(layer):
        def apply(layers, x):
            for each in layers:
                x = layer(each, x)
            return x

        return jbs.intercept(apply)

    (overlapped,) = jax.make_jaxpr(model(jax.jit(lambda w, x: x @ w @ w)))([w] * 3, x).eqns
    jaxpr = overlapped.params["jaxpr"]
    assert len({id(equation.params["jaxpr"]) for equation in jaxpr.eqns}) == 1 < len(jaxpr.eqns)
    reports = jbs.explain(model(jax.jit(lambda w, x: x @ w @ w.T)), [w] * 3, x)
    assert [report.config["weight"] for report in reports if report.op == "dequantize"] == ["0", "1", "2"]


def test_only_the_place_that_needs_it_expands(w, x):
    _, reports = check(lambda w, x: (x @ w, jnp.abs(w).sum(), jnp.sin(w))[:2], w, x, format=None)
    assert_packed(reports, "matmul", "dequantize")


def test_an_expansion_is_rounded_as_the_model_casts(w):
    def model(w):
        return w.astype(jnp.bfloat16).astype(jnp.float32) + 0

    np.testing.assert_array_equal(jbs.intercept(model)(w), jbs.dequantize(w, jnp.bfloat16).astype(jnp.float32))


def test_both_operands_may_be_packed(rng, w):
    x = jbs.quantize(host_normal(rng, D, D), "mxfp8")
    assert_packed(check(lambda w, x: x @ w, w, x, format=None)[1], "matmul")
    assert_packed(check(lambda w, x: x.T @ w, w, x, format=None)[1], "dequantize", "matmul")


def test_square_blocks_serve_both_axes(rng, x):
    w = jbs.quantize(host_normal(rng, D, D), "fp8_128x128", axis=0)
    assert [report.op for report in check(lambda w, x: x @ w @ w.T, w, x, format=None)[1]] == ["matmul"] * 2


def test_other_arguments_and_results_pass_as_they_are(w, x):
    def model(x, activation, *, state, name):
        assert (type(state["w"]), state["w"].shape, state["w"].dtype) == (type(x @ state["w"]), (D, D), np.float32)
        return {"y": activation(x @ state["w"]) if name == "on" else None, "name": name, "state": state}

    result = jbs.intercept(model)(x, jnp.tanh, state={"w": w, "step": 3}, name="on")
    assert_close(result["y"], np.tanh(x @ oracle.values(w)))
    assert (result["name"], result["state"]["step"]) == ("on", 3)
    oracle.assert_same_bytes(result["state"]["w"], w)
    assert jbs.intercept(model).__name__ == "model"


def test_without_packed_weights_nothing_changes(x):
    def model(w, x):
        return jnp.tanh(x @ w)

    w = jnp.ones((D, 2)) / 64
    np.testing.assert_array_equal(jbs.intercept(model)(w, x), model(w, x))
    assert not jbs.explain(jbs.intercept(model), w, x)


def test_transformations_apply_outside_and_inside(rng, x):
    def model(w, x):
        return jnp.tanh(jnp.einsum("d,dhs->hs", x, w))

    stack = jbs.prepare(jbs.quantize(parameters(rng, w=(3, D, 2, 8))["w"], "mxfp4", axis=1))
    expected = in_float64(jax.vmap(model), stack, x)
    assert_close(jax.vmap(jbs.intercept(model))(stack, x), expected)
    assert_close(lax.map(lambda each: jbs.intercept(model)(*each), (stack, x)), expected)
    assert_close(jbs.intercept(jax.vmap(jbs.intercept(model)))(stack, x), expected)


def test_input_format_quantizes_the_activations(w, x):
    rounded = jbs.quantize(x, "mxfp8")
    for model in (lambda w, x: x @ w, lambda w, x: jbs.matmul(x, w)):
        oracle.assert_product(jbs.intercept(model, input_format="mxfp8")(w, x), rounded, w)


def test_the_models_precision_and_scopes_are_kept(w, x):
    def model(w, x):
        with jax.named_scope("mlp"):
            return jnp.dot(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)

    oracle.assert_product(jbs.intercept(model)(w, x), x.astype(jnp.bfloat16), w)
    assert "mlp" in jax.jit(jbs.intercept(model)).lower(w, x).as_text(debug_info=True)


def in_scan(function):
    """Returns `function` with its weight passed through a `scan` and a `jit`, which trace it anew."""
    return lambda w, x: lax.map(jax.jit(lambda w: function(w, x)), w[None])[0]


OWN = {
    "matmul": (lambda w, x: jbs.matmul(x, w, bias=x[0], epilogue=jax.nn.relu), ["matmul"]),
    "named": (lambda w, x: jbs.matmul(x, jbs.prepare(w), implementation="reference", out_format="mxfp8"), ["matmul"]),
    "einsum": (lambda w, x: jbs.einsum("dn,td->nt", w, x), ["matmul"]),
    "take": (lambda w, x: jbs.take(w.T, x.argmax(axis=1)), ["take"]),
    "ragged_dot": (lambda w, x: jbs.ragged_dot(x, w[None], [2]), ["ragged_dot"]),
    "moe": (lambda w, x: jbs.moe(x, (w[None], w[None]), w[None], np.zeros((3, 1), int), x[:, :1]), None),
    "attention": (lambda w, x: jbs.dot_product_attention(x[:, None], w.T[:, None], w.T[:, None]), None),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize(
    "wrap", [pytest.param(lambda f: f, marks=pytest.mark.slow), in_scan], ids=["direct", "in scan"]
)
def test_own_operations_get_the_packed_weight(w, x, name, wrap):
    function, ops = OWN[name]
    got, expected = jax.jit(jbs.intercept(wrap(function)))(w, x), jax.jit(function)(w, x)
    np.testing.assert_array_equal(oracle.values(got), oracle.values(expected))
    reports = jbs.explain(jbs.intercept(wrap(function)), w, x)
    assert "dequantize" not in [report.op for report in reports]
    assert ops is None or [report.op for report in reports] == ops
    assert "nvfp4" in repr(reports)


def test_a_named_implementation_is_not_refused_its_stand_in():
    model = jbs.intercept(lambda w, x: jbs.matmul(x, w, implementation="cpu"))
    (report,) = jbs.explain(model, abstract_weight("mxfp4", D, D, target="cpu"), abstract(2, D), target="cpu")
    assert (report.implementation, report.config["prepared"]) == ("cpu", True)


def test_dequantize_and_a_cache_work_inside(rng, w, x):
    def model(w, cache, x):
        heads = (x @ jbs.dequantize(w, jnp.float32)).reshape(1, 3, 2, 32)
        cache = cache.append(heads, heads)
        return cache.attend(heads), cache

    cache = jbs.KVCache.create(1, 8, 2, 32, "mxfp8")
    out, filled = jax.jit(jbs.intercept(model))(w, cache, x)
    assert (filled.format, filled.lengths.tolist()) == (cache.format, [3])
    heads = jbs.matmul(x, w).reshape(1, 3, 2, 32)
    np.testing.assert_array_equal(out, cache.append(heads, heads).attend(heads))


def test_the_jaxpr_grows_linearly_with_the_layers(w, x):
    def count(layers):
        def model(ws, x):
            for each in ws:
                x = x + jax.nn.gelu(x @ each)
            return x

        return len([*intercepted.equations(jax.make_jaxpr(jbs.intercept(model))([w] * layers, x).jaxpr)])

    assert count(8) - count(5) == count(5) - count(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jbs.intercept(jnp.dot, recipe="fp8")(jnp.ones(2), jnp.eye(2)), ValueError, "first argument"),
        (lambda: jbs.intercept(None), TypeError, "fn must be a function"),
        (lambda: jbs.intercept(jnp.dot, input_format="fp5"), ValueError, "input_format='fp5'"),
        (lambda: jbs.intercept(jnp.dot, recipe="fp5"), ValueError, "recipe='fp5'"),
    ],
)
def test_bad_options_are_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
