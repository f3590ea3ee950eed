"""Tests `moe` on experts that have no gate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.derivatives import NESTINGS, assert_agrees, gradients, plain_moe
from support.operands import host_normal


def squared_relu(y):
    return jax.nn.relu(y) ** 2


def moe(x, up, down, weights, up_bias, down_bias, ids, activation=squared_relu, **options):
    biases = {"gate_up_bias": up_bias, "down_bias": down_bias}
    return jbs.moe(x, up, down, ids, weights, activation=activation, precision="highest", **biases, **options)


def arrays(rng, format, hidden=33):
    weights = [host_normal(rng, 3, 16, hidden) / 4, host_normal(rng, 3, hidden, 16) / 4]
    weights = [jbs.quantize(w, format, axis=1) if format else w for w in weights]
    biases = host_normal(rng, 3, hidden), host_normal(rng, 3, 16)
    return host_normal(rng, 7, 16), *weights, host_normal(rng, 7, 2), *biases, rng.integers(-1, 4, (7, 2))


def test_against_float64(rng, implementation):
    ours = functools.partial(moe, implementation=implementation)
    assert_agrees(lambda f: f, ours, functools.partial(plain_moe, squared_relu), *arrays(rng, "nvfp4"))


@pytest.mark.parametrize(
    ("format", "transform"),
    [
        ("mxfp4", gradients(0, 3, 4, 5)),
        pytest.param(None, gradients(0, 1, 2, 3, 4, 5), marks=pytest.mark.slow),
        pytest.param(None, NESTINGS["jvp of grad"], marks=pytest.mark.slow),
    ],
    ids=["frozen", "trained", "jvp of grad"],
)
def test_gradients(rng, format, transform):
    assert_agrees(transform, moe, functools.partial(plain_moe, squared_relu), *arrays(rng, format))


def test_the_activation_keeps_its_derivative_at_zero():
    def total(x):
        up, down, ids = jnp.ones((1, 2, 2)), jnp.ones((1, 2, 1)), np.array([0])
        return jbs.moe(x, up, down, ids, jnp.ones(1), activation=jax.nn.relu).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(jnp.array([1.0, -1.0])), [0, 0])


@pytest.mark.slow
def test_the_activation_fuses(rng):
    x, up, down, *rest = arrays(rng, "mxfp4", hidden=64)
    reports = jbs.explain(moe, x, *(jbs.prepare(w, target="sm90") for w in (up, down)), *rest, target="sm90")
    first, _ = (report for report in reports if report.op == "ragged_dot")
    assert {"max", "integer_pow"} <= {*first.fused}
    assert not first.outside


def test_errors_say_which_shapes_go_with_which_activations(rng):
    x, up, down, weights, up_bias, down_bias, ids = arrays(rng, None, hidden=8)
    with pytest.raises(ValueError, match=r"need one of shape \(3, 16, 16\).*ungated.*keeps the width"):
        moe(x, up, down, weights, None, None, ids, activation=jbs.swiglu)
    with pytest.raises(ValueError, match=r"for a gated activation, gate_up must be \[E, K, 2H\]"):
        moe(x, up, down, weights, None, None, ids, activation=lambda y: jbs.swiglu(y, limit=7.0))
    with pytest.raises(ValueError, match=r"must turn \(14, 16\) into one array of shape \(14, 8\)"):
        moe(x, (up, up), down, weights, None, None, ids)
    with pytest.raises(ValueError, match="not a pair, since the experts are ungated"):
        moe(x, up, down, weights, (up_bias, up_bias), down_bias, ids)
