"""This module plans and writes the kernels for heads of 512, latent or not, of cc/kernels/common/attention/wide."""

import abc
import dataclasses
from typing import Self

from jax_blockscale.backends.cuda.attention import merge
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Heads, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div

HEADS = (Heads(512, 512), Heads(576, 512, is_latent=True))
_UNSPLIT_KEYS = 128  # a CTA takes this many keys in about the time that the merge kernel costs


def is_wide(problem: Problem) -> bool:
    return Heads(problem.head_size, problem.value_size, problem.options.is_latent) in HEADS


@dataclasses.dataclass(frozen=True)
class Config(abc.ABC):
    """A `Config` is the shape of a kernel for wide heads, in the terms of cc/kernels/common/attention/wide/work.cuh."""

    rows: int  # the query rows in a CTA
    keys: int  # the keys in a step
    start_steps: int  # the steps that take as long as it does to start and end a chunk
    resident_blocks: int  # the CTAs on an SM, which sets a thread's registers
    splits: int = dataclasses.field(default=0, kw_only=True)  # those of the batch's keys; zero leaves sequences whole

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def kernel(self, problem: Problem, d: Declarations, grid: str, blocks: int) -> Kernel:
        """Returns the kernel that does the work of `grid`, a `WideGrid` that refers to the variable `problem`."""

    def kernels(self, problem: Problem, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
        """Returns the `earlier` kernels of the call, this config's own, and the merge kernel if the keys are split."""
        d, splits = Declarations(problem, earlier), self.splits
        arguments = d.parameters.integer(splits), d.results(), merge.declare_partials(d, problem, splits)
        grid = f"wide_grid<{self.rows}, {self.keys}, {self.start_steps}>(problem, {', '.join(arguments)})"
        kernels = [*earlier, self.kernel(problem, d, grid, (splits or problem.batch) * self.split_blocks(problem))]
        if splits:
            kernels.append(merge.kernel(problem, splits, self.keys, self.start_steps, gpu, kernels))
        return kernels

    def queries(self, problem: Problem) -> int:
        """Returns how many whole queries fit in a CTA, or one if none does."""
        return max(self.rows * problem.kv_heads // problem.heads, 1)

    def split_blocks(self, problem: Problem) -> int:
        """Returns the number of CTAs that work on one split."""
        return problem.kv_heads * ceil_div(problem.query_rows, self.rows)

    def with_splits(self, problem: Problem, gpu: Gpu) -> Self:
        """Returns this shape with enough splits to fill the SMs, unless one sequence's rows do that."""
        slots, each = gpu.multiprocessors * self.resident_blocks, self.split_blocks(problem)
        if each > slots or problem.visible_keys(problem.queries) <= _UNSPLIT_KEYS:
            return self
        return dataclasses.replace(self, splits=merge.splits_to_fill(slots, each))


@dataclasses.dataclass(frozen=True)
class DecodeConfig(Config):
    """A `DecodeConfig` is the shape of the kernel of decode.cuh, which every NVIDIA GPU runs."""

    warps: int

    @property
    def name(self) -> str:
        return "wide_decode"

    def kernel(self, problem: Problem, d: Declarations, grid: str, blocks: int) -> Kernel:
        shape = "WideDecodeConfig" + cpp.from_fields(self, ["warps", "keys"])
        query, (keys, values) = d.parameters.operand(problem.operands.query), readers(d, problem)
        body = f"""const auto problem = {d.problem()};
  wide_decode<{shape}, {problem.mma_dtype.name}, F, Bias>({grid}, {query}, {keys}, {values});"""
        headers, threads = ["common/attention/wide/decode.cuh"], 32 * self.warps
        return Kernel("jbs_wide_decode", headers, body, blocks, threads, d.parameters, d.features, self.resident_blocks)


def choose(problem: Problem, gpu: Gpu) -> Config:
    """Chooses the shape of the decode kernel. Operands of more than 16 bits need more warps' registers."""
    warps = 8 if problem.terms > 1 or problem.needs_casts else 4
    return DecodeConfig(rows=16, keys=16, start_steps=4, resident_blocks=8 // warps, warps=warps)


def readers(d: Declarations, problem: Problem) -> tuple[cpp.Object, cpp.Object]:
    """Declares the keys and the values, and returns their readers."""
    key_size = problem.head_size - problem.options.is_latent * problem.value_size
    return d.reader(problem.operands.key, key_size), d.reader(problem.operands.value, problem.value_size)
