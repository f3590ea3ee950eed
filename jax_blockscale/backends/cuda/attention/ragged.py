"""This module plans and launches the kernels of a ragged step, which cc/kernels/common/attention/ragged describes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.backends.cuda.attention import decode, wide
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.attention.plan import prefers_decode
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention import row_writers
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Entries, Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.gpu.kernel import Buffer, Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.problems.attention import AttentionOperands, AttentionOutput, KVArray
from jax_blockscale.problems.ragged_step import RaggedResult, RaggedStep

_HEADERS = ["common/attention/ragged/store.cuh"]
_THREADS = 256
_MOST_PLAN_BLOCKS = 1024  # each CTA reads all the offsets before its own, so more sequences must share these
_MOST_SHORT = 16  # the new tokens up to which a sequence costs less in the decode kernel than in a flash kernel
_HEADER_WORDS, _ENTRY_WORDS = 4, 8  # the sizes of the parts of `Entries` in problem.cuh
_STEP_PLAN = "StepPlan{(int*)targets, (Entries*)short_entries, (Entries*)long_entries, (Sequence*)unsorted}"


def operands_of(step: RaggedStep) -> AttentionOperands:
    """Returns a step's arrays as those of a paged cache whose queries are one sequence."""
    return AttentionOperands(
        step.query[None],
        step.keys,
        step.values,
        mask=None if step.mask is None else step.mask[None, None],
        sinks=step.sinks,
        key_lengths=step.key_lengths,
        page_table=step.page_table,
    )


