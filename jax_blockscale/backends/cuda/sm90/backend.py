"""The Hopper back end: plans a launch for the kernel that the cost model picks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import tiling
from jax_blockscale.array.packed import pad_to
from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import apply, compiler
from jax_blockscale.backends.cuda.device import Gpu, local_gpu
from jax_blockscale.backends.cuda.launch import MAX_SIZE, Launch
from jax_blockscale.backends.cuda.sm90 import cost, epilogue, source
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import EpilogueProblem, MatmulOptions, MatmulProblem
from jax_blockscale.formats import Format

# What to plan for when compiling without the hardware.
NOMINAL_GPU = Gpu("H100 SXM", (9, 0), multiprocessors=132, shared_bytes=227 * 1024)


class Sm90:
    name = "sm90"
    platform = "cuda"
    has_epilogues = True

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

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        return (
            None
            if _plan(problem, planning_gpu())
            else "the tile that suits this product cannot hold the quantized blocks"
        )

    def matmul(self, problem: MatmulProblem) -> "_Matmul":
        plan = _plan(problem, planning_gpu())
        assert plan is not None
        return _Matmul(problem, plan)

    def apply_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> Any:
        return apply.run(problem, y, operands, source.ARCHITECTURE)


def planning_gpu() -> Gpu:
    gpu = local_gpu()
    return gpu if gpu is not None and gpu.capability == NOMINAL_GPU.capability else NOMINAL_GPU


@functools.lru_cache(maxsize=16)  # lowering asks whether a problem fuses, and then for its kernel
def _plan(problem: MatmulProblem, gpu: Gpu) -> epilogue.Plan | None:
    if max(*problem.out_shape, problem.depth) > MAX_SIZE:
        raise ValueError(f"the sm90 kernel takes sizes up to {MAX_SIZE}; split this {problem.out_shape} product")
    return epilogue.plan(problem, problem.options.config or cost.choose(problem, gpu), gpu.shared_bytes)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    problem: MatmulProblem
    plan: epilogue.Plan

    @property
    def config(self) -> Mapping[str, Any]:
        readers, writers = (
            [kind.name.lower() for kind, _ in parts] for parts in (self.plan.readers, self.plan.writers)
        )
        return {**dataclasses.asdict(self.plan.config), "grid": self._grid(), "readers": readers, "writers": writers}

    def __call__(
        self, x: jax.Array, weight: tiling.Tiled, bias: jax.Array | None, operands: Sequence[jax.Array]
    ) -> Any:
        problem, tile = self.problem, self.plan.config
        text, parameters = source.matmul_source(problem, self.plan)
        name, cubin = source.kernel_name(problem, tile), compiler.cubin(text, source.ARCHITECTURE)
        launch = Launch(name, cubin, self._grid(), tile.threads, self.plan.shared_bytes, parameters)
        x = pad_to(x, problem.k_tiles * tiling.TILE_DEPTH)
        results = launch(x, weight.tiles, weight.row_scales, *([] if bias is None else [bias]), *operands)
        return problem.epilogue.unflatten(results)

    def _grid(self) -> tuple[int, int, int]:
        tile = self.plan.config
        columns, token_blocks, batch = tile.output_tiles(self.problem)
        if tile.persistent:
            return (min(columns * token_blocks * batch, planning_gpu().multiprocessors), 1, 1)
        return (columns * tile.split_k, token_blocks, batch)
