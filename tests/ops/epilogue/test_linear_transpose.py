"""Tests `jax.linear_transpose` of an operation whose bias or fused epilogue is linear too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.derivatives import assert_agrees
from support.operands import host_normal

M, K, N, GROUPED_ROWS = 5, 32, 8, 4

# Each epilogue takes the product and an array of its shape.
EPILOGUES = {
    "no operand": lambda y, r: -y,
    "pairs, a mask and a residual": lambda y, r: jnp.tril(y + r)[:, ::2] / 3 - y[:, 1::2],
    "two results": lambda y, r: (y, 2 * y.mT),
}
# Each form has our operation and plain JAX's, as functions of an epilogue, x, w and a bias.
FORMS = {
    "apply_epilogue": (lambda f, x, w, b: jbs.apply_epilogue(f, x @ w + b[None]), lambda f, x, w, b: f(x @ w + b)),
    "matmul": (lambda f, x, w, b: jbs.matmul(x, w, epilogue=f), lambda f, x, w, b: f(x @ w)),
    "bias": (lambda f, x, w, b: jbs.matmul(x, w, bias=b, epilogue=f), lambda f, x, w, b: f(x @ w + b)),
}


def transposed(function):
    def run(x, w, bias, r):
        def linear(x, bias, r):
            return function(x, w, bias, r)

        results = jax.eval_shape(linear, x, bias, r)
        cotangents = jax.tree.map(lambda y: (np.arange(y.size) % 7 - 3).reshape(y.shape).astype(y.dtype), results)
        return jax.linear_transpose(linear, x, bias, r)(cotangents)

    return run


@pytest.fixture
def arrays(rng):
    w = jbs.quantize(host_normal(rng, K, N), "mxfp4", axis=0)
    return host_normal(rng, M, K), w, host_normal(rng, N), host_normal(rng, M, N)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", EPILOGUES)
def test_a_linear_epilogue(arrays, name, form):
    def with_epilogue(operation):
        return lambda x, w, bias, r: operation(lambda y: EPILOGUES[name](y, r), x, w, bias)

    assert_agrees(transposed, *map(with_epilogue, FORMS[form]), *arrays)


def test_rows_in_no_group_take_no_part(arrays):
    def ours(x, w, bias, r):
        return jbs.ragged_dot(x, w[None], [GROUPED_ROWS], bias=bias, epilogue=lambda y: r - y)

    def plain(x, w, bias, r):
        return jnp.where(np.arange(M)[:, None] < GROUPED_ROWS, r - (x @ w + bias), 0)

    assert_agrees(transposed, ours, plain, *arrays)


def test_an_epilogue_that_is_not_linear_is_refused_as_in_plain_jax(arrays):
    with pytest.raises(NotImplementedError, match=r"Transpose rule.*'tanh'"):
        transposed(lambda x, w, bias, r: jbs.matmul(x, w, epilogue=jnp.tanh))(*arrays)
