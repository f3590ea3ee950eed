"""Writes the few lines of CUDA C++ that pick a kernel's parts from cc/kernels/sm90."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import tiling
from jax_blockscale.backends.cuda import arrays
from jax_blockscale.backends.cuda.arrays import Input, Object, Output
from jax_blockscale.backends.cuda.launch import Parameters, TensorMap
from jax_blockscale.backends.cuda.sm90.config import Config, ceil_div
from jax_blockscale.backends.cuda.sm90.epilogue import Plan, Reader, Writer
from jax_blockscale.backends.cuda.views import BATCH, View
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion import functor

ARCHITECTURE = "sm_90a"
DECODERS = {Format.MXFP4: "Mxfp4Decoder", Format.NVFP4: "Nvfp4Decoder"}
# Activations that the persistent schedule expects to stay in L2 while weights stream past.
_BAND_BYTES = 16 << 20


def kernel_name(problem: MatmulProblem, config: Config) -> str:
    return f"jbs_matmul_{problem.format}_{config.tokens}x{config.channels}"


def matmul_source(problem: MatmulProblem, plan: Plan) -> tuple[str, Parameters]:
    """The problem's sizes are parameters. Only their alignment reaches the source."""
    c, tile_bytes, parameters = plan.config, tiling.tile_bytes(SPECS[problem.format]), Parameters()
    x, tiles, row_scales, bias, sizes = _declare_product(parameters, problem, c)
    parts = _Parts(parameters, arrays.Declarations(parameters, problem.epilogue, channels=2), c)
    readers, writers = [parts.reader(*each) for each in plan.readers], [parts.writer(*each) for each in plan.writers]
    cluster = f"__cluster_dims__({c.split_k})" if c.split_k > 1 else ""
    text = f"""\
#include "common/operations.cuh"
#include "common/quantizer.cuh"
#include "sm90/matmul.cuh"

namespace jbs::sm90 {{
{_mma(c.tokens)}
{functor.source(problem.epilogue.program)}
constexpr Config C{{.tokens = {c.tokens}, .channel_groups = {c.channel_groups}, .group_tiles = {c.group_tiles},
                   .k_groups = {c.k_groups}, .depth = {c.depth}, .split_k = {c.split_k}, .stages = {c.stages},
                   .chunk_quads = {c.chunk_quads}, .stage_chunks = {c.stage_chunks},
                   .unrolls_chunks = {str(c.unrolls_chunks).lower()}}};
using Decoder = {DECODERS[problem.format]};
using Bias = {"NoBias" if problem.bias_dtype is None else problem.bias_dtype.name};
using Readers = Tuple<{", ".join(reader.type for reader in readers)}>;
using Writers = Tuple<{", ".join(writer.type for writer in writers)}>;
using Scheduler = {"PersistentScheduler" if c.persistent else "GridScheduler"}<C>;
using Kernel = Matmul<C, Scheduler, Mainloop<C, Decoder>, Epilogue<C, Decoder, Bias, Functor, Readers, Writers>>;

{parameters.scalars_struct}
static_assert(Kernel::kThreads == {c.threads});
static_assert(sizeof(Decoder::Tile) == {tile_bytes});
static_assert(sizeof(Kernel::Shared) == {plan.shared_bytes});

extern "C" __global__ __launch_bounds__(Kernel::kThreads, 1) {cluster}
void {kernel_name(problem, c)}({parameters.declaration}) {{
  const Readers readers{{{", ".join(map(str, readers))}}};
  const Writers writers{{{", ".join(map(str, writers))}}};
  const auto* tiles = reinterpret_cast<const Decoder::Tile*>({tiles});
  Kernel::run({x}, tiles, {{{row_scales}, {bias}, readers, writers}}, {sizes});
}}
}}
"""
    return text, parameters


