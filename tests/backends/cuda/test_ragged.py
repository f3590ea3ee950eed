"""Checks that a ragged step's kernels compile without spills and, on a GPU, how they share out large steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.gpu.kernel_variants import build
from support.marks import on
from support.operands import abstract
from support.serving import GARBAGE, Served, compiled_step


@pytest.fixture(params=[on("sm90"), on("sm80")])  # the other back ends share sm80's kernels
def backend(request):
    return request.param


def abstract_step(tokens, format):
    pool = jax.eval_shape(lambda: jbs.KVPool.create(4096, 64, 8, 128, format))
    indices = (abstract(*shape, dtype=jnp.int32) for shape in [(64,), (64, 64), (65,)])
    return *(abstract(tokens, heads, 128) for heads in (32, 8, 8)), pool, *indices


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "tokens", "format", "window"),
    [
        ("sm90", 576, "mxfp8", None),
        pytest.param("sm90", 64, "nvfp4", None, marks=pytest.mark.thorough),
        pytest.param("sm80", 576, None, 128, marks=pytest.mark.slow),
    ],
)
def test_a_step_is_one_call_with_no_spills_to_speak_of(target, tokens, format, window):
    """A split keeps its place in the batch on the stack, outside the loop over keys."""
    step = functools.partial(jbs.ragged_paged_attention, window=window)
    (report,), spilled = build(target, step, *abstract_step(tokens, format))
    assert (report.implementation, report.config["flash"] is None) == (target, tokens == 64)
    assert spilled <= 64 * bool(report.config["decode"]["splits"])


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_donated_pool_is_not_copied(backend, format):
    arguments = abstract_step(576, format)
    memory = compiled_step(backend).lower(*arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes == arguments[3].nbytes
    assert memory.temp_size_in_bytes < arguments[3].nbytes / 8


@pytest.mark.parametrize("capacity", [96, 1400], ids=["whole sequences", "split keys"])
def test_more_sequences_than_the_plan_kernel_has_ctas(rng, backend, capacity):
    """The second and third steps have offsets, lengths and pages out of range, scattered among the others."""
    pool, sequences = jbs.KVPool.create(4000, 16, 1, 64, None), 1100
    served = Served(rng, backend, pool, tokens=2600, sequences=sequences, capacity=capacity)
    for faults in 0, 10, 10:
        lengths, table, starts = served.grow(rng.choice([0, 1, 3, 16, 17], sequences, p=[0.4, 0.46, 0.1, 0.02, 0.02]))
        for indices in lengths, table[:, 0]:
            indices[rng.integers(0, sequences, faults)] = rng.choice(GARBAGE[:-1], faults)
        starts[rng.integers(1, sequences, faults)] += rng.choice([-9, 5, 10**6], faults).astype(np.int32)
        expected = served.run(served.new_tokens(), (lengths, table, starts))
        assert expected.is_nan.any() == bool(faults)
        served.model.check(served.pool)


@pytest.mark.parametrize(
    ("format", "heads", "options"), [(None, 24, {}), ("mxfp4", 16, {"window": 500, "drafts": 5, "has_sinks": True})]
)
def test_ctas_that_take_many_work_tiles_of_uneven_cost(rng, backend, format, heads, options):
    pool = jbs.KVPool.create(80, 64, 2, 64, format)
    served = Served(rng, backend, pool, heads=heads, tokens=1900, sequences=7, capacity=2048, **options)
    for counts in [700, 17, 0, 129, 1, 1000, 40], [1, 300, 900, 16, 128, 513, 5]:
        served.step(counts)
    served.model.check(served.pool)
