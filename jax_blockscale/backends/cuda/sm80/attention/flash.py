"""This module plans and writes the flash attention kernel of cc/kernels/sm80/attention."""

import dataclasses

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.attention.fp8 import QuantizedQkv
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.reference.attention.fp8 import TILE_KEYS

# These are the keys and warps to try for operands in several terms, from the fastest to the one that fits any card.
_SHAPES_FOR_TERMS = ((64, 8), (32, 8), (32, 4), (16, 4), (16, 2))


@dataclasses.dataclass(frozen=True)
class Config(FlashConfig):
    """A `Config` is the shape of Ampere's flash kernel."""

    warps: int
    m_tiles: int  # each warp's tiles of 16 queries

    @property
    def queries(self) -> int:
        return 16 * self.m_tiles * self.warps

    def shared_bytes_16bit(self, problem: Problem) -> int:
        """Returns the most that `sizeof(Mainloop16Bit::Shared)` can be."""
        return 2 * problem.terms * (problem.head_size * (self.queries + self.keys) + self.channels * self.keys)

    def kernels(self, problem: Problem, gpu: Gpu, earlier: list[Kernel]) -> list[Kernel]:
        if problem.options.is_fp8:
            quantized = QuantizedQkv(problem, self.queries, self.channels)
            earlier, shared_bytes = quantized.kernels(), sum(quantized.tile_bytes)
            d = Declarations(problem, earlier)
            loader, mainloop = f"Fp8Loader<C, F>{{{quantized.declare(d)}}}", "MainloopFp8<C, F>"
        else:
            d, dtype = Declarations(problem, earlier), problem.mma_dtype.name
            shared_bytes = self.shared_bytes_16bit(problem)
            readers = [*map(d.reader, problem.operands[:2]), d.reader(problem.operands.value, problem.value_size)]
            types, members = ", ".join(x.type for x in readers), ", ".join(map(str, readers))
            loader = f"PagedLoader<C, F, {dtype}, {types}>{{{members}}}"
            mainloop = f"Mainloop16Bit<C, F, {dtype}, decltype(loader)>"
        body = f"""const auto problem = {d.problem()};
  const auto loader = {loader};
  static_assert(sizeof({mainloop}::Shared) <= {shared_bytes});
  flash<C, {mainloop}>({self.declare_scheduler(d, problem, pairs="0")}, loader, {d.results()});"""
        kernel = Kernel(
            "jbs_flash_sm80_fp8" if problem.options.is_fp8 else "jbs_flash_sm80",
            ["sm80/attention/flash.cuh"],
            body,
            self.work_count(problem),
            32 * self.warps,
            d.parameters,
            f"{d.features}\nconstexpr FlashConfig C{self.initializer};",
            resident_blocks=1,
            shared_bytes=shared_bytes,
        )
        return [*earlier, kernel]


def choose(problem: Problem, gpu: Gpu) -> Config:
    """Chooses the kernel's shape, within the GPU's shared memory and a thread's registers."""
    size, operands = problem.value_size, problem.operands
    if problem.options.is_fp8:  # two accumulators of 256 channels would not fit
        return Config(TILE_KEYS, min(size, 128), warps=4, m_tiles=1)
    if problem.terms > 1:
        least_rows = 8 if problem.head_size % 128 else 1  # a warp gathers such rows eight at a time
        shapes = (Config(keys, size, warps, 1) for keys, warps in _SHAPES_FOR_TERMS if keys >= least_rows * warps)
        return next(shape for shape in shapes if shape.shared_bytes_16bit(problem) <= gpu.shared_bytes)
    # Two M tiles share each load of keys and values, but leave no registers for decoded rows or dense operands.
    is_copied = all(not isinstance(kv, QuantizedArray) and kv.dtype == problem.mma_dtype for kv in operands[1:3])
    is_plain = is_copied and not problem.has_dense_operands
    warps, m_tiles = (4, 2) if is_plain and size < 256 else (8, 1)
    config = Config(64, size, warps, m_tiles)
    fits = config.shared_bytes_16bit(problem) <= gpu.shared_bytes_among(m_tiles)
    return config if fits else dataclasses.replace(config, keys=32)
