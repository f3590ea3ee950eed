"""Tests that random epilogues compile for sm90, and agree with JAX running them unfused."""

import functools

import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.generators.epilogue_cases import assert_close, operands, sm90_reports
from support.generators.random_epilogues import RandomEpilogue

pytestmark = pytest.mark.parametrize("seed", marked(range(40), slow=range(2, 10), thorough=range(10, 40)))


def case(rng, seed):
    """Returns an epilogue, x, w and `x @ w`. With an odd seed, each batch entry has its own weight."""
    epilogue = RandomEpilogue(seed)
    *batch, m, n = epilogue.shape
    return epilogue, *operands(rng, (*batch, m, 200), (*batch * (seed % 2), 200, n))


@pytest.mark.nvrtc
def test_it_fuses_whole_and_compiles(rng, seed):
    epilogue, x, w, _ = case(rng, seed)
    (report,) = sm90_reports(functools.partial(jbs.matmul, epilogue=epilogue), x, w)
    assert (report.implementation, report.outside) == ("sm90", ())


def test_fused_equals_unfused(rng, generated_backend, seed):
    epilogue, x, w, y = case(rng, seed)
    results = jbs.matmul(x, w, epilogue=epilogue, out_dtype=jnp.float32, implementation=generated_backend)
    for result, expected in zip(results, epilogue.bounded(jnp.asarray(y, jnp.float32)), strict=True):
        assert_close(result, expected.value, 0.0 if expected.error is None else expected.error)
