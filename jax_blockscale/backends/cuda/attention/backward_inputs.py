"""This module computes in plain JAX the small arrays that the backward kernels read, and the gradient of the sinks."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.packed import pad_to, split_last
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.problems.attention import AttentionOutput


class Statistics(NamedTuple):
    """`Statistics` has what the softmax's gradient needs of each query. Each array is `[B, T, N]`."""

    log_sum_exp: jax.Array
    delta: jax.Array
    is_empty: jax.Array  # true at least where no key has any weight, and only where the result is zero
    may_be_non_finite: jax.Array  # true at least where the query or its cotangent is not finite

    @classmethod
    def of(cls, problem: Problem, output: AttentionOutput, cotangent: jax.Array) -> "Statistics":
        """Computes them without reading the queries, unless there is a soft cap.

        Without one, a query that is not finite has no finite logit. So its result is NaN, or no key has any weight.
        """
        out, log_sum_exp = output
        delta = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1)
        # Fused with the transpose in `by_tile`, a reduction is four times as slow.
        if problem.operands.sinks is None:
            delta, is_empty = lax.optimization_barrier(delta), jnp.isneginf(log_sum_exp)
        else:
            delta, is_empty = lax.optimization_barrier((delta, (out == 0).all(axis=-1)))
        may_be_non_finite = is_empty | ~jnp.isfinite(delta)
        if problem.options.soft_cap is not None:
            may_be_non_finite |= ~lax.optimization_barrier(jnp.isfinite(problem.operands.query).all(axis=-1))
        return cls(log_sum_exp, delta, is_empty, may_be_non_finite)

    def by_tile(self, tile: int) -> jax.Array:
        """Returns the `QueryStatistics` of each tile of queries, as `[B, N, tiles, 2, tile]`."""
        bits = lax.bitcast_convert_type(self.delta, jnp.int32) & ~1 | self.may_be_non_finite
        members = self.log_sum_exp / math.log(2), lax.bitcast_convert_type(bits, jnp.float32)
        length = ceil_div(self.delta.shape[1], tile) * tile
        return jnp.stack([split_last(pad_to(x.mT, length), tile) for x in members], axis=-2)

    def sinks_gradient(self, sinks: jax.Array) -> jax.Array:
        """Returns the gradient of sinks that may repeat over the batch. A sink is a key whose value is zero."""
        log_sum_exp, delta, is_empty, _ = (x.reshape(-1, len(sinks), *x.shape[1:]) for x in self)
        return -jnp.where(is_empty, 0, jnp.exp(sinks[None, :, None] - log_sum_exp) * delta).sum(axis=(0, 2))


def segment_spans(problem: Problem, tile: int) -> jax.Array | None:
    """Returns the `segment_spans` of scheduler.cuh, from the range of ids in each tile of keys."""
    queries, keys = problem.operands.query_segments, problem.operands.key_segments
    if queries is None or keys is None:
        return None
    tiles = split_last(jnp.pad(keys, ((0, 0), (0, -problem.keys % tile)), mode="edge"), tile)
    ids = queries[:, None]
    meets = (tiles.min(axis=-1, keepdims=True) <= ids) & (ids <= tiles.max(axis=-1, keepdims=True))
    positions = lax.broadcasted_iota(jnp.int32, meets.shape, 2)
    first, end = jnp.where(meets, positions, problem.queries).min(axis=-1), jnp.where(meets, positions + 1, 0).max(-1)
    return jnp.stack([lax.cummin(first, axis=1, reverse=True), lax.cummax(end, axis=1)], axis=-1)
