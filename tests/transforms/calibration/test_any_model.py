"""However a model is written, each weight is calibrated on its own inputs."""

import contextlib
import functools
import gc
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

import jax_blockscale as jbs
from jax_blockscale.array import storage
from jax_blockscale.transforms.calibration import api, moments
from support import meshes
from support.calibrated import D, assert_same_values, calibrated, correlated, loss
from support.generators.random_models import RandomModel
from support.intercepted import parameters
from support.oracles import oracle

LAYERS, EXPERTS = 3, 4


def layer(x, w):
    return x + jnp.tanh(x @ w)


def unrolled(stack, x):
    return functools.reduce(layer, stack, x)


def by_while(stack, x):
    return lax.while_loop(lambda c: c[0] < LAYERS, lambda c: (c[0] + 1, layer(c[1], stack[c[0]])), (0, x))[1]


def by_own_matmul(stack, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(jbs.matmul(x, w)), x), x, stack)[0]


STACKS = {
    "scan": lambda stack, x: lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, stack)[0],
    "while": by_while,
    "cond": lambda stack, x: lax.cond(x[0, 0] < 100, jax.jit(unrolled), lambda _, x: x, stack, x),
    "map": lambda stack, x: lax.map(functools.partial(unrolled, stack), x.reshape(2, -1, D)),
    "own matmul": by_own_matmul,
}


@pytest.fixture(scope="module")
def stack():
    rng = np.random.default_rng(0)
    return parameters(rng, w=(LAYERS, D, D))["w"], correlated(rng, 256, D)


@pytest.fixture(scope="module")
def by_layer(stack):
    """The layers, calibrated as separate leaves."""
    return calibrated(unrolled, list(stack[0]), stack[1], format="mxfp4")


@pytest.mark.parametrize("name", STACKS)
def test_each_layer_of_a_stack_is_calibrated_as_it_would_be_alone(stack, by_layer, name):
    _, q, errors = calibrated(STACKS[name], *stack, format="mxfp4")
    assert [error.name for error in errors] == [f"the weight[{index}]" for index in range(LAYERS)]
    assert_same_values(q, np.stack([*map(oracle.values, by_layer[1])]))


def test_batches_may_differ_in_shape_and_take_different_branches(rng):
    def model(params, x, is_first):
        return lax.cond(is_first, lambda: x @ params["a"], lambda: x @ params["b"]) @ params["c"]

    params = parameters(rng, a=(D, D), b=(D, D), c=(D, D))
    batches = [(correlated(rng, tokens, D), np.bool_(tokens < 100)) for tokens in (40, 200, 50)]
    assert {error.name: error.tokens for error in calibrated(model, params, *batches)[2]} == {
        "a": 90,
        "b": 200,
        "c": 290,
    }


def by_ragged_dot(ragged_dot):
    def model(w, x, ids):
        return ragged_dot(jnp.asarray(x)[jnp.argsort(ids)], w, jnp.bincount(ids, length=EXPERTS))

    return model


