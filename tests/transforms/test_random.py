"""Runs random models on packed weights, against float64."""

import jax
import numpy as np
import pytest

import jax_blockscale as jbs
from support.generators.random_models import RandomModel
from support.intercepted import assert_close, in_float64
from support.oracles import oracle

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
SEEDS += [pytest.param(seed, marks=pytest.mark.thorough) for seed in range(20, 300)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_found", [True, False], ids=["quantize_params", "any axis"])
def test_random_model(seed, is_found):
    rng = np.random.default_rng(seed)
    model, format = RandomModel(rng), rng.choice(list(oracle.FORMATS))
    w, x = (rng.standard_normal(shape).astype(np.float32) / 4 for shape in (model.w_shape, model.x_shape))
    print(model.steps, format)
    q = jbs.prepare(jbs.quantize(w, format, axis=int(rng.integers(w.ndim))))
    if is_found:
        try:
            q = jbs.quantize_params(model, w, x, format=lambda *_: format)
        except ValueError as error:
            assert "multiplies by no plain leaf" in str(error)  # noqa: PT017
            print("NOT FOUND")
        else:
            print(
                "OPS",
                [
                    (r.op, r.config.get("reason"), r.config.get("prepared"))
                    for r in jbs.explain(jbs.intercept(model), q, x)
                ],
            )

    def with_gradient(model):
        return lambda w, x: (y := jax.vjp(lambda x: model(w, x), x))[0:1] + y[1](y[0])

    with jax.checking_leaks():
        got = jax.jit(with_gradient(jbs.intercept(model)))(q, x)
    assert_close(got, in_float64(with_gradient(model), q, x))
