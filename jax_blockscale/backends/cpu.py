"""The threaded C++ kernel in cc/cpu, for every format and type of activation."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import tiling
from jax_blockscale.array.packed import pad_to, scales_by_row
from jax_blockscale.backends import native
from jax_blockscale.backends.interface import EpilogueProblem, MatmulOptions, MatmulProblem
from jax_blockscale.formats import SPECS, Format, Scale
from jax_blockscale.fusion.evaluate import evaluate


class Cpu:
    name = "cpu"
    platform = "cpu"
    has_epilogues = False

    def unavailable(self, assume_hardware: bool) -> None:
        return None

    def refusal(self, x_dtype: np.dtype, format: Format, options: MatmulOptions) -> None:
        return None

    def matmul(self, problem: MatmulProblem) -> "_Matmul":
        return _Matmul(problem)

    def fusion_refusal(self, problem: MatmulProblem) -> str:
        return "on a CPU, XLA runs the epilogue after the product"

    def apply_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> Any:
        return evaluate(problem.program, y, operands, problem.shape)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    problem: MatmulProblem

    @property
    def config(self) -> Mapping[str, Any]:
        return {}

    def __call__(
        self, x: jax.Array, weight: tiling.Tiled, bias: jax.Array | None, operands: Sequence[jax.Array]
    ) -> Any:
        batch, _, channels = self.problem.out_shape
        spec, k_tiles = SPECS[self.problem.format], weight.tiles.shape[-2]
        float_scales = jnp.zeros((batch, channels, 0), jnp.float32)
        if spec.scale is Scale.FLOAT32:
            assert weight.float_scales is not None
            float_scales = scales_by_row(weight.float_scales, spec.block_rows, channels)

        call = jax.ffi.ffi_call(native.CPU_MATMUL, jax.ShapeDtypeStruct(self.problem.out_shape, jnp.float32))
        out = call(
            tiling.in_fragment_order(pad_to(x.astype(jnp.float32), k_tiles * tiling.TILE_DEPTH)),
            weight.tiles,
            float_scales,
            weight.row_scales,
            spec.element.values,
            tiling.stored_scale_values(spec),
            jnp.zeros((batch, channels), jnp.float32) if bias is None else bias.astype(jnp.float32),
            element_bits=np.int32(spec.element.bits),
            tile_scales=np.int32(tiling.scales_per_tile(spec)),
            tiles_per_float_scale=np.int64(k_tiles if spec.block is None else -(-spec.block // tiling.TILE_DEPTH)),
        )
        epilogue = self.problem.epilogue
        order = (*epilogue.batch_axes, *epilogue.token_axes, len(epilogue.shape) - 1)
        return [out.reshape([epilogue.shape[axis] for axis in order]).transpose(np.argsort(order))]