MIXTURES = {
    "lax.ragged_dot": by_ragged_dot(lax.ragged_dot),
    "ragged_dot": by_ragged_dot(jbs.ragged_dot),
    "gathered": lambda w, x, ids: jnp.einsum("td,tdf->tf", x, w[ids]),
    "masked": lambda w, x, ids: jnp.einsum(
        "etd,edf->etf", x[None] * jax.nn.one_hot(ids, EXPERTS, axis=0)[..., None], w
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_each_expert_is_calibrated_on_its_own_tokens(rng, name):
    """The third expert has too few tokens, and the last has none."""
    w, ids = parameters(rng, w=(EXPERTS, D, D))["w"], rng.permutation(np.repeat(np.arange(3), [120, 100, 5]))
    x = np.choose(ids[:, None], [correlated(rng, len(ids), D, seed=seed) for seed in range(3)])
    nearest, q, (error,) = calibrated(MIXTURES[name], w, (x, ids), format="mxfp4")
    alone = [calibrated(lambda w, x: x @ w, w[index], x[ids == index], format="mxfp4")[1] for index in range(2)]
    assert_same_values(q, np.stack([*map(oracle.values, alone), *oracle.values(nearest)[2:]]))
    assert error.tokens == len(ids)


def mixture(params, x):
    weights, ids = lax.top_k(jax.nn.softmax((x := x @ params["in"]) @ params["router"]), 2)
    return jbs.moe(x, params["gate_up"], params["down"], ids, weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "auto", pytest.param("explicit", marks=pytest.mark.thorough)])
def test_moe_routes_both_models_alike(rng, kind):
    shapes = {"in": (D, D), "router": (D, EXPERTS), "gate_up": (EXPERTS, D, 2 * D), "down": (EXPERTS, D, D)}
    params, x = parameters(rng, **shapes), correlated(rng, 512, D)
    placed, mesh = params, kind and meshes.make(kind)
    if kind:
        placed = {
            name: jax.device_put(w, NamedSharding(mesh, P("model" if w.ndim > 2 else None)))
            for name, w in params.items()
        }
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        nearest, q, errors = calibrated(mixture, placed, x)
    assert [(error.name, error.tokens) for error in errors] == [("in", 512), ("gate_up", 1024), ("down", 1024)]
    assert all(error.after < 0.6 * error.before < 0.1 for error in errors)
    assert [leaf.sharding for leaf in jax.tree.leaves(q["down"])] == [
        x.sharding for x in jax.tree.leaves(nearest["down"])
    ]


@pytest.mark.parametrize("way", ["two paths", "scan"])
def test_a_weight_that_layers_share_is_calibrated_on_all_its_inputs(rng, way):
    def model(params, xs):
        if way == "scan":
            return lax.scan(lambda count, x: (count + 1, x @ params[0]), 0, xs)[1]
        return jnp.stack([xs[0] @ params[0], xs[1] @ params[1]])

    w, xs = parameters(rng, w=(D, D))["w"], np.stack([correlated(rng, 256, D, seed=seed) for seed in (1, 2)])
    nearest, q, (error,) = calibrated(model, [w, w], xs)
    assert way == "scan" or q[0] is q[1]
    assert error.tokens == 512
    for x in xs:
        assert loss(lambda w, x: x @ w, q[0], w, x) < 0.6 * loss(lambda w, x: x @ w, nearest[0], w, x)


OTHER_USES = {
    "is looked up in": lambda w, x: (x + w[jnp.arange(len(x)) % D]) @ w.T,
    "is read by mul": lambda w, x: x @ w + (2 * w).sum(),
    "has a product that does not contract its whole blocked axis": lambda w, x: x @ w @ w.T,
    "meets no input in the calibration data": lambda w, x: lax.cond(x[0, 0] > 100, lambda: x @ w, lambda: x),
}


@pytest.mark.parametrize("reason", OTHER_USES)
def test_a_weight_that_calibration_would_harm_stays_rounded_to_nearest(rng, caplog, reason):
    def model(params, x):
        return OTHER_USES[reason](params["odd"], x) @ params["last"]

    params = parameters(rng, odd=(D, D), last=(D, D))
    nearest, q, errors = calibrated(model, params, correlated(rng, 256, D), format=lambda *_: "nvfp4")
    assert q["odd"] is nearest["odd"]
    assert [error.name for error in errors] == ["last"]
    assert caplog.messages == [f"odd stays rounded to nearest, since it {reason}"]


def parallel(params, x, summed=lambda y: y, whole=lambda w: w, product=jnp.matmul):
    def layer(x, w):
        return x + summed(product(jnp.tanh(product(x, whole(w["up"]))), w["down"])), None

    return lax.scan(layer, x, params)[0]


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        pytest.param(kind, way, marks=pytest.mark.slow if (kind, way) == ("auto", "fsdp") else pytest.mark.thorough)
        for kind in ("auto", "explicit")
        for way in ("automatic", "tensor parallel", "own matmul", "fsdp")
    ],
)
def test_sharded_models_are_calibrated_as_on_one_device(rng, kind, way):
    mesh = meshes.make(kind)
    params, x = parameters(rng, up=(2, D, 128), down=(2, 128, D)), correlated(rng, 256, D)
    specs = {"up": P(None, "data" if way == "fsdp" else None, "model"), "down": P(None, "model")}
    options = {"summed": lambda y: lax.psum(y, "model"), "product": jbs.matmul if way == "own matmul" else jnp.matmul}
    options |= {"whole": lambda w: lax.all_gather(w, "data", tiled=True)} if way == "fsdp" else {}
    model = jax.shard_map(
        functools.partial(parallel, **options), mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data")
    )
    if way == "automatic":
        out = {"out_sharding": P("data")} if mesh.are_all_axes_explicit else {}
        model = functools.partial(parallel, product=functools.partial(jnp.matmul, **out))
    placed = {name: jax.device_put(w, NamedSharding(mesh, specs[name])) for name, w in params.items()}
    with jax.set_mesh(mesh) if mesh.are_all_axes_explicit else contextlib.nullcontext():
        nearest, q, errors = calibrated(model, placed, *meshes.put(mesh, [x], [P("data")]))
    assert jax.tree.structure(q) == jax.tree.structure(nearest)
    assert [leaf.sharding for leaf in jax.tree.leaves(q)] == [leaf.sharding for leaf in jax.tree.leaves(nearest)]
    _, whole, expected = calibrated(parallel, params, x)
    assert [error[:2] for error in errors] == [error[:2] for error in expected]
    np.testing.assert_allclose([error[2:] for error in errors], [error[2:] for error in expected], rtol=0.05)
    assert loss(parallel, q, params, x) == pytest.approx(loss(parallel, whole, params, x), rel=0.05)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed < 1 else pytest.mark.thorough) for seed in range(100)]
)
def test_random_models_lose_no_more_than_with_nearest(seed):
    rng = np.random.default_rng(seed)
    model = RandomModel(rng)
    print(*model.steps, sep="\n")
    w, base = (rng.standard_normal(shape).astype(np.float32) / 4 for shape in (model.w_shape, model.x_shape))
    xs = (base[None] + rng.standard_normal((40, *base.shape)) / 64).astype(np.float32)
    try:
        nearest = jbs.quantize_params(model, w, xs[0], format=lambda *_: "mxfp4")
    except ValueError:  # the product has K = 1, or `vmap` of a `cond` has repeated the weight
        nearest = jbs.quantize(w, "mxfp4")
    q, errors = jbs.calibrate(model, nearest, w, [(x,) for x in xs])
    bound = 0.9 if errors and storage.shape(q)[-1] >= 16 else 1  # a few inputs cannot repair one another
    assert loss(model, q, w, base) <= bound * loss(model, nearest, w, base)


