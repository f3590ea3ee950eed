"""Indices that are out of range store nothing and give NaN if they are traced, and raise if they are not."""

import re

import jax
import numpy as np
import pytest

import jax_blockscale as jbs
from support.serving import GARBAGE, Served

LOWEST, HIGHEST = -(2**31), 2**31 - 1
COUNTS = [2, 140, 1, 0, 20, 7]  # so the offsets are 0, 2, 142, 143, 143, 163 and 170
LENGTHS, TABLE, STARTS = range(3)
# Each case changes some indices, and lists the ranges of rows that then give NaN.
DAMAGE = {
    "fewer keys than queries": ([(LENGTHS, 1, 139), (LENGTHS, 2, 0)], [(2, 143)]),
    "negative lengths": ([(LENGTHS, 0, -1), (LENGTHS, 4, LOWEST)], [(0, 2), (143, 163)]),
    "lengths past the table": ([(LENGTHS, 1, 1409), (LENGTHS, 2, HIGHEST)], [(2, 143)]),
    "an idle sequence's length": ([(LENGTHS, 3, HIGHEST), (TABLE, 3, -1)], []),
    "old pages": ([(TABLE, (1, 0), -1), (TABLE, (2, 0), 108)], [(2, 143)]),
    "new pages": ([(TABLE, (1, 9), HIGHEST), (TABLE, (4, 2), LOWEST)], [(2, 142), (143, 163)]),
    "a negative first offset": ([(STARTS, 0, -1)], [(0, 2)]),
    "a late first offset": ([(STARTS, 0, 1)], []),
    "a last offset past the tokens": ([(STARTS, 6, 201)], [(163, 200)]),
    "an offset past the tokens": ([(STARTS, 1, HIGHEST)], [(0, 142), (170, 200)]),
    "a negative offset": ([(STARTS, 5, LOWEST)], [(143, 170)]),
    "offsets that go back": ([(STARTS, 4, 141), (LENGTHS, 4, 40)], [(143, 163)]),
    "offsets that end in zeros": ([(STARTS, 5, 0), (STARTS, 6, 0)], []),
}


def damaged(served, changes):
    """Returns the indices of a step that follows one of 20 tokens each, with these changes."""
    served.step([20] * 6)
    indices = served.grow(COUNTS)
    for array, index, value in changes:
        indices[array][index] = value
    return indices


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("case", DAMAGE)
def test_traced_indices(rng, implementation, case):
    served, (changes, ranges) = Served.of(rng, implementation, "plain"), DAMAGE[case]
    indices = damaged(served, changes)
    expected = served.run(served.new_tokens(), indices)
    assert np.flatnonzero(expected.is_nan).tolist() == [row for each in ranges for row in range(*each)]
    served.model.check(served.pool)


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("setup", ["window", "shared scales"])
def test_random_damage(rng, implementation, setup):
    served = Served.of(rng, implementation, setup)
    for _ in range(2):
        served.step([0, 190, 2, 2, 2, 2])
    whole, damaged_steps = served.grow(COUNTS), 0
    served.run(served.new_tokens(), whole)
    for _ in range(20):
        lengths, table, starts = (x.copy() for x in whole)
        lengths[rng.integers(6)] -= rng.choice([0, 1, 3, 1000, -2000])
        table[rng.integers(6), rng.integers(-(-whole[0].max() // served.pool.page_size))] = rng.choice(GARBAGE[:-1])
        starts[rng.integers(7)] += rng.choice([0, 0, 1, -1, -30, 50, 300, -300])
        damaged_steps += served.run(served.new_tokens(), (lengths, table, starts)).is_nan.any()
    assert damaged_steps > 10
    served.model.check(served.pool)


X, POOL = np.ones((4, 1, 8), np.float32), jax.eval_shape(lambda: jbs.KVPool.create(3, 2, 1, 8, None))


def traced(kv_lens=(3, 1), page_indices=((0, 1), (2, -1)), cu_q_lens=(0, 2, 3), **options):
    """Traces a step whose indices are known."""
    return jax.eval_shape(
        lambda pool: jbs.ragged_paged_attention(X, X, X, pool, kv_lens, page_indices, cu_q_lens, **options), POOL
    )


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ({"cu_q_lens": [-1, 2, 3]}, "at most the 4 tokens, but cu_q_lens[0] is -1"),
        ({"cu_q_lens": [0, 2, 1]}, "cu_q_lens[2] is 1"),
        ({"cu_q_lens": np.array([0, 2, 2**32 + 3])}, "cu_q_lens[2] is 4294967299"),
        ({"kv_lens": [1, 1]}, "kv_lens[0] is 1, but must be from 2 to 4"),
        ({"kv_lens": np.uint8([3, 5])}, "kv_lens[1] is 5, but must be from 1 to 4"),
        ({"kv_lens": [3, 3]}, "page_indices[1, 1] is -1, but sequence 1 needs that page"),
        ({"page_indices": [[3, 1], [2, -1]]}, "page_indices[0, 0] is 3"),
        ({"kv_lens": [4, 1], "page_indices": [[-1, 1], [2, -1]], "window": 2}, "page_indices[0, 0] is -1"),
        ({"page_indices": np.zeros((2, 0), int)}, "kv_lens[0] is 3, but must be from 2 to 0"),
    ],
)
def test_known_indices(indices, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        traced(**indices)


def test_indices_that_are_never_read_may_be_anything():
    assert traced(kv_lens=[3, -7], page_indices=[[0, 1], [9, 9]], cu_q_lens=[0, 2, 2])[0].shape == X.shape
    assert traced(kv_lens=[4, 1], page_indices=[[-1, 1], [2, 99]], window=1)[0].shape == X.shape


def test_a_known_index_is_refused_beside_traced_ones():
    def step(pool, table, kv_lens=None, cu_q_lens=None):
        return jbs.ragged_paged_attention(X, X, X, pool, kv_lens or table[0], table, cu_q_lens or table.ravel()[:3])

    table = np.zeros((2, 2), np.int32)
    with pytest.raises(ValueError, match=r"kv_lens\[1\] is 5"):
        jax.eval_shape(lambda pool, table: step(pool, table, kv_lens=[1, 5]), POOL, table)
    with pytest.raises(ValueError, match=r"cu_q_lens\[2\] is 5"):
        jax.eval_shape(lambda pool, table: step(pool, table, cu_q_lens=[0, 1, 5]), POOL, table)
