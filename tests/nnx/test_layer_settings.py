"""Each layer runs forward and backward on empty inputs, in 64-bit mode, and on an explicit mesh of one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale.nnx as qnn
from jax_blockscale import linen

# Every weight is a half and every input a one, which all formats hold, so each result is known exactly.
HALVES = nnx.initializers.constant(0.5)


def options(spec):
    metadata = {"out_sharding": spec} if jax.sharding.get_abstract_mesh().axis_names else {}
    return {"kernel_init": HALVES, "kernel_metadata": metadata, "rngs": nnx.Rngs(0)}


def general():
    stock = nnx.LinearGeneral((4, 8), (2, 4), axis=(-2, -1), **options(("data", None, "model", None)))
    layer = qnn.quantize_model(stock, "mxfp4")
    return lambda x: layer(x.reshape(len(x), 4, 8)).reshape(len(x), 8)


def einsum():
    return qnn.quantize_model(nnx.Einsum("tk,nk->tn", (8, 32), **options(("model", None))), "mxfp4")


def experts(**formats):
    layer = qnn.Experts(2, 32, 32, 8, activation=lambda y: y[..., ::2] / 16, **formats, **options(("model",)))
    return lambda x: layer(x, np.ones((len(x), 1), int), jnp.ones((len(x), 1), x.dtype))


def dense():
    layer = linen.Dense(8, format="mxfp4", kernel_init=HALVES)
    variables = layer.init(jax.random.key(0), jnp.ones((0, 32), jnp.float32))
    return lambda x: layer.apply(variables, x)


LAYERS = {
    "linear": lambda: qnn.Linear(32, 8, format="mxfp4", **options((None, "model"))),
    "linear with a recipe": lambda: qnn.Linear(32, 8, recipe="mxfp8", **options((None, "model"))),
    "general": general,
    "einsum": einsum,
    "experts": lambda: experts(format="mxfp4"),
    "experts with a recipe": lambda: experts(recipe="mxfp8"),
    "dense": dense,
}


def one_device():
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    return jax.set_mesh(jax.make_mesh((1, 1), ("data", "model"), explicit, devices=jax.devices()[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize(
    ("setting", "m"),
    [(contextlib.nullcontext, 0), (lambda: jax.enable_x64(True), 2), (one_device, 2)],
    ids=["empty", "64-bit", "one device"],
)
def test_forward_and_backward(make, setting, m):
    def both(x):
        y, backward = jax.vjp(layer, x)
        return y, *backward(jnp.ones_like(y))

    with setting():
        layer = make()
        y, gradient = jax.jit(both)(jnp.ones((m, 32), jnp.float32))
    np.testing.assert_array_equal(y, np.full((m, 8), 16, np.float32), strict=True)
    np.testing.assert_array_equal(gradient, np.full((m, 32), 4, np.float32), strict=True)
