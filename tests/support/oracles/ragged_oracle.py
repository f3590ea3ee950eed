"""Computes `ragged_paged_attention` in NumPy float64, one sequence at a time, from a model of the pool's pages."""

from typing import NamedTuple

import numpy as np

import jax_blockscale as jbs
from support.oracles import oracle
from support.oracles.attention_oracle import Attention


def as_stored(pool, key, value):
    """Returns the float64 values that a pool or a cache stores for these keys and values. Latent keys stay whole."""

    def plain(x):
        return oracle.values(np.asarray(x).astype(pool.dtype))

    def rounded(x):
        options = {"tensor_scale": "row"} if pool.format == "nvfp4" else {}
        return plain(x) if pool.format is None else oracle.values(jbs.quantize(x, pool.format, **options))

    if not pool.latent:
        return rounded(key), rounded(value)
    shared = rounded(key[..., : pool.value_dim])
    return np.concatenate([shared, plain(key[..., pool.value_dim :])], axis=-1), shared


def contents(pool):
    """Returns the whole keys and the values that a pool holds, as float64 `[pages, page size, heads, channels]`."""
    keys, values = (oracle.values(x).swapaxes(1, 2) for x in (pool._keys, pool._values))
    values = values[..., : pool.value_dim]
    return (np.concatenate([values, keys], axis=-1) if pool.latent else keys)[..., : pool.head_dim], values


def causal(query, keys, values, window=None, mask=None, **options):
    """Returns the `Attention` of one sequence's queries, which are its last tokens. `mask` has their rows."""
    offset = len(keys) - len(query)
    behind = offset + np.arange(len(query))[:, None] - np.arange(len(keys))
    visible = (behind >= 0) & (behind < (window or np.inf))
    if mask is not None:
        visible[:, offset : offset + mask.shape[1]] &= mask[:, : len(query)]
    return Attention.of(query[None], keys[None], values[None], mask=visible, **options)


def check_residual(residual, expected, precision):
    """Asserts that one sequence's log-sum-exp is right, for logits of about the size that normal operands give."""
    np.testing.assert_allclose(residual, expected.log_sum_exp[0], rtol=2.0**-20, atol=4 * precision)


class Step(NamedTuple):
    """A `Step` is the exact result of a call."""

    sequences: list[tuple[slice, Attention | None]]  # each valid one's rows, and its result unless that is not finite
    is_nan: np.ndarray  # [T]: the row must give NaN
    is_zero: np.ndarray

    def check(self, out, residual, precision):
        """Asserts that a call gave this result. `residual` may be None."""
        out = np.asarray(out)
        assert np.isnan(oracle.values(out[self.is_nan])).all()
        assert (oracle.values(out[self.is_zero]) == 0).all()
        if residual is not None:
            residual = np.asarray(residual)
            assert np.isnan(residual[self.is_nan]).all()
            assert np.isneginf(residual[self.is_zero]).all()
        for rows, expected in self.sequences:
            if expected is None:
                assert not np.isfinite(oracle.values(out[rows])).all()
                continue
            expected.check(out[None, rows], precision)
            if residual is not None:
                check_residual(residual[rows], expected, precision)


class Pages:
    """`Pages` is a model of a `KVPool`, which starts with that pool's contents."""

    def __init__(self, pool):
        self.keys, self.values = contents(pool)

    def step(self, query, key, value, kv_lens, page_indices, cu_q_lens, *, window=None, mask=None, **options):
        """Stores the keys and values, which `as_stored` has rounded, and returns the exact `Step`."""
        rows, starts = np.arange(len(query)), [int(start) for start in cu_q_lens]
        is_zero = (rows >= max(starts)) | ((rows < starts[0]) & (starts[0] <= starts[1] <= len(query)))
        valid = [*self._valid(len(query), kv_lens, np.asarray(page_indices), starts, window)]
        for own, places in valid:
            new = tuple(index[own.start - own.stop :] for index in places)
            self.keys[new], self.values[new] = key[own], value[own]

        is_nan, sequences = ~is_zero, []
        for own, places in valid:
            is_nan[own] = is_zero[own] = False
            operands = query[own], self.keys[places], self.values[places]
            is_finite = all(np.isfinite(oracle.values(x)).all() for x in operands)
            own_mask = None if mask is None else np.asarray(mask)[own]
            sequences.append((own, causal(*operands, window, own_mask, **options) if is_finite else None))
        return Step(sequences, is_nan, is_zero)

    def check(self, pool):
        """Asserts that the pool holds the model's values in every slot."""
        for actual, expected in zip(contents(pool), (self.keys, self.values), strict=True):
            np.testing.assert_array_equal(actual, expected)

    def _valid(self, tokens, kv_lens, table, starts, window):
        """Yields each valid sequence's rows, and the pages and slots of the keys that its queries may see."""
        (pages, page_size), reach = self.keys.shape[:2], 0
        for start, end, length, own in zip(starts[:-1], starts[1:], map(int, kv_lens), table, strict=True):
            if not 0 <= start < end <= tokens:
                continue
            has_rows, reach = start >= reach, max(reach, end)
            if has_rows and end - start <= length <= len(own) * page_size:
                positions = np.arange(max(length - (end - start) - (window or length) + 1, 0), length)
                if ((own[positions // page_size] >= 0) & (own[positions // page_size] < pages)).all():
                    yield slice(start, end), (own[positions // page_size], positions % page_size)