def test_quantize_params_calibrates_alike_each_time_and_logs_the_errors(stack, by_layer, caplog):
    with caplog.at_level(logging.INFO, "jax_blockscale"):
        q = jbs.quantize_params(unrolled, list(stack[0]), format="mxfp4", calibration=iter([(stack[1],)]))
    for own, expected in zip(q, by_layer[1], strict=True):
        oracle.assert_same_bytes(own, expected)
    assert caplog.messages == [f"calibrated {error}" for error in by_layer[2]]


def test_a_weight_that_was_quantized_already_stays(stack, by_layer):
    nearest, _, _ = by_layer
    q, errors = jbs.calibrate(unrolled, nearest, [nearest[0], *stack[0][1:]], [(stack[1],)])
    assert q[0] is nearest[0]
    assert [error.name for error in errors] == ["1", "2"]


def test_it_holds_one_layers_moments_at_a_time_and_shows_progress(stack, by_layer, monkeypatch, capsys):
    others = []

    def counted(*args):
        others.append(sum(type(each) is moments.Moments for each in gc.get_objects()))
        return moments.Moments(*args)

    monkeypatch.setattr(api, "Moments", counted)
    jbs.calibrate(unrolled, by_layer[0], list(stack[0]), [(stack[1],)], progress=True)
    assert others == [0] * LAYERS
    assert "Calibrating" in capsys.readouterr().err


def test_mistakes_are_refused(stack, by_layer):
    (w, x), nearest = stack, by_layer[0]
    for data, error, message in (
        ([], ValueError, "is empty"),
        ([x], TypeError, r"as in \[\(tokens,\)\], but it holds ndarray"),
        (3, TypeError, "but it is int"),
        ([(jax.ShapeDtypeStruct(x.shape, x.dtype),)], TypeError, "needs the values"),
    ):
        with pytest.raises(error, match=message):
            jbs.quantize_params(unrolled, list(w), x, format="mxfp4", calibration=data)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda w: jbs.quantize_params(unrolled, w, format="mxfp4", calibration=[(x,)]), w)
    for original, message in (list(w[:2]), "2 leaves, not 3"), (list(w[:, :8]), "has the shape"), (nearest, "differs"):
        with pytest.raises(ValueError, match=message):
            jbs.calibrate(unrolled, nearest, original, [(x,)])


@pytest.mark.thorough
def test_a_loop_under_vmap_ends_for_each_token_on_its_own(rng):
    def one(params, x, steps):
        _, x = lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, jnp.tanh(c[1] @ params["a"])), (0, x))
        return x @ params["b"]

    model, params = jax.vmap(one, (None, 0, 0)), parameters(rng, a=(D, D), b=(D, D))
    batch = np.sign(correlated(rng, 256, D)) / 2, np.arange(256, dtype=np.int32) % 3  # no token's weight is capped
    _, q, (_, last) = calibrated(model, params, batch)
    assert last.after == pytest.approx(loss(model, q, params, *batch), rel=1e-3)
