"""Writes the few lines of CUDA C++ that pick a kernel's parts from cc/kernels/sm90."""

import numpy as np

from jax_blockscale.array import tiling
from jax_blockscale.backends.cuda.sm90.config import Config
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format

ARCHITECTURE = "sm_90a"
DECODERS = {Format.MXFP4: "Mxfp4Decoder", Format.NVFP4: "Nvfp4Decoder"}


def kernel_name(problem: MatmulProblem, config: Config) -> str:
    return f"jbs_matmul_{problem.format}_{config.tokens}x{config.channels}"


def matmul_source(problem: MatmulProblem, config: Config) -> str:
    """Of the problem's sizes, only whether the channels are even reaches the source."""
    output, c = np.dtype(problem.options.out_dtype).name, config
    bias = "NoBias" if problem.bias_dtype is None else problem.bias_dtype.name
    even_channels = str(problem.channels % 2 == 0).lower()
    writer = f"StagedWriter<C, {output}>" if c.staged_store else f"DirectWriter<C, {output}, {even_channels}>"
    cluster = f"__cluster_dims__({c.split_k})" if c.split_k > 1 else ""
    parameters = [
        "const __grid_constant__ TensorMap x",
        *(["const __grid_constant__ TensorMap out_map"] if c.staged_store else []),
        "const bfloat16* /* x, which its tensor map reaches */",
        "const Decoder::Tile* tiles",
        "const float* row_scales",
        *([] if problem.bias_dtype is None else ["const Bias* bias"]),
        f"{output}* out",
        "const __grid_constant__ Problem problem",
    ]
    return f"""\
#include "sm90/matmul.cuh"

namespace jbs::sm90 {{
{_mma(c.tokens)}
constexpr Config C{{.tokens = {c.tokens}, .channel_groups = {c.channel_groups}, .group_tiles = {c.group_tiles},
                   .k_groups = {c.k_groups}, .depth = {c.depth}, .split_k = {c.split_k}, .stages = {c.stages}}};
using Decoder = {DECODERS[problem.format]};
using Bias = {bias};
using Scheduler = {"PersistentScheduler" if c.persistent else "GridScheduler"}<C>;
using Kernel = Matmul<C, Scheduler, Mainloop<C, Decoder>, ScaleAndBias<Decoder, Bias>, {writer}>;

static_assert(Kernel::kThreads == {c.threads});
static_assert(sizeof(Decoder::Tile) == {tiling.tile_bytes(SPECS[problem.format])});
static_assert(sizeof(Kernel::Shared) == {c.shared_bytes(tiling.tile_bytes(SPECS[problem.format]))});

extern "C" __global__ __launch_bounds__(Kernel::kThreads, 1) {cluster}
void {kernel_name(problem, c)}({", ".join(parameters)}) {{
  Kernel::run<Bias>(x, {"out_map" if c.staged_store else "x"}, tiles, row_scales,
                    {"nullptr" if problem.bias_dtype is None else "bias"}, out, problem);
}}
}}
"""


def _mma(tokens: int) -> str:
    count = tokens // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    weights = ", ".join(f"%{count + i}" for i in range(4))
    outputs = ", ".join(f'"+f"(sums.values[{i}])' for i in range(count))
    inputs = ", ".join(f'"r"(weights.pairs[{i}])' for i in range(4))
    return f"""\
template <>
__forceinline__ void mma(Accumulator<{tokens}>& sums, const Fragment& weights, u64 activations) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.bf16.bf16"
               " {{{sums}}}, {{{weights}}}, %{count + 4}, 1, 1, 1, 0;"
               : {outputs}
               : {inputs}, "l"(activations));
}}
"""
