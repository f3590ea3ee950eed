"""This module counts split-KV's splits, and writes the kernel of merge.cuh, which joins their partials."""

import itertools

import jax
import jax.numpy as jnp

from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel, Pdl
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up

_PARTIAL_STATISTICS = 4  # the floats that a partial's row max and row sum take, with their padding
_IN_FLIGHT = 5  # the partials that a group of threads loads at once
_MOST_GROUPS, _MOST_THREADS = 8, 768
_SHARING_THREADS = 512  # the most threads in a CTA that merges several rows
_SM_THREADS = 1024  # the threads that an SM has the registers for
_LEAST_USE = 0.9  # the fraction of the SMs that the splits must keep busy, over all waves of CTAs


def splits_to_fill(slots: int, split_blocks: int) -> int:
    """Returns the splits, of so many CTAs each, that nearly fill the fewest waves of `slots` CTAs."""
    waves = next(n for n in itertools.count(1) if n * slots // split_blocks * split_blocks >= _LEAST_USE * n * slots)
    return waves * slots // split_blocks


def declare_partials(d: Declarations, problem: Problem, splits: int) -> str:
    """Declares the partials of so many splits, and returns them as merge.cuh's type. No splits give a null pointer."""
    if not splits:
        return "nullptr"
    shape = 2 * splits, problem.queries * problem.heads, problem.value_size + _PARTIAL_STATISTICS
    return f"(StoredPartial<F.value_size>*){d.parameters.result(jax.ShapeDtypeStruct(shape, jnp.float32), 'partials')}"


def kernel(problem: Problem, splits: int, step: int, warps: int, gpu: Gpu, earlier: list[Kernel]) -> Kernel:
    """Returns the kernel that joins the partials of the last `earlier` one, whose `SplitKv` has this step and warps."""
    rows = min(problem.batch, splits) * problem.heads * (1 if problem.options.is_ragged else problem.queries)
    # More groups merge a long sequence sooner, but only CTAs of the first wave can prepare while the keys are read.
    vectors, room = problem.value_size // 4, min(_SM_THREADS * gpu.multiprocessors // rows, _MOST_THREADS)
    groups = max(min(ceil_div(splits, _IN_FLIGHT), room // vectors, _MOST_GROUPS), 1)
    d, row_threads = Declarations(problem, earlier), round_up(groups * vectors, 32)
    # Rows that share a CTA share the work of finding their splits, but every SM should still have a CTA.
    most = max(min(_SHARING_THREADS // row_threads, rows // gpu.multiprocessors), 1)
    together = max(n for n in range(1, most + 1) if problem.heads % n == 0)
    blocks, threads = rows // together, together * row_threads
    body = f"""static_assert(sizeof(StoredPartial<F.value_size>) == {4 * (problem.value_size + _PARTIAL_STATISTICS)});
  merge<{together}, {row_threads}, {step}, {warps}>({d.problem()}, {d.parameters.integer(splits)},
      {d.results()}, (const StoredPartial<F.value_size>*)partials);"""
    pdl = Pdl.NONE if problem.options.is_ragged else Pdl.TRIGGERS_FIRST
    return Kernel("jbs_merge", ["common/attention/merge.cuh"], body, blocks, threads, d.parameters, d.features, pdl=pdl)