def _declare_product(parameters: Parameters, p: MatmulProblem, config: Config) -> tuple[str, str, str, str, str]:
    def operand(dtype: jax.typing.DTypeLike, *shape: int) -> str:
        return parameters.operand(jax.ShapeDtypeStruct(shape, dtype))

    x_batch, depth, row = p.batch if p.x_is_batched else 1, tiling.TILE_DEPTH, p.k_tiles * tiling.TILE_DEPTH
    x = operand(jnp.bfloat16, x_batch, p.tokens, row)
    tiles = operand(jnp.uint8, p.batch, p.channel_tiles, p.k_tiles, tiling.tile_bytes(SPECS[p.format]))
    row_scales = operand(jnp.float32, p.batch, p.channel_tiles * tiling.TILE_ROWS)
    bias = "nullptr" if p.bias_dtype is None else operand(p.bias_dtype, p.batch, p.channels)

    sizes, strides = (depth, p.tokens, p.k_tiles, x_batch), (1, row, depth, p.tokens * row)
    x_map = parameters.tensor_map(TensorMap(x, 2, sizes, strides, (depth, config.tokens, config.stage_tiles, 1)))
    band = max(1, min(_BAND_BYTES // (config.tokens * row * 2), ceil_div(p.tokens, config.tokens)))
    problem = parameters.scalars("Problem", (p.batch, p.tokens, p.channels, p.k_tiles, p.x_is_batched, band))
    return x_map, tiles, row_scales, bias, problem


class _Parts:
    """Declares readers and writers. Each starts with the braces of its base class."""

    def __init__(self, parameters: Parameters, declare: arrays.Declarations, config: Config) -> None:
        self._parameters, self._declare, self._config = parameters, declare, config

    def reader(self, kind: Reader, input: Input) -> Object:
        if kind is not Reader.STAGED:
            return self._around(kind, self._declare.input(input))
        assert input.operand is not None
        is_batched = str(input.view.axes[0].source == BATCH).lower()
        tokens = self._config.chunk_tokens(self._config.stage_chunks)
        map = self._tensor_map(self._declare.operands[input.operand], input.view, input.dtype, tokens)
        return Object(f"{kind}<C, {input.dtype.name}, {input.view.span}, {is_batched}>", f"{{}}, &{map}")

    def writer(self, kind: Writer, output: Output) -> Object:
        if kind in (Writer.DIRECT, Writer.QUANTIZING):
            return self._around(kind, self._declare.output(output))
        assert isinstance(output.type, jax.ShapeDtypeStruct)
        pointer, dtype, view = self._parameters.result(output.type), output.type.dtype, output.view
        if kind is Writer.TRANSPOSING:
            return Object(f"{kind}<C, {dtype.name}, {view.type}>", f"{{}}, {pointer}, {self._declare.view(view)}")
        # A block that goes on to another tile stores once, since each store takes a barrier. A block's only tile
        # leaves chunk by chunk, while the rest is computed.
        tokens = self._config.tokens if self._config.persistent else self._config.chunk_tokens()
        map = self._tensor_map(pointer, view, dtype, tokens)
        return Object(f"{kind}<C, {dtype.name}, {view.span}, {tokens}>", f"{{}}, &{map}")

    @staticmethod
    def _around(kind: Reader | Writer, array: Object) -> Object:
        return Object(f"{kind}<C, {array.type}>", f"{{}}, {{{array.members}}}")

    def _tensor_map(self, buffer: str, view: View, dtype: np.dtype, box_tokens: int) -> str:
        """Its box is one panel of a `SwizzledTile`."""
        columns, tokens, batch = [*(axis.size for axis in reversed(view.axes)), 1][:3]
        box = (min(tiling.TILE_ROWS // view.span, 128 // dtype.itemsize), box_tokens, 1)
        strides = (1, columns, tokens * columns)
        return self._parameters.tensor_map(TensorMap(buffer, dtype.itemsize, (columns, tokens, batch), strides, box))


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
