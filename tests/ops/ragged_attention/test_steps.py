"""Checks the contract of `ragged_paged_attention` on every back end. Each setup compiles one program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.cases import marked
from support.serving import SETUPS, Served, compiled_step, pool_of, skip_without_kernel

pytestmark = pytest.mark.slow_on("reference")
THOROUGH = pytest.mark.thorough


@pytest.mark.parametrize("setup", SETUPS)
def test_mixed_steps(rng, implementation, setup):
    Served.of(rng, implementation, setup).serve()


@pytest.mark.parametrize(
    ("format", "page_size", "head_dim", "options"),
    [
        ("mxfp6", 7, 96, {"heads": 6, "window": 129}),
        ("mxint8", 256, 32, {"heads": 2, "has_sinks": True}),
        pytest.param("fp8_row", 32, 256, {"heads": 2, "drafts": 16}, marks=THOROUGH),
        pytest.param("fp8_1x128", 48, 160, {"dtype": jnp.float32}, marks=THOROUGH),
        pytest.param("mxfp8_e5m2", 2, 64, {"heads": 32, "logits_soft_cap": 1.0}, marks=THOROUGH),
        pytest.param("mxfp6_e3m2", 1024, 128, {"window": 1}, marks=THOROUGH),
    ],
)
def test_other_formats(rng, implementation, format, page_size, head_dim, options):
    Served(rng, implementation, pool_of(format, page_size, head_dim=head_dim), **options).serve()


@pytest.mark.parametrize("dtype", [jnp.float16, pytest.param(jnp.float32, marks=THOROUGH)])
def test_an_unquantized_pool_keeps_the_bits_of_its_dtype(rng, implementation, dtype):
    Served(rng, implementation, pool_of(None, 64, dtype=dtype), dtype=dtype).serve()


@pytest.mark.parametrize(
    ("format", "head_dim", "value_dim"), [(None, 192, 128), ("mxfp8", 512, 512), ("mxfp4", 24, 80)]
)
def test_wide_and_unequal_heads(rng, implementation, format, head_dim, value_dim):
    skip_without_kernel(implementation, head_dim)
    Served(rng, implementation, pool_of(format, 64, 1, head_dim, value_dim=value_dim), heads=2).serve()


@pytest.mark.parametrize(
    ("format", "head_dim", "value_dim", "options"),
    [
        (None, 576, 512, {}),
        ("fp8_1x128", 576, 512, {"heads": 2, "drafts": 4}),
        ("nvfp4", 576, 512, {"heads": 3, "scale": 0.05}),
        ("mxfp4", 56, 40, {"window": 70, "has_sinks": True}),
        pytest.param("mxfp8", 576, 512, {"heads": 16}, marks=THOROUGH),
        pytest.param("fp8_128x128", 64, 64, {}, marks=THOROUGH),
    ],
)
def test_latent(rng, implementation, format, head_dim, value_dim, options):
    skip_without_kernel(implementation, head_dim, latent=True)
    pool = pool_of(format, 64, 1, head_dim, value_dim=value_dim, latent=True)
    Served(rng, implementation, pool, **options).serve()


def test_one_program_takes_any_mix(rng, implementation):
    served, step = Served.of(rng, implementation, "plain"), compiled_step(implementation)
    served.step([1, 0, 0, 0, 0, 0])
    programs = step._cache_size()
    for _ in range(5):
        served.step(rng.multinomial(rng.integers(served.tokens + 1), rng.dirichlet([0.3] * 6)))
    assert step._cache_size() == programs


@pytest.mark.parametrize("setup", marked(SETUPS, thorough=["narrow window", "drafts"]))
def test_the_stored_bytes_are_those_of_a_cache(rng, implementation, setup):
    served = Served.of(rng, implementation, setup)
    counts = np.array([3, 0, 140, 1, 20, 9])
    query, key, value = served.new_tokens()
    key, value = (x * (2.0 ** rng.integers(-12, 12, (*x.shape[:2], 1))).astype(x.dtype) for x in (key, value))
    indices = _, table, starts = served.grow(counts)
    served.call((query, key, value), indices, mask=served.random_mask())

    rows = (starts[:-1, None] + np.arange(counts.max())).clip(max=served.tokens - 1)
    sizes = len(counts), counts.max(), served.pool.kv_heads, served.pool.head_dim, served.pool.format
    cache = jbs.KVCache.create(*sizes).append(key[rows], value[rows], counts, implementation="reference")
    sequences, positions = np.nonzero(np.arange(counts.max()) < counts[:, None])
    columns, slots = divmod(positions, served.pool.page_size)
    for ours, theirs in zip(*(jax.tree.leaves((x._keys, x._values)) for x in (served.pool, cache)), strict=True):
        ours, theirs = (
            np.asarray(ours)[table[sequences, columns], :, slots],
            np.asarray(theirs)[sequences, :, positions],
        )
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("setup", ["plain", "window"])
@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
def test_nan_stays_in_its_sequence(rng, implementation, setup, operand):
    served = Served.of(rng, implementation, setup)
    for counts in [5, 1, 140, 3, 30, 1], [1, 1, 1, 1, 1, 1], [30, 9, 2, 0, 130, 4]:
        tokens = served.new_tokens()
        indices = *_, starts = served.grow(counts)
        for x in tokens:
            x[starts[-1] :] = np.nan  # the rows of padding
        for sequence in (1, 4):
            tokens[operand][starts[sequence] : starts[sequence + 1]] = np.nan
        expected = served.run(tokens, indices)
        assert sum(result is None for _, result in expected.sequences) == 2


def test_keys_before_the_window_may_hold_anything(rng, implementation):
    served = Served.of(rng, implementation, "window")
    # The first tokens are never stored, so NaN lies in the page and in the tile where each window starts.
    served.grow([1, 2, 100, 31, 0, 0])
    for _ in range(6):
        served.run(served.new_tokens(), served.grow([50, 50, 50, 50, 0, 0]))
    served.step([1, 140, 3, 20, 0, 0])


def test_sequences_share_the_pages_of_a_prefix(rng, implementation):
    served = Served.of(rng, implementation, "plain")
    served.step([160, 0, 0, 0, 0, 0])
    served.table[1:4], served.lengths[1:4] = served.table[0], [160, 32, 144]
    served.step([1, 140, 5, 1, 0, 0])
    served.model.check(served.pool)


def test_a_query_that_sees_no_key_gives_zeros(rng, implementation):
    served = Served.of(rng, implementation, "narrow window")
    mask = np.zeros((served.tokens, served.drafts), bool)
    out, residual = served.call(served.new_tokens(), served.grow([1, 0, 150, 9, 0, 0]), mask)
    assert not np.asarray(out).any()
    assert np.isneginf(residual).all()
