"""The Hopper back end: plans a launch for the kernel that the cost model picks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import tiling
from jax_blockscale.array.packed import pad_to
from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.device import Gpu, local_gpu
from jax_blockscale.backends.cuda.launch import Launch, TensorMap
from jax_blockscale.backends.cuda.sm90 import cost, source
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K, Config, ceil_div
from jax_blockscale.backends.interface import MatmulOptions, MatmulProblem
from jax_blockscale.formats import SPECS, Format

# What to plan for when compiling without the hardware.
NOMINAL_GPU = Gpu("H100 SXM", (9, 0), multiprocessors=132, shared_bytes=227 * 1024)
# Activations that the persistent schedule expects to stay in L2 while weights stream past.
_BAND_BYTES = 16 << 20
# The kernel's coordinates are int32, and may run a tile past the edge.
_MAX_SIZE = 2**31 - 1024


class Sm90:
    name = "sm90"
    platform = "cuda"

    def unavailable(self, assume_hardware: bool) -> str | None:
        gpu = local_gpu()
        if not assume_hardware and gpu is not None and gpu.capability != NOMINAL_GPU.capability:
            return f"{gpu.name} is not a Hopper GPU"
        if not assume_hardware and not native.HAS_CUDA_LAUNCHER:
            return "this build has no CUDA launcher"
        return compiler.unavailable()

    def refusal(self, x_dtype: np.dtype, format: Format, options: MatmulOptions) -> str | None:
        if x_dtype != jnp.bfloat16 or format not in source.DECODERS:
            return f"the sm90 kernel multiplies bfloat16 by {' or '.join(source.DECODERS)}, not {x_dtype} by {format}"
        if (options.split_k or 1) > MAX_SPLIT_K:
            raise ValueError(f"split_k={options.split_k} is more than the {MAX_SPLIT_K} that the sm90 kernel takes")
        return None

    def matmul(self, problem: MatmulProblem) -> "_Matmul":
        if max(*problem.out_shape, problem.depth) > _MAX_SIZE:
            raise ValueError(f"the sm90 kernel takes sizes up to {_MAX_SIZE}; split this {problem.out_shape} product")
        gpu = planning_gpu()
        return _Matmul(problem, problem.options.config or cost.choose(problem, gpu), gpu)


def planning_gpu() -> Gpu:
    gpu = local_gpu()
    return gpu if gpu is not None and gpu.capability == NOMINAL_GPU.capability else NOMINAL_GPU


@dataclasses.dataclass(frozen=True)
class _Matmul:
    problem: MatmulProblem
    tile: Config
    gpu: Gpu

    @property
    def config(self) -> Mapping[str, Any]:
        return {**dataclasses.asdict(self.tile), "grid": self._grid()}

    def __call__(self, x: jax.Array, weight: tiling.Tiled, bias: jax.Array | None) -> jax.Array:
        x = pad_to(x, self.problem.k_tiles * tiling.TILE_DEPTH)
        return self._launch()(x, weight.tiles, weight.row_scales, *([] if bias is None else [bias]))

    def _launch(self) -> Launch:
        p, tile = self.problem, self.tile
        tile_bytes = tiling.tile_bytes(SPECS[p.format])
        x_batch, row = p.batch if p.x_is_batched else 1, p.k_tiles * tiling.TILE_DEPTH
        operand_bytes = [
            x_batch * p.tokens * row * 2,
            p.batch * p.channel_tiles * p.k_tiles * tile_bytes,
            p.batch * p.channel_tiles * tiling.TILE_ROWS * 4,
            *([] if p.bias_dtype is None else [p.batch * p.channels * p.bias_dtype.itemsize]),
        ]

        sizes, strides = (tiling.TILE_DEPTH, p.tokens, p.k_tiles, x_batch), (1, row, tiling.TILE_DEPTH, p.tokens * row)
        maps = [TensorMap(0, 2, sizes, strides, (tiling.TILE_DEPTH, tile.tokens, tile.stage_tiles, 1))]
        if tile.staged_store:
            out_strides, box = (1, p.channels, p.tokens * p.channels), (tiling.TILE_ROWS, tile.tokens, 1)
            maps.append(TensorMap(len(operand_bytes), 2, p.out_shape[::-1], out_strides, box))

        band = max(1, min(_BAND_BYTES // (tile.tokens * row * 2), ceil_div(p.tokens, tile.tokens)))
        return Launch(
            name=source.kernel_name(p, tile),
            cubin=compiler.cubin(source.matmul_source(p, tile), source.ARCHITECTURE),
            grid=self._grid(),
            threads=tile.threads,
            shared_bytes=tile.shared_bytes(tile_bytes),
            operand_bytes=operand_bytes,
            result=jax.ShapeDtypeStruct(p.out_shape, p.options.out_dtype),
            tensor_maps=maps,
            scalars=(p.batch, p.tokens, p.channels, p.k_tiles, p.x_is_batched, band),
        )

    def _grid(self) -> tuple[int, int, int]:
        columns, token_blocks, batch = self.tile.output_tiles(self.problem)
        if self.tile.persistent:
            return (min(columns * token_blocks * batch, self.gpu.multiprocessors), 1, 1)
        return (columns * self.tile.split_k, token_blocks, batch)
