"""Runs random models on packed weights, and their gradients, against float64."""

import contextlib

import jax
import numpy as np
import pytest

import jax_blockscale as jbs
from support.generators.random_models import RandomModel
from support.intercepted import assert_close, in_float64
from support.oracles import oracle

SEEDS = [pytest.param(seed, marks=pytest.mark.slow if seed < 16 else pytest.mark.thorough) for seed in range(300)]


def with_gradient(model):
    def run(w, x):
        y, pullback = jax.vjp(lambda x: model(w, x), x)
        return y, pullback(y)

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_random_model(seed):
    rng = np.random.default_rng(seed)
    model, format = RandomModel(rng), rng.choice(list(oracle.FORMATS))
    w, x = (rng.standard_normal(shape).astype(np.float32) / 4 for shape in (model.w_shape, model.x_shape))
    print(*model.steps, format, sep="\n")
    # Blocks along any axis must give the right result, by expanding the weight if need be.
    q = jbs.prepare(jbs.quantize(w, format, axis=int(rng.integers(w.ndim))))
    if seed % 3:
        with contextlib.suppress(ValueError):  # the product has K = 1, or `vmap` of a `cond` has repeated the weight
            q = jbs.quantize_params(model, w, x, format=lambda *_: format)
    with jax.checking_leaks():
        got = jax.jit(with_gradient(jbs.intercept(model)))(q, x)
    assert_close(got, in_float64(with_gradient(model), q, x))
