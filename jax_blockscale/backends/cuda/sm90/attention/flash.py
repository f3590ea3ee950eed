"""This module plans and writes the flash attention kernel of cc/kernels/sm90/attention."""

import dataclasses

import jax.numpy as jnp

from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.attention.fp8 import QuantizedQkv
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.attention import flash
from jax_blockscale.backends.cuda.sm90 import wgmma
from jax_blockscale.backends.cuda.sm90.attention.loaders import Source, declare_loader
from jax_blockscale.backends.cuda.sm90.attention.scratch import KvScratch
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.problems.attention import UNBOUNDED

_BARRIER_BYTES = 1024  # the pipelines' barriers, with the padding after them
_LONG = 2048  # the visible keys from which larger tiles pay
_LONG_CAUSAL = 8192  # those from which a third consumer pays under a causal mask
_KEYS_IN_TWO_TERMS = {64: 128, 128: 64, 192: 48}  # the keys in a tile that shared memory holds, by head size


@dataclasses.dataclass(frozen=True)
class Config(FlashConfig):
    """A `Config` is the shape of Hopper's flash kernel."""

    consumers: int  # the consumer warpgroups, of 64 queries each
    stages: int  # the stages of the keys' pipeline, and of the values'
    producer_registers: int  # the registers that each thread of the producer keeps
    ping_pong: bool  # whether the consumers issue their MMAs in rotation

    @property
    def queries(self) -> int:
        return 64 * self.consumers

    def kernels(self, problem: Problem, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
        return _kernels(
            problem if problem.options.is_fp8 or problem.terms > 1 else problem.in_mma_dtype(), self, gpu, earlier
        )


def choose(problem: Problem, gpu: Gpu) -> FlashConfig:
    """Chooses the kernel's shape, or Ampere's kernel for the problems that Hopper's does not suit."""
    size, options = problem.value_size, problem.options
    if options.is_fp8:  # two accumulators of 256 channels would not fit
        return Config(128, min(size, 128), consumers=2, stages=3, producer_registers=24, ping_pong=False)
    # sm80's kernel casts only what it reads, which is usually nothing in a recompute, and a small part of a pool.
    if problem.needs_casts and (problem.is_recompute or problem.operands.page_table is not None):
        return flash.choose(problem, gpu)
    source = Source.of(problem)
    if problem.terms == 2 and size < 256 and source is Source.IN_ORDER:
        return Config(_KEYS_IN_TWO_TERMS[problem.head_size], size, 2, stages=2, producer_registers=24, ping_pong=False)
    if problem.terms > 1:  # the terms do not fit in shared memory, or a producer lacks the registers to make them
        return flash.choose(problem, gpu)
    if size == 256:
        registers = {Source.IN_ORDER: 24, Source.PAGES: 40, Source.ROWS: 88}[source]
        return Config(64, size, consumers=2, stages=2, producer_registers=registers, ping_pong=True)
    if source is Source.ROWS:
        stages, registers = (3, 104) if problem.head_size <= 128 else (2, 120)
        return Config(128, size, consumers=2, stages=stages, producer_registers=registers, ping_pong=True)
    if source is Source.PAGES:
        return Config(128, size, consumers=2, stages=2, producer_registers=40, ping_pong=False)
    # Larger tiles need long sequences to pay, and leave no registers for dense operands.
    is_large = problem.visible_keys(1) >= _LONG and not problem.has_dense_operands
    if is_large and size == 64 and (options.window_right == UNBOUNDED or problem.visible_keys(1) >= _LONG_CAUSAL):
        return Config(128, size, consumers=3, stages=2, producer_registers=32, ping_pong=True)
    keys = 176 if is_large and options.window_right == UNBOUNDED and problem.head_size <= 128 else 128
    return Config(keys, size, consumers=2, stages=2, producer_registers=24, ping_pong=False)


def _kernels(problem: Problem, c: Config, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
    if problem.options.is_fp8:
        quantized = QuantizedQkv(problem, c.queries, c.channels)
        earlier, (query_bytes, *tile_bytes) = quantized.kernels(), quantized.tile_bytes
        d = Declarations(problem, earlier)
        loader = f"Fp8Loader<C, F>{{{quantized.declare(d)}}}"
        key_types, value_types = "s32.s8.s8", "f32.e4m3.e4m3"
        mainloop, columns = "MainloopFp8<C, F>", c.channels + 8
    else:
        scratch = KvScratch.plan(problem, margin=c.keys)
        earlier = [*earlier, scratch.kernel(gpu, earlier)] if scratch else earlier
        d = Declarations(problem, earlier)
        loader, dtype = declare_loader(d, problem, c, scratch), problem.mma_dtype
        key_bytes, value_bytes = (2 * problem.terms * size for size in (problem.head_size, problem.value_size))
        query_bytes, tile_bytes = key_bytes * c.queries, [key_bytes * c.keys, value_bytes * c.keys]
        key_types = value_types = "f32.f16.f16" if dtype == jnp.float16 else "f32.bf16.bf16"
        mainloop, columns = f"Mainloop16Bit<C, F, {dtype.name}>", c.channels

    work, options = c.work_count(problem), problem.options
    pairs = options.window_left == UNBOUNDED and options.window_right < UNBOUNDED and work >= 2 * gpu.multiprocessors
    shared_bytes = query_bytes + c.stages * sum(tile_bytes) + _BARRIER_BYTES
    preamble = f"""{d.features}
constexpr FlashConfig C{c.initializer};
{wgmma.source("multiply_keys", c.keys, key_types, from_registers=False)}
{wgmma.source("multiply_values", columns, value_types, from_registers=True, transposes_b=not options.is_fp8)}"""
    scheduler = c.declare_scheduler(d, problem, d.parameters.integer(int(pairs)))
    body = f"""const auto loader = {loader};
  const auto problem = {d.problem()};
  using Kernel = FlashAttention<C, {mainloop}, decltype(loader)>;
  static_assert(sizeof(Kernel::Shared) <= {shared_bytes});
  Kernel::run({scheduler}, loader, {d.results()});"""
    kernel = Kernel(
        "jbs_flash_fp8" if options.is_fp8 else "jbs_flash",
        ["sm90/attention/flash.cuh", "sm90/attention/loader_gather.cuh", "sm90/attention/loader_paged.cuh"],
        body,
        min(work, gpu.multiprocessors),
        128 * (c.consumers + 1),
        d.parameters,
        preamble,
        resident_blocks=1,
        shared_bytes=shared_bytes,
    )
    return [*earlier, kernel]
