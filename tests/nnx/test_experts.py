"""`nnx.Experts` agrees with float64, and can be trained, converted or built from weights."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from support.operands import normal
from support.oracles import oracle

RANDOM = nnx.initializers.normal(1.0)
IDS, SHARES = np.array([[0, 2], [1, 2], [2, 0]]), np.array([[0.5, 0.25], [1.0, 2.0], [0.75, -1.0]], np.float32)


def squared_relu(y):
    return nnx.relu(y) ** 2


def expected(layer, x):
    variables = layer.gate_up, layer.gate_up_bias, layer.down, layer.down_bias
    gate_up, first, down, second = (oracle.values(variable.get_value())[IDS] for variable in variables)
    y = np.einsum("tk,tekh->teh", oracle.values(x), gate_up) + first
    hidden = y[..., ::2] / (1 + np.exp(-y[..., ::2])) * y[..., 1::2] if layer.gated else np.maximum(y, 0) ** 2
    return np.einsum("te,ten->tn", SHARES, np.einsum("teh,tehn->ten", hidden, down) + second)


@pytest.mark.parametrize("format", ["mxfp4", None])
def test_against_float64(rng, format):
    layer = qnn.Experts(3, 64, 32, 8, format=format, bias_init=RANDOM, precision="highest", rngs=nnx.Rngs(0))
    x = normal(rng, 3, 64, dtype=jnp.float32)
    y = nnx.jit(lambda layer: layer(x, IDS, SHARES, epilogue=lambda y: y + 1))(layer)
    np.testing.assert_allclose(y, expected(layer, x) + 1, atol=1e-3)
    assert len(nnx.state(layer, qnn.QuantizedParam)) == (2 if format else 0)


def test_a_router_sees_what_the_prologue_gives(rng):
    layer = qnn.Experts(3, 64, 32, 8, format="mxfp4", bias_init=RANDOM, rngs=nnx.Rngs(0))
    x, router = normal(rng, 3, 64, dtype=jnp.float32), jbs.Router(normal(rng, 64, 3, dtype=jnp.float32), top_k=2)
    both = nnx.jit(lambda layer: (layer(x, router=router, prologue=jnp.negative), layer(-x, *router(-x))))
    np.testing.assert_allclose(*both(layer), rtol=1e-5)


def test_a_trained_layer_is_quantized_for_serving(rng):
    layer, x = qnn.Experts(3, 64, 32, 8, recipe="mxfp8", rngs=nnx.Rngs(0)), normal(rng, 3, 64, dtype=jnp.float32)
    gradients = nnx.eval_shape(nnx.grad(lambda layer: layer(x, IDS, SHARES).sum()), layer)
    assert set(gradients) == {"gate_up", "gate_up_bias", "down", "down_bias"}
    served = qnn.quantize_model(layer, "mxfp4")
    assert (served.recipe, served.format) == (None, "mxfp4")
    oracle.assert_same_bytes(served.down.get_value(), jbs.quantize(layer.down[...], "mxfp4", axis=1, scale_rule="mse"))


def test_ungated_experts(rng):
    options = {"activation": squared_relu}
    layer = qnn.Experts(3, 64, 32, 8, gated=False, bias_init=RANDOM, **options, rngs=nnx.Rngs(0))
    served, x = qnn.quantize_model(layer, "mxfp4"), normal(rng, 3, 64, dtype=jnp.float32)
    variables = served.gate_up, served.down, served.gate_up_bias, served.down_bias
    rebuilt = qnn.Experts.from_weights(*(variable.get_value() for variable in variables), **options)
    assert (rebuilt.gated, rebuilt.gate_up.get_value().shape) == (False, (3, 64, 32))
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x, IDS, SHARES))(rebuilt), expected(served, x), atol=1e-3)
    with pytest.raises(ValueError, match="keeps the width"):
        qnn.Experts(3, 64, 32, gated=False, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("way", ["save", "pickle"])
def test_ungated_experts_are_stored_and_restored(rng, tmp_path, way):
    layer = qnn.Experts(
        3, 64, 32, 8, gated=False, activation=squared_relu, format="mxfp4", bias_init=RANDOM, rngs=nnx.Rngs(0)
    )
    if way == "pickle":
        restored = pickle.loads(pickle.dumps(layer))
    else:
        jbs.save(tmp_path, {name: variable.get_value() for (name,), variable in nnx.to_flat_state(nnx.state(layer))})
        restored = qnn.Experts.from_weights(**jbs.load(tmp_path), activation=squared_relu)
    assert (restored.gated, restored.hidden_features) == (False, 32)
    for name in ("gate_up", "down"):
        oracle.assert_same_bytes(*(jbs.unprepare(getattr(each, name).get_value()) for each in (restored, layer)))
    x = normal(rng, 3, 64, dtype=jnp.float32)
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x, IDS, SHARES))(restored), expected(layer, x), atol=1e-3)


def test_from_weights_quantizes_nothing_unasked():
    layer = qnn.Experts.from_weights(jbs.quantize(jnp.ones((3, 64, 64)), "mxfp4", axis=1), jnp.ones((3, 32, 8)))
    assert (type(layer.gate_up), type(layer.down)) == (qnn.QuantizedParam, nnx.Param)


def test_from_weights_checks_its_shapes():
    with pytest.raises(ValueError, match=r"\[E, K, 2H\]"):
        qnn.Experts.from_weights(jnp.ones((2, 8, 4)), jnp.ones((2, 4, 8)))
    with pytest.raises(ValueError, match="or neither"):
        qnn.Experts.from_weights(jnp.ones((2, 8, 8)), jnp.ones((2, 4, 8)), jnp.ones((2, 8)))
