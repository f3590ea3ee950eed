"""This module plans and writes Hopper's kernels for wide heads, those of cc/kernels/sm90/attention/wide."""

import dataclasses

import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention import wide
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90 import wgmma
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.formats import Format

_TILE = 64  # the rows in a tile of queries, keys or values
_OTHER_BYTES = 9 * 1024  # the shared memory for the probabilities and the barriers
_STAGE_BYTES = 27 * 1024  # the shared memory for a latent tile of 4-bit codes
_LEAST_STAGED_PAGE = 16  # the slots in a page, below which a tile would take too many copies
_DECODE_ROWS = 16  # the query rows in a CTA of the decode kernels


@dataclasses.dataclass(frozen=True)
class Config(wide.Config):
    """A `Config` is the shape of Hopper's flash kernel for wide heads."""

    producer_registers: int  # the registers that each thread of the producer keeps

    @property
    def name(self) -> str:
        return "wide_flash"

    def kernel(self, problem: Problem, d: Declarations, grid: str, blocks: int) -> Kernel:
        readers = d.reader(problem.operands.query), *wide.readers(d, problem)
        types = _mma_types(problem)
        preamble = f"""{d.features}
{wgmma.source("multiply_keys", _TILE, types, from_registers=False)}
{wgmma.source("multiply_values", problem.value_size // 2, types, from_registers=True, transposes_b=True)}"""
        shared_bytes = 3 * _TILE * 2 * problem.head_size + _OTHER_BYTES
        loader = f"WideLoader<F, {', '.join(reader.type for reader in readers)}>{{{', '.join(map(str, readers))}}}"
        body = f"""const auto problem = {d.problem()};
  using Kernel = WideFlashAttention<{problem.mma_dtype.name}, F, {self.producer_registers}>;
  static_assert(sizeof(Kernel::Shared) <= {shared_bytes});
  Kernel::run({grid}, {loader});"""
        headers = ["sm90/attention/wide/flash.cuh"]
        return Kernel("jbs_wide_flash", headers, body, blocks, 3 * 128, d.parameters, preamble, 1, shared_bytes)


@dataclasses.dataclass(frozen=True)
class LatentConfig(wide.Config):
    """A `LatentConfig` is the shape of Hopper's decode kernel for latent attention."""

    is_staged: bool  # a producer copies the codes into shared memory, for two consumers

    @property
    def name(self) -> str:
        return "latent_decode"

    def kernel(self, problem: Problem, d: Declarations, grid: str, blocks: int) -> Kernel:
        query, (keys, values) = d.parameters.operand(problem.operands.query), wide.readers(d, problem)
        types, is_packed = _mma_types(problem), isinstance(problem.operands.value, QuantizedArray)
        preamble = f"""{d.features}
{wgmma.source("multiply_keys", self.rows, types, from_registers=is_packed)}
{wgmma.source("multiply_values", self.rows, types, from_registers=False, transposes_a=True)}"""
        kind, consumers = ("Staged", 2) if self.is_staged else ("Packed" if is_packed else "Plain", 1)
        tile_channels = problem.value_size if is_packed else problem.head_size
        consumer_bytes = 2 * _TILE * (tile_channels + self.rows) + 1024 + self.is_staged * _STAGE_BYTES
        shared_bytes = consumers * consumer_bytes + 2 * self.rows * problem.head_size
        body = f"""const auto problem = {d.problem()};
  using Kernel = LatentDecodeAttention<{problem.mma_dtype.name}, F, {kind}Scores<F, {keys.type}, {values.type}>>;
  static_assert(sizeof(Kernel::Shared) <= {shared_bytes});
  Kernel::run({grid}, {query}, {keys}, {values});"""
        headers, resident = ["sm90/attention/wide/latent_decode.cuh"], self.resident_blocks
        threads = 128 * (consumers + self.is_staged)
        return Kernel(
            "jbs_latent_decode", headers, body, blocks, threads, d.parameters, preamble, resident, shared_bytes
        )


def _mma_types(problem: Problem) -> str:
    return "f32.f16.f16" if problem.mma_dtype == jnp.float16 else "f32.bf16.bf16"


def _can_stage(problem: Problem) -> bool:
    """Returns whether a latent cache suits latent_stage.cuh, which takes unpadded rows of 4-bit codes."""
    key, value = problem.operands.key, problem.operands.value
    return (
        isinstance(value, QuantizedArray)
        and value.format in (Format.NVFP4, Format.MXFP4)
        and value.shape[-1] + key.shape[-1] == problem.head_size
        and (problem.operands.page_table is None or value.shape[2] >= _LEAST_STAGED_PAGE)
    )


def choose(problem: Problem, gpu: Gpu) -> wide.Config:
    """Chooses Hopper's kernel for many query rows. It copies plain operands as they are, and has room for one term."""
    rows = problem.query_rows
    if problem.terms > 1 or problem.needs_casts or (rows <= _DECODE_ROWS and not problem.options.is_latent):
        return wide.choose(problem, gpu)
    if rows <= _DECODE_ROWS:
        is_staged = _can_stage(problem)
        return LatentConfig(_DECODE_ROWS, _TILE, start_steps=2, resident_blocks=2 - is_staged, is_staged=is_staged)
    is_packed = any(isinstance(x, QuantizedArray) for x in (problem.operands.key, problem.operands.value))
    return Config(_TILE, _TILE, start_steps=2, resident_blocks=1, producer_registers=104 if is_packed else 88)
