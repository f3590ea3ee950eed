"""Makes matmuls that every back end gets exactly right, so that tests see the epilogue's own error."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.oracles import oracle


def eighths(rng, *shape, dtype=jnp.float32):
    """Returns multiples of 1/8 in [-2, 2], which bfloat16, float16 and float32 all hold exactly."""
    return jnp.asarray((rng.integers(-16, 17, shape) / 8).astype(dtype))


def operands(rng, x_shape, w_shape, format="mxfp4"):
    """Returns x, a prepared w, and `x @ w` in float64, which holds multiples of 1/64, mostly within [-4, 4]."""
    *batch, k, n = w_shape
    keep = rng.random(x_shape) < 24 / max(k, 1)
    x = jnp.asarray((keep * rng.integers(-2, 3, x_shape) / 8).astype(jnp.bfloat16))
    block, one = {"mxfp4": (32, 127), "nvfp4": (16, 0x38)}[format]
    blocks = -(-k // block)
    data = rng.integers(0, 256, (*batch, n, blocks * block // 2), np.uint8)
    w = jbs.prepare(jbs.from_packed(data, np.full((*batch, n, blocks), one, np.uint8), format, length=k)).mT
    return x, w, oracle.values(x) @ oracle.values(w)


def assert_close(result, expected, error=None):
    """Checks that each leaf of `result` is within `error` of `expected`, before its own rounding.

    The default is the 1e-5 by which transcendental functions may be off.
    """
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for got, exact in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        assert got.shape == np.shape(exact)
        if not jnp.issubdtype(got.dtype, jnp.floating):
            np.testing.assert_array_equal(got, exact)
            continue
        rounding, got, exact = float(jnp.finfo(got.dtype).eps) / 2, oracle.values(got), oracle.values(exact)
        with np.errstate(invalid="ignore"):
            bound = 1e-5 * np.maximum(1, np.abs(exact)) if error is None else oracle.values(error)
            near = np.abs(got - exact) <= bound + rounding * (np.abs(exact) + bound)
        right = np.where(np.isfinite(exact), near, (got == exact) | np.isnan(got) & np.isnan(exact))
        first = tuple(np.argwhere(~right)[0]) if not right.all() else None
        assert first is None, f"{(~right).sum()} of {right.size} wrong; at {first}, {got[first]} for {exact[first]}"


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def swiglu(y):
    return y[..., ::2] * sigmoid(y[..., ::2]) * y[..., 1::2]


def sm90_reports(function, *arguments):
    """Compiles `function` for Hopper, and returns the reports of `explain`."""
    return jbs.explain(function, *arguments, target="sm90")