def _entries(step: RaggedStep, most_short: int, short_queries: int, long_queries: int) -> tuple[Entries, Entries]:
    """Returns room for a step's short entries and for its long ones, which have up to so many queries."""

    def room(name: str, size: int, sequences: int, tokens: int) -> Entries:
        return Entries(name, sequences + (tokens - sequences) // size, size)  # each sequence may have a partial entry

    tokens, sequences, size = len(step.query), len(step.key_lengths), min(short_queries, most_short)
    return (
        room("short_entries", size, min(sequences, tokens), min(sequences * most_short, tokens)),
        room("long_entries", long_queries, min(sequences, tokens // (most_short + 1)), tokens),
    )


@dataclasses.dataclass(frozen=True)
class Part:
    """A `Part` is the attention kernel for a step's short sequences, or for its long ones."""

    entries: Entries
    shape: decode.Config | FlashConfig | wide.Config

    def kernels(self, problem: Problem, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
        """Returns the `earlier` kernels, and then this part's own."""
        return self.shape.kernels(dataclasses.replace(problem, entries=self.entries), gpu, earlier)


@dataclasses.dataclass(frozen=True)
class Ragged:
    """`Ragged` is a planned ragged step on an NVIDIA GPU. Calling it launches its kernels."""

    backend: GpuBackend
    step: RaggedStep
    problem: Problem
    most_short: int  # the most new tokens that a short sequence has
    short: Part
    long: Part | None  # None if no sequence can be long
    gpu: Gpu

    @classmethod
    def plan(
        cls,
        backend: GpuBackend,
        step: RaggedStep,
        problem: Problem,
        choose_flash: Callable[[Problem, Gpu], FlashConfig],
        choose_wide: Callable[[Problem, Gpu], wide.Config],
        gpu: Gpu,
    ) -> "Ragged":
        """Plans a step. The architecture's two functions choose its flash kernel, and its kernels for heads of 512."""
        tokens = len(step.query)
        long_shape = choose_wide(problem, gpu) if wide.is_wide(problem) else choose_flash(problem, gpu)
        # A step with few tokens is for decoding, and is spared the flash kernel's launch.
        is_small = tokens <= _MOST_SHORT or (
            tokens <= len(step.key_lengths)
            if isinstance(long_shape, wide.Config)
            else prefers_decode(problem, decode.choose(problem, gpu), long_shape, gpu)
        )
        most_short = tokens if is_small else _MOST_SHORT

        choose_short: Callable[[Problem, Gpu], decode.Config | wide.Config]
        if isinstance(long_shape, wide.Config):
            # A short sequence is taken to have one query, unless the step verifies drafts.
            usual = Entries("short_entries", 1, 1 if problem.operands.mask is None else most_short)
            unsplit = choose_wide(dataclasses.replace(problem, entries=usual), gpu)
            choose_short, queries = unsplit.with_splits, (unsplit.queries(problem), long_shape.queries(problem))
        else:
            choose_short, queries = decode.choose, (decode.entry_queries(problem), long_shape.queries)
        short, long = _entries(step, most_short, *queries)
        short_part = Part(short, choose_short(dataclasses.replace(problem, entries=short), gpu))
        return cls(backend, step, problem, most_short, short_part, None if is_small else Part(long, long_shape), gpu)

    @property
    def config(self) -> Mapping[str, Any]:
        flash = None if self.long is None else dataclasses.asdict(self.long.shape)
        decode = dataclasses.asdict(self.short.shape)
        return {"terms": self.problem.terms, "most_short": self.most_short, "decode": decode, "flash": flash}

    def __call__(self) -> RaggedResult:
        plan = self._plan_kernel()
        store = self._store_kernel(plan)

        # The later kernels must read the store kernel's results, and not the arrays that it was given.
        keys, values = self._pool(store.results[2:])
        problem = dataclasses.replace(self.problem, operands=self.problem.operands._replace(key=keys, value=values))
        kernels = [plan, store]
        for part in filter(None, (self.short, self.long)):
            kernels = part.kernels(problem, self.gpu, kernels)

        out, log_sum_exp, *leaves = self.backend.launch(*kernels)
        output = AttentionOutput._make(x[0] for x in problem.output(out, log_sum_exp))
        return RaggedResult(output, *self._pool(leaves))

    def _pool(self, stored: Sequence[Buffer]) -> tuple[KVArray, KVArray]:
        """Returns the keys and the values whose leaves the store kernel wrote, or the step's own if it wrote none."""
        pool = self.step.keys, self.step.values
        return jax.tree.unflatten(jax.tree.structure(pool), stored) if stored else pool

    def _plan_kernel(self) -> Kernel:
        d, tokens, sequences = Declarations(self.problem), len(self.step.query), len(self.step.key_lengths)
        p, short = d.parameters, self.short.entries
        long = Entries("long_entries", capacity=1, queries=1) if self.long is None else self.long.entries
        lengths = {
            "targets": tokens,
            short.name: _HEADER_WORDS + _ENTRY_WORDS * short.capacity,
            long.name: _HEADER_WORDS + _ENTRY_WORDS * long.capacity,
            "unsorted": _ENTRY_WORDS * long.capacity,
        }
        for name, length in lengths.items():
            p.result(jax.ShapeDtypeStruct((length,), jnp.int32), name)
        sizes = p.struct("StepSizes", tokens=tokens, sequences=sequences, most_short=self.most_short)
        each = ceil_div(sequences + 1, _MOST_PLAN_BLOCKS)
        body = f"""static_assert(sizeof(Sequence) == {4 * _ENTRY_WORDS});
  static_assert(sizeof(Entries) == {4 * (_HEADER_WORDS + _ENTRY_WORDS)});
  const auto problem = {d.problem()};
  using Planner = StepPlanner<{_THREADS}, {short.queries}, {long.queries}, F, Bias>;
  Planner(problem, {sizes}, {p.operand(self.step.query_starts)}, {_STEP_PLAN}).run({p.integer(each)});"""
        return Kernel("jbs_plan_step", _HEADERS, body, ceil_div(sequences + 1, each), _THREADS, p, d.features)

    def _store_kernel(self, plan: Kernel) -> Kernel:
        """Returns the kernel whose results are the output, the log-sum-exp, and the leaves of the pool if it stores."""
        d, step = Declarations(self.problem, [plan]), self.step
        lanes, tokens = row_writers.lanes(step.keys, step.values), len(step.query)
        arguments = [d.parameters.integer(tokens), _STEP_PLAN, d.results()]
        if step.key is not None:
            # A latent key's first channels are its value, and the array of keys has only the rest.
            shared = self.problem.options.value_size if step.value is None else 0
            value = step.key if step.value is None else step.value
            arguments += [
                row_writers.new_rows(d.parameters, "keys", lanes, step.keys, step.key, slice(shared, None)),
                row_writers.new_rows(d.parameters, "values", lanes, step.values, value, slice(shared or None)),
            ]
        body = f"store_step<{lanes}, {_THREADS}, F>({', '.join(arguments)});"
        blocks = ceil_div(tokens * self.problem.kv_heads * lanes, _THREADS)
        return Kernel("jbs_store_step", _HEADERS, body, blocks, _THREADS, d.parameters, d.features, has_outputs=True)
