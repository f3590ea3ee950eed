"""Plans and writes the flash attention kernel of cc/kernels/sm80/attention."""

import dataclasses

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.eight_bit import Rounded
from jax_blockscale.backends.cuda.attention.flash import Flash
from jax_blockscale.backends.cuda.attention.problem import Declarations, Problem, Stage
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.launch import Kernel
from jax_blockscale.reference.attention.eight_bit import TILE_KEYS


@dataclasses.dataclass(frozen=True)
class Config(Flash):
    warps: int
    slabs: int  # of 16 queries, for each warp

    @property
    def queries(self) -> int:
        return 16 * self.slabs * self.warps

    @property
    def wide_bytes(self) -> int:
        """`sizeof(WideProducts::Shared)`."""
        return 2 * self.channels * (self.queries + 2 * self.keys)

    def kernels(self, problem: Problem, gpu: Gpu) -> list[Stage]:
        d, call, earlier = Declarations(problem), problem.call, []
        if problem.options.is_fp8:
            rounded = Rounded(problem, self.queries, self.channels)
            earlier, shared_bytes = rounded.stages(), sum(rounded.tile_bytes)
            loader = f"RoundedLoader<C, F>{{{rounded.declare(d.parameters, d.parameters.operand)}}}"
            products = "EightBitProducts<C, F>"
        else:
            rows, shared_bytes = [d.rows(x) for x in (call.query, call.key, call.value)], self.wide_bytes
            loader = f"GatheringLoader<C, F, {', '.join(x.type for x in rows)}>{{{', '.join(map(str, rows))}}}"
            products = f"WideProducts<C, F, {call.query.dtype.name}>"
        spans = self.declare_spans(d, problem)
        body = f"""const auto problem = {d.problem()};
  static_assert(sizeof({products}::Shared) <= {shared_bytes});
  flash<C, {products}>(Scheduler<C, F, Bias>{{problem, {spans}, 0}}, {loader}, {d.results()});"""
        kernel = Kernel(
            "jbs_flash_sm80_fp8" if problem.options.is_fp8 else "jbs_flash_sm80",
            ["sm80/attention/flash.cuh"],
            body,
            self.work_count(problem),
            32 * self.warps,
            d.parameters,
            f"{d.features}\nconstexpr Flash C{self.initializer};",
            resident_blocks=1,
            shared_bytes=shared_bytes,
        )
        return [*earlier, Stage(kernel, d.arrays)]


def choose(problem: Problem, gpu: Gpu) -> Config:
    size, call = problem.head_size, problem.call
    if problem.options.is_fp8:  # two accumulators of 256 channels would not fit
        return Config(TILE_KEYS, min(size, 128), warps=4, slabs=1)
    # Two slabs share each load of keys and values, but leave no registers for packed rows or dense operands.
    is_packed = any(isinstance(rows, QuantizedArray) for rows in (call.key, call.value))
    is_plain = not is_packed and all(x is None for x in (call.bias, call.mask, call.key_segments))
    warps, slabs = (4, 2) if is_plain and size < 256 else (8, 1)
    wide = Config(64, size, warps, slabs)
    return wide if wide.wide_bytes <= gpu.shared_bytes_among(slabs) else dataclasses.replace(wide, keys=32)
