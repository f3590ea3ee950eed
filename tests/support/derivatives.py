"""Compares the derivatives of our operations with those of plain JAX in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

import jax_blockscale as jbs
from support.oracles import oracle


def assert_agrees(transform, ours, plain, *arrays, tolerance=2e-5):
    """Checks `transform(ours)` on `arrays` against `transform(plain)` on their float64 values."""
    got = jax.jit(transform(ours))(*arrays)
    wide = [oracle.values(x) if isinstance(x, jbs.QuantizedArray) or x.dtype.kind != "i" else x for x in arrays]
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("allow"):
        expected = jax.tree.map(np.asarray, jax.jit(transform(plain))(*wide))
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(oracle.values(one), other, rtol=0, atol=tolerance * np.abs(other).max(initial=0))


def equations(function, *arguments):
    """Returns the equations of `function` that are not dead, with those of the jaxprs in their parameters."""

    def within(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from within(inner)

    traced = jax.make_jaxpr(function)(*arguments)
    return list(within(dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[0]))


def kept_for_backward(function, *arguments):
    """Returns the types of the residuals of `function`."""
    return jax.tree.leaves(jax.eval_shape(lambda *some: jax.vjp(function, *some)[1], *arguments))


def loss(function):
    """Returns a scalar loss of `function`'s results, whose cotangents differ from element to element."""

    def total(*arrays):
        leaves = jax.tree.leaves(function(*arrays))
        return sum(
            (y.ravel() * (np.arange(y.size) % 7 - 3).astype(y.dtype) + y.ravel() ** 2 / 64).sum() for y in leaves
        )

    return total


def gradients(*argnums):
    """Returns the transformation that takes a function to the gradients of its `loss`."""
    return lambda function: jax.grad(loss(function), argnums)


def _scanned(layer):
    def stack(x, w, *rest):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(layer)(x, w, *rest), None), x, length=2)[0]

    return stack


def _hessian_times_vector(layer):
    return lambda x, w, *rest: jax.jvp(lambda x, w: gradients(0, 1)(layer)(x, w, *rest), (x, w), (x * x, w * w))


def mapped(layer, axes):
    """Returns `layer` under `vmap`. Each leading argument that `axes` maps is stacked with half of itself."""

    def over_stacks(*arrays):
        stacks = [x if axis is None else jnp.stack([x, x / 2]) for x, axis in zip(arrays, axes, strict=False)]
        return jax.vmap(lambda *some: layer(*some, *arrays[len(axes) :]), axes)(*stacks)

    return over_stacks


# These transformations take a function of `(x, w, bias, *rest)`.
NESTINGS = {
    "jvp": lambda f: lambda x, w, b, *rest: jax.jvp(lambda *some: f(*some, *rest), (x, w, b), (x * x, w * w, b * b)),
    "grad of vmap over x": lambda f: gradients(0, 1, 2)(mapped(f, (0, None))),
    "grad of vmap over the bias": lambda f: gradients(0, 1, 2)(mapped(f, (None, None, 0))),
    "vmap over w of grad": lambda f: mapped(gradients(0, 1, 2)(f), (None, 0)),
    "grad of scan of checkpoint": lambda f: gradients(0, 1, 2)(_scanned(f)),
    "jvp of grad": _hessian_times_vector,
    "grad of grad": lambda f: gradients(0, 1)(gradients(0, 1)(f)),
}


def plain_moe(activation, x, gate_up, down, weights, gate_up_bias, down_bias, ids):
    """Computes `moe` in plain JAX. A choice of an expert that does not exist adds nothing."""
    hidden = activation((jnp.einsum("tk,tckh->tch", x, gate_up[ids]) + gate_up_bias[ids]).reshape(ids.size, -1))
    results = jnp.einsum("tch,tchn->tcn", hidden.reshape(*ids.shape, -1), down[ids]) + down_bias[ids]
    return jnp.where(((ids >= 0) & (ids < len(down)))[..., None], results * weights[..., None], 0).sum(1)
