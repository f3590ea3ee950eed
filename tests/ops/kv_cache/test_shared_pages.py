"""Checks that sequences that share, swap and copy pages attend to their own tokens, or else to NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_blockscale as jbs
from support import meshes
from support.operands import host_normal, normal
from support.oracles.attention_oracle import Attention, precision

HEAD_DIM = 32


class Sequences:
    """A `Sequences` holds a paged cache, and the values that each of its sequences should attend to.

    Keys are zero and values are small integers, so a query gives the mean of the values that it sees.
    """

    def __init__(self, rng, implementation, batch, capacity, **options):
        self.rng, self.cache = rng, jbs.KVCache.create(batch, capacity, 1, HEAD_DIM, None, **options)
        self.values = [np.zeros((0, HEAD_DIM))] * batch
        self.implementation = implementation

    @property
    def table(self):
        return np.array(self.cache.page_table)

    def append(self, counts, tokens=6):
        new = self.rng.integers(-100, 100, (len(counts), tokens, 1, HEAD_DIM)).astype(np.float32)
        self.cache = self.cache.append(0 * new, new, np.asarray(counts), implementation=self.implementation)
        self.values = [np.concatenate([self.values[i], new[i, :count, 0]]) for i, count in enumerate(counts)]
        return self

    def replace(self, lengths=None, table=None, parents=None):
        """Makes each sequence a prefix of its parent, which by default is itself."""
        values = self.values if parents is None else [self.values[parent] for parent in parents]
        lengths = [*map(len, values)] if lengths is None else lengths
        self.values = [own[:length] for own, length in zip(values, lengths, strict=True)]
        self.cache = self.cache.replace(lengths=np.asarray(lengths), page_table=table)
        return self

    def lost(self):
        """Returns the sequences that attend to NaN, having checked all the others."""
        assert self.cache.lengths.tolist() == [*map(len, self.values)]
        out = np.asarray(self.cache.attend(np.ones((len(self.values), 1, 1, HEAD_DIM), np.float32)))[:, 0, 0]
        is_lost = np.isnan(out).all(axis=1)
        for i in np.flatnonzero(~is_lost):
            seen = self.values[i][-(self.cache.window or self.cache.capacity) :]
            np.testing.assert_allclose(out[i], seen.sum(axis=0) / max(len(seen), 1), atol=1e-3, err_msg=f"{i}")
        return np.flatnonzero(is_lost).tolist()


@pytest.fixture
def sequences(rng, epilogue_backend):
    """Returns a maker of two sequences of three pages of four tokens, on each back end that appends in its own way."""
    return functools.partial(Sequences, rng, epilogue_backend, batch=2, capacity=12, page_size=4, num_pages=7)


def test_one_sequence_goes_on_in_a_shared_page(sequences):
    both = sequences().append([6, 0]).replace(table=[[0, 1, 2], [0, 1, 5]], parents=[0, 0])
    assert both.append([1, 0]).lost() == []
    assert both.append([0, 4]).lost() == [1]
    assert both.append([4, 1]).lost() == [1]

    both.cache = both.cache.copy_pages([1], [4])
    assert both.replace(table=[[0, 1, 2], [0, 4, 5]]).lost() == [1]
    assert both.replace([11, 6]).append([1, 5]).lost() == []


def test_a_sequence_that_is_cut_back_into_a_shared_page(sequences):
    for length in (0, 3):
        both = sequences().append([6, 0]).replace([6, 4], [[0, 1, 2], [0, 4, 5]], parents=[0, 0]).append([1, 2])
        assert both.replace([length, 6]).append([1, 1]).lost() == [0]
        assert both.replace([length, 0]).append([6, 0]).lost() == []


def test_a_sequence_that_is_lengthened_over_dropped_tokens(sequences):
    both = sequences().append([6, 0])
    dropped = both.values[0]
    both.replace([5, 5], [[0, 1, 2], [0, 1, 5]], parents=[0, 0]).values[1] = dropped
    assert both.replace([5, 6]).append([1, 1]).lost() == [0]


def test_an_empty_page_that_is_mapped_twice(sequences):
    assert sequences().replace(table=[[0, 1, 2], [0, 4, 5]]).append([3, 3]).lost() == [1]
    both = sequences().replace(table=[[0, 3, 3], [3, 4, 4]])
    assert both.append([4, 6]).append([0, 2]).lost() == []
    assert both.append([1, 1]).lost() == [0, 1]
    assert both.replace([4, 8]).lost() == []


def test_a_ring_does_not_wrap_onto_a_shared_page(sequences):
    both = sequences(window=12).append([6, 0]).replace([6, 4], [[0, 1, 2], [0, 4, 5]], parents=[0, 0])
    assert both.append([6, 2]).lost() == []
    assert both.append([2, 1]).lost() == [0]
    both.cache = both.cache.copy_pages([0], [6])
    assert both.replace([12, 7], [[6, 1, 2], [0, 4, 5]]).append([6, 6]).lost() == []


def test_what_was_overwritten_or_refused_follows_the_pages(sequences):
    both = sequences(window=8).append([30, 5], tokens=30)
    assert both.replace(table=both.table[::-1], parents=[1, 0]).lost() == []
    assert both.append([6, 6]).lost() == []
    assert both.replace([32, 11], both.table[::-1], parents=[1, 0]).lost() == []
    assert both.replace([11, 31], both.table[::-1], parents=[1, 0]).lost() == [1]

    both = sequences().append([6, 0]).replace(table=[[0, 1, 2], [0, 1, 5]], parents=[0, 0]).append([0, 1])
    assert both.replace(table=both.table[::-1], parents=[1, 0]).lost() == [0]


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("window", [None, 6])
def test_random_appends_forks_and_truncations(rng, epilogue_backend, window):
    """A sequence may be lost only for a reason that `may_be_lost` tracks. The capacity ends inside a page."""
    batch, capacity, page_size, pages, tokens = 3, 11, 3, 16, 4
    state = Sequences(rng, epilogue_backend, batch, capacity, page_size=page_size, num_pages=pages, window=window)
    may_be_lost, refusals, checked = np.zeros(batch, bool), 0, 0

    def free_pages():
        return rng.permutation(np.setdiff1d(np.arange(pages), state.table))

    for _ in range(60 if epilogue_backend == "host" else 400):
        table, lengths, before = state.table, np.array([*map(len, state.values)]), state.lost()
        action, one, other = rng.integers(10), *rng.permutation(batch)[:2]
        column, parents = rng.integers(table.shape[1]), np.arange(batch)
        if action < 4:
            counts = rng.integers(tokens + 1, size=batch) * rng.integers(2, size=batch)
            for i in range(batch):
                positions = lengths[i] + np.arange(counts[i])
                written = table[i, positions % capacity // page_size]
                is_shared = any(page < 0 or (table == page).sum() > 1 for page in written)
                may_be_lost[i] |= is_shared or (window is None and (positions >= capacity).any())
            after = state.append(counts, tokens).lost()
            assert all(counts[i] for i in set(after) ^ set(before))
            refusals += len(set(after) - set(before))
        elif action == 4:  # drops tokens, which a ring may then miss
            lengths[one] = rng.integers(max(lengths[one] - 7, 0), lengths[one] + 1)
            may_be_lost[one] |= window is not None and len(state.values[one]) > capacity
            state.replace(lengths)
        elif action == 5:  # reuses a slot
            lengths[one], may_be_lost[one] = 0, False
            state.replace(lengths)
            table[one] = free_pages()[: table.shape[1]]
            state.replace(table=table)
        elif action == 6 and not may_be_lost[other]:  # forks into an emptied slot
            lengths[one], may_be_lost[one], parents[one] = 0, False, other
            state.replace(lengths)
            table[one], lengths[one] = table[other], lengths[other]
            state.replace(lengths, table, parents)
        elif action == 7:  # gives a sequence its own copy of a page
            target = free_pages()[0]
            state.cache = state.cache.copy_pages(table[one, column], target)
            table[one, column] = target
            state.replace(table=table)
        elif action == 8 and column * page_size >= lengths[one]:  # maps any page, or none, ahead of a sequence
            table[one, column] = rng.integers(-1, pages)
            state.replace(table=table)
        elif action == 9 and not may_be_lost.any():
            parents = rng.permutation(batch)
            state.replace(table=table[parents], parents=parents)
        assert may_be_lost[state.lost()].all()
        checked += sum(len(values) > 0 for values in state.values) - len(state.lost())
    assert refusals > 0
    assert checked > 50


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_fork_under_jit(rng, implementation, format):
    query = host_normal(rng, 3, 2, 1, 2, 64, dtype=jnp.bfloat16)[0]
    _, key, value = host_normal(rng, 3, 2, 9, 2, 64, dtype=jnp.bfloat16)
    key[1, :6], value[1, :6] = key[0, :6], value[0, :6]

    @functools.partial(jax.jit, donate_argnums=0)
    def fork(cache):
        table = cache.page_table
        cache = cache.copy_pages(table[0, 1], table[1, 1])
        return cache.replace(lengths=cache.lengths.at[1].set(6), page_table=table.at[1, 0].set(table[0, 0]))

    cache = fork(jbs.KVCache.create(2, 12, 2, 64, format, page_size=4).append(key, value, [6, 0]))
    cache = cache.append(key[:, 6:], value[:, 6:], implementation=implementation)
    out = cache.attend(query, implementation=implementation)
    stored = (jbs.quantize(x, format, tensor_scale="row") if format else x for x in (key, value))
    Attention.of(query, *stored).check(out, precision(implementation))


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_copy_pages_reads_first_and_skips_what_is_outside_the_pool(rng, format):
    x = normal(rng, 2, 6, 2, 32)
    cache = jbs.KVCache.create(2, 6, 2, 32, format, page_size=2).append(x, -x)
    copied = cache.copy_pages([[0, 1, 3, 4], [-1, 5, 6, 5]], [[1, 0, 2, 2], [2, -1, 3, 6]])
    for got, old in zip(*(jax.tree.leaves((each._keys, each._values)) for each in (copied, cache)), strict=True):
        np.testing.assert_array_equal(got, np.asarray(old)[[1, 0, 4, 3, 4, 5]])
    jax.tree.map(np.testing.assert_array_equal, cache.copy_pages([], []), cache)

    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), cache)
    mapped = jax.vmap(lambda cache, page: cache.copy_pages(page, 0).replace(lengths=[3, 1]))(stack, jnp.array([2, 5]))
    expected = cache.copy_pages(5, 0).replace(lengths=[3, 1])
    jax.tree.map(lambda got, unmapped: np.testing.assert_array_equal(np.asarray(got)[1], unmapped), mapped, expected)


@pytest.mark.slow
def test_shards_of_the_batch_see_what_the_others_share(rng, on_cpu, mesh):
    def fork(cache, key):
        cache = cache.append(key, -key, [3, 0]).copy_pages([0], [7])
        cache = cache.replace(lengths=[3, 3], page_table=[[0, 1, 2, 3], [7, 1, 5, 6]]).append(key, key)
        return jnp.nan_to_num(cache.attend(key), nan=9), cache._held

    arrays = jbs.KVCache.create(2, 8, 4, 32, None, page_size=2), host_normal(rng, 2, 3, 4, 32)
    spec = P("data", None, "model")
    out, _ = meshes.check(mesh, fork, arrays, [spec] * 2, None).result
    assert (np.asarray(out) == 9).all(axis=(1, 2, 3)).tolist() == [False, True]

    cache = meshes.put(mesh, arrays[:1], [spec])[0]
    changed = cache.copy_pages([0], [1]).replace(lengths=[1, 2])
    for got, old in zip(jax.tree.leaves(changed)[1:], jax.tree.leaves(cache)[1:], strict=True):
        assert got.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_replace_takes_memory_in_proportion_to_the_table():
    cache = jax.eval_shape(lambda: jbs.KVCache.create(256, 4096, 1, 32, "mxfp4", page_size=16))
    replace = jax.jit(lambda cache, table: cache.replace(page_table=table), donate_argnums=0)
    memory = replace.lower(cache, cache.page_table).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * 4 * cache.page_table.size
