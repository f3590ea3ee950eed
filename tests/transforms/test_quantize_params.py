"""Tests which leaves `quantize_params` takes, and how it quantizes them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_blockscale as jbs
from jax_blockscale.array import storage
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends import registry
from support.intercepted import assert_packed, blocked_axes, check, parameters
from support.operands import abstract
from support.oracles import oracle

D = 64
TOKENS = np.array([3, 1, 2], np.int32)


def mixture(params, tokens):
    """Returns the logits of a model with a tied head, a router, and leaves that are no weights."""
    x = params["table"][tokens] @ params["in"] + params["positions"][:3] + params["a"][:3] @ params["b"]
    scores, chosen = lax.top_k(jax.nn.softmax(x * params["gain"][None] @ params["router"]), 1)
    x = jnp.einsum("tkf,tk->tf", jnp.einsum("td,tkdf->tkf", x, params["experts"][chosen]), scores)
    return x @ params["table"].T, x @ params["pool"], jnp.einsum("td,td->t", x, params["scales"])


@pytest.fixture
def params(rng):
    shapes = {"table": (8, D), "in": (D, D), "positions": (8, D), "a": (8, 4), "b": (4, D), "gain": (D,), "pool": (D,)}
    return parameters(rng, **shapes, router=(D, 4), experts=(4, D, D), scales=(3, D), unused=(D, D))


def test_a_name_leaves_embeddings_routers_and_other_leaves_untouched(params):
    packed, _ = check(mixture, params, TOKENS)
    assert blocked_axes(packed) == {"in": -2, "experts": -2}
    assert all(packed[name] is params[name] for name in params.keys() - {"in", "experts"})


def test_a_function_is_asked_about_every_weight(params):
    asked = {}

    def format(path, weight):
        asked[path] = weight
        return {"table": "mxfp8", "router": jbs.Format.MXINT8, "in": None}.get(path.split("/")[-1], "mxfp4")

    packed = jbs.quantize_params(
        lambda tree, tokens: mixture(tree[1]["model"], tokens), [0, {"model": params}], TOKENS, format=format
    )
    assert asked.keys() == {f"1/model/{name}" for name in ("table", "in", "router", "experts")}
    assert asked["1/model/in"] is params["in"]
    formats = {name: getattr(packed[1]["model"][name], "format", None) for name in ("table", "in", "router", "experts")}
    assert formats == {"table": "mxfp8_e4m3", "in": None, "router": "mxint8", "experts": "mxfp4"}


def test_a_router_is_found_through_calls_and_loops(rng):
    def model(params, x):
        def step(logits, w):
            return jax.jit(jax.nn.sigmoid)(x @ params["in"] @ w), lax.top_k(logits, 1)[1]

        return lax.scan(step, jnp.zeros((1, 4), x.dtype), params["routers"])

    params = parameters(rng, **{"in": (D, D), "routers": (2, D, 4)})
    assert blocked_axes(jbs.quantize_params(model, params, jnp.ones((1, D)), format="mxfp4")) == {"in": -2}


def test_one_array_at_two_paths_is_tied(rng):
    def model(params, tokens):
        return params["table"][tokens] @ params["a"] @ params["b"] @ params["head"].T

    table, w = parameters(rng, table=(8, D), w=(D, D)).values()
    packed = jbs.quantize_params(model, {"table": table, "head": table, "a": w, "b": w}, TOKENS, format="mxfp4")
    assert blocked_axes(packed) == {"a": -2, "b": -2}
    assert packed["a"] is packed["b"]


@pytest.mark.parametrize(
    ("format", "given", "rule"),
    [("nvfp4", None, "mse"), ("mxfp4", None, "mse"), ("mxfp4", "floor", "floor"), ("fp8_128x128", None, "nearest")],
)
def test_each_layer_has_the_bytes_that_quantize_gives_it(rng, format, given, rule):
    def model(stack, x):
        return lax.map(lambda w: jnp.einsum("d,dhs->hs", x, w), stack)

    stack = jnp.asarray(parameters(rng, w=(2, D, 3, 8))["w"], jnp.bfloat16) * jnp.array([1, 8]).reshape(2, 1, 1, 1)
    packed = jbs.quantize_params(
        model, stack, jax.ShapeDtypeStruct((D,), jnp.bfloat16), format=format, scale_rule=given
    )
    assert "prepared" in repr(packed)
    for layer in range(2):
        oracle.assert_same_bytes(packed[layer], jbs.quantize(stack[layer], format, axis=0, scale_rule=rule))


def test_weights_are_prepared_for_the_input_format(monkeypatch):
    monkeypatch.setattr(registry, "choose", lambda *_: (registry.BACKENDS["sm90"], None))
    w, x = abstract(D, D), abstract(D)
    for input_format, layout in (None, Layout.BF16), ("mxfp8", Layout.FP8):
        q = jbs.quantize_params(lambda w, x: x @ w, w, x, format="mxfp4", input_format=input_format)
        assert storage.layout(q) is layout


def test_abstract_parameters_give_the_types_to_restore_into(params):
    def quantized(params):
        return jbs.quantize_params(mixture, params, TOKENS, format="nvfp4")

    expected = jax.eval_shape(lambda tree: tree, quantized(params))
    assert jax.tree.flatten(jax.eval_shape(quantized, params)) == jax.tree.flatten(expected)
    assert jax.tree.flatten(quantized(jax.eval_shape(lambda tree: tree, params))) == jax.tree.flatten(expected)


def test_parameters_may_be_in_pinned_host_memory(params):
    mesh = jax.sharding.Mesh(jax.devices()[-1:], "model")
    pinned = jax.device_put(params, jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))
    got, expected = (jbs.quantize_params(mixture, tree, TOKENS, format="nvfp4")["in"] for tree in (pinned, params))
    assert {(leaf.sharding.mesh, leaf.sharding.memory_kind) for leaf in jax.tree.leaves(got)} == {(mesh, "device")}
    np.testing.assert_array_equal(oracle.values(got), oracle.values(expected))


@pytest.mark.parametrize("way", ["save", "pickle", pytest.param("orbax", marks=pytest.mark.slow)])
def test_the_result_is_stored_and_runs_again(rng, tmp_path, way):
    def model(params, x):
        return lax.map(lambda w: jnp.einsum("d,hds->hs", x, w), params["w"].swapaxes(0, 1))

    params, x = parameters(rng, w=(4, 2, D, 16)), jnp.ones(D)
    packed = jbs.quantize_params(model, params, x, format="nvfp4")
    if way == "save":
        jbs.save(tmp_path, packed)
        restored = jbs.load(tmp_path)
    elif way == "pickle":
        restored = pickle.loads(pickle.dumps(packed))
    else:
        target = jbs.quantize_params(model, jax.eval_shape(lambda: params), x, format="nvfp4")
        with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "tree", jbs.unprepare(packed))
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "tree", jbs.unprepare(target))
    oracle.assert_same_bytes(restored["w"], packed["w"])
    assert_packed(check(model, jbs.prepare(restored), x, format=None)[1], "matmul")


def test_a_quantized_leaf_stays_as_it_is(rng):
    params = parameters(rng, a=(D, D), b=(D, D))
    params["a"] = jbs.quantize(params["a"], "mxfp8", axis=0)
    packed = jbs.quantize_params(lambda p, x: x @ p["a"] @ p["b"], params, jnp.ones(D), format="mxfp4")
    assert (packed["a"] is params["a"], packed["b"].format) == (True, "mxfp4")


def test_our_own_operations_count_as_products(rng):
    def model(p, x):
        return jbs.moe(jbs.matmul(x, p["w"]), p["gate_up"], p["down"], jnp.zeros((2, 1), int), jnp.ones((2, 1)))

    params = parameters(rng, w=(D, D), gate_up=(2, D, 2 * D), down=(2, D, D))
    packed = jbs.quantize_params(model, params, x := jnp.ones((2, D)), format="mxfp4")
    assert blocked_axes(packed) == dict.fromkeys(params, -2)
    np.testing.assert_array_equal(jax.jit(jbs.intercept(model))(packed, x), jax.jit(model)(packed, x))


def test_the_first_use_decides_the_blocks(rng):
    packed, reports = check(lambda p, x: x @ p["w"] @ p["w"].T, parameters(rng, w=(D, 32)), np.ones(D, np.float32))
    assert (blocked_axes(packed), [report.op for report in reports]) == ({"w": -2}, ["matmul", "dequantize"])


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (lambda p, x: x * p["w"][0], {}, ValueError, "multiplies by no plain leaf"),
        (lambda p, x: x @ (2 * p["w"]), {}, ValueError, "multiplies by no plain leaf"),
        (lambda p, x: lax.top_k(x @ p["w"], 1), {}, ValueError, "tied embedding or a router"),
        (lambda p, x: x @ p["w"], {"format": lambda *_: None}, ValueError, "None for every weight"),
        (lambda p, x: x @ p["w"], {"format": lambda *_: "fp5"}, ValueError, "cannot quantize w: format='fp5'"),
        (lambda p, x: x @ p["w"], {"format": lambda *_: False}, TypeError, "cannot quantize w: format=False"),
        (lambda p, x: x @ p["w"], {"format": None}, TypeError, "format=None is not a format"),
        (lambda p, x: x @ p["w"], {"scale_rule": "best"}, ValueError, "scale_rule='best' must be"),
        (lambda p, x: x @ p["w"], {"scale_rule": "floor"}, ValueError, "cannot quantize w: scale_rule='floor'"),
        (None, {}, TypeError, "fn must be a function"),
    ],
)
def test_errors_say_what_is_wrong(model, options, error, message):
    with pytest.raises(error, match=message):
        jbs.quantize_params(model, {"w": jnp.ones((D, D))}, jnp.ones(D), **{"format": "nvfp4"} | options)
