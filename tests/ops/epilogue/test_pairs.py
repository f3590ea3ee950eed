"""An epilogue may mix neighbouring columns, as RoPE does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.operands import abstract, abstract_weight, normal, random_weight
from support.oracles import oracle

HEADS, SIZE = 3, 24
N = HEADS * SIZE


def stacked(xp, y, cos, sin):
    a, b = y[..., ::2], y[..., 1::2]
    return xp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(y.shape)


def by_head(xp, y, cos, sin):
    heads = y.reshape(len(y), HEADS, SIZE)
    return stacked(xp, heads, cos[:, None, : SIZE // 2], sin[:, None, : SIZE // 2])


def concatenated(xp, y, cos, sin):
    a, b = y[..., ::2, None], y[..., 1::2, None]
    return xp.concatenate([b, a * cos[..., None]], -1).reshape(y.shape) + y


def halves_first(xp, y, cos, sin):
    return xp.stack([y[:, ::2] * cos, sin])


EPILOGUES = pytest.mark.parametrize("epilogue", [stacked, by_head, concatenated, halves_first])


@EPILOGUES
@pytest.mark.slow_on("host")
def test_values(epilogue_backend, rng, epilogue):
    y, cos, sin = (normal(rng, 5, n, dtype=jnp.float32) for n in (N, N // 2, N // 2))
    got = jbs.apply_epilogue(lambda y: epilogue(jnp, y, cos, sin), y, implementation=epilogue_backend)
    np.testing.assert_allclose(got, epilogue(np, *map(oracle.values, (y, cos, sin))), rtol=0, atol=4e-6)


@pytest.mark.parametrize("m", [1, 130])
def test_in_a_matmul_and_its_gradient(implementation, rng, m):
    x, w, angles = (
        normal(rng, m, 64, dtype=jnp.float32),
        random_weight(rng, "mxfp4", 64, N),
        rng.normal(size=(m, N // 2)),
    )
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def run(x):
        return jbs.matmul(x, w, epilogue=lambda y: stacked(jnp, y, cos, sin), implementation=implementation)

    y, pull = jax.vjp(run, x)
    expected = oracle.Product(x, w)
    expected.exact = stacked(np, expected.exact, cos, sin)
    expected.bound = 2 * (expected.bound[:, ::2] + expected.bound[:, 1::2]).repeat(2, axis=1)
    expected.assert_is(y)
    cotangent = normal(rng, m, N, dtype=jnp.float32)
    oracle.assert_product(*pull(cotangent), stacked(np, oracle.values(cotangent), cos, -sin), oracle.values(w).T)


@EPILOGUES
@pytest.mark.nvrtc
def test_it_fuses(epilogue):
    def run(x, w, cos, sin):
        return jbs.matmul(x, w, epilogue=lambda y: epilogue(jnp, y, cos, sin))

    tables = [abstract(2, N // 2, dtype=jnp.float32)] * 2
    (report,) = jbs.explain(run, abstract(2, 64), abstract_weight("mxfp4", 64, N), *tables, target="sm90")
    assert "interleave" in report.fused
    assert not report.outside


@pytest.mark.nvrtc
def test_intercept_finds_a_norm_before_and_rope_after():
    def model(w, h, cos, sin):
        return by_head(jnp, h * jax.lax.rsqrt((h * h).sum(-1, keepdims=True)) @ w, cos, sin)

    arguments = abstract_weight("mxfp4", 64, N), *(abstract(2, n, dtype=jnp.float32) for n in (64, SIZE, SIZE))
    (report,) = jbs.explain(jbs.intercept(model), *arguments, target="sm90")
    assert {"reduce_sum", "rsqrt", "interleave"} <= {*report.fused}
