"""Writes the few lines of CUDA C++ that pick a kernel's parts from cc/kernels/sm90."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.bit_layouts import TILE_DEPTH, TILE_ROWS, Layout
from jax_blockscale.backends.cuda.sm90 import wgmma as mma
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.mainloop import Mainloop, Scaling
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.epilogue.operands import Input, Object, Output
from jax_blockscale.backends.gpu.epilogue.views import BATCH, View
from jax_blockscale.backends.gpu.launch import Parameters, TensorMap
from jax_blockscale.backends.gpu.matmul import codegen as source
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, Reader, Writer
from jax_blockscale.backends.gpu.matmul.operands import GROUP_DEPTH
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion import functor

ARCHITECTURE = "sm_90a"
_TILING_FIELDS = (*source.TILING_FIELDS, "split_k", "stage_chunks")
_OPTION_FIELDS = ("cluster_blocks", "bands", "looks_ahead", "transposes", "moves_registers", "skips_turn")
TILE_BLOCKS = TILE_DEPTH // 32  # of an MX format
_EXACT_COLUMNS = 64  # of the exact loop's MMAs in promoting.cuh
_PANEL_BYTES = 128  # of a token, in one swizzled tile of activations
# Activations that the persistent schedule expects to stay in L2 while weights stream past.
_BAND_BYTES = 16 << 20
# From here on, scales are worth transposing first: a gather down the rows takes the kernel more time than that.
_TRANSPOSING_TOKENS, _TRANSPOSING_RESULTS = 2048, 1 << 23


def kernel_name(problem: MatmulProblem, config: Config) -> str:
    op, layout = problem.kind, Mainloop.of(problem).layout
    return f"jbs_{op}_{layout}_{problem.format}_{config.tokens}x{config.channels}"


def has_prologue(problem: MatmulProblem) -> bool:
    """Whether a kernel in the same call writes the activations, to quantize them or to fold their scale bytes."""
    return _folds_x(problem) or (isinstance(problem.x_type, Format) and problem.options.input_format is not None)


def _folds_x(problem: MatmulProblem) -> bool:
    return isinstance(problem.x_type, Format) and SPECS[problem.x_type].is_mx


def x_scales_by_group(problem: MatmulProblem) -> bool:
    """Whether the kernel takes them as [batch, groups, tokens]."""
    is_large = problem.tokens >= _TRANSPOSING_TOKENS or problem.tokens * problem.channels >= _TRANSPOSING_RESULTS
    return has_prologue(problem) or is_large


def w_scales_by_group(problem: MatmulProblem) -> bool:
    return Mainloop.of(problem).w_scaling is Scaling.GROUP and problem.tokens >= _TRANSPOSING_TOKENS


def matmul_source(problem: MatmulProblem, plan: Plan[Config]) -> tuple[str, Parameters]:
    """The problem's sizes are parameters. Only their alignment reaches the source."""
    c, loop, parameters = plan.config, Mainloop.of(problem), Parameters()
    loader, row_scales, bias, sizes = _declare_product(parameters, problem, c)
    assert c.persistent or not problem.is_k_grouped
    scheduler = source.declare_scheduler(
        parameters, problem, "PersistentScheduler" if c.persistent else "GridScheduler"
    )
    parts = _Parts(parameters, problem, c)
    readers = source.as_tuple([parts.reader(*each) for each in plan.readers])
    writers = source.as_tuple([parts.writer(*each) for each in plan.writers])
    cluster = f"__cluster_dims__({c.split_k * c.cluster_blocks})" if c.split_k * c.cluster_blocks > 1 else ""
    header, mainloop = ("promote", "PromotingMainloop") if loop.promotes else ("bf16", "Mainloop")
    if c.transposes:
        header, mainloop = "fp8_blockwise", "TransposedMainloop"
    columns = {c.narrowed(width).mma_columns for width in c.widths}
    if loop.layout is Layout.FP8:
        columns.add(_EXACT_COLUMNS)
    mmas = "".join(_mma(count, loop) for count in sorted(columns))
    scalings = f"Scaling::{loop.x_scaling}, Scaling::{loop.w_scaling}, {int(_folds_x(problem))}"
    text = f"""\
#include "common/epilogue/operations.cuh"
#include "common/epilogue/quantizer.cuh"
#include "sm90/matmul/kernel.cuh"
#include "sm90/matmul/mainloop_grouped.cuh"
#include "sm90/matmul/scheduler_grouped.cuh"
#include "sm90/matmul/epilogue_direct.cuh"
#include "sm90/matmul/mainloop_{header}.cuh"

namespace jbs {{
{mmas}}}

namespace jbs::sm90 {{
{functor.source(problem.epilogue.program)}
constexpr Config C{{{source.designated(c, _TILING_FIELDS)}, {source.designated(c, _OPTION_FIELDS)}}};
using Decoder = {loop.decoder}<{arrays.encoding(SPECS[problem.format].element)}>;
using Load = Loader<C, Decoder, {loop.terms}, {scalings}>;
using Loop = {f"Narrowing<C, {mainloop}, Load>" if c.is_ragged else f"{mainloop}<C, Load>"};
using Bias = {source.bias_type(problem)};
using Readers = {readers.type};
using Writers = {writers.type};
using Finish = {"UnturnedEpilogue" if c.skips_turn else "Epilogue"}<C, Loop, Bias, Functor, Readers, Writers>;
using Kernel = Matmul<C, {scheduler.type}, Load, Loop, Finish>;

{parameters.scalars_struct}
static_assert(Kernel::kThreads == {c.threads});
static_assert(sizeof(Decoder::Tile) == {loop.tile_bytes});
static_assert(sizeof(Kernel::Shared) == {plan.shared_bytes});

extern "C" __global__ __launch_bounds__(Kernel::kThreads, 1) {cluster}
void {kernel_name(problem, c)}({parameters.declaration}) {{
  const Readers readers{{{readers.members}}};
  const Writers writers{{{writers.members}}};
  const Load loader{{{loader}}};
  const Finish epilogue{{{row_scales}, {bias}, readers, writers}};
  Kernel::run<{int(has_prologue(problem))}>({scheduler}, loader, epilogue, {sizes});
}}
}}
"""
    return text, parameters


def _declare_product(parameters: Parameters, p: MatmulProblem, config: Config) -> tuple[str, str, str, str]:
    """The members of the loader; the row scales; the bias; and the sizes."""

    def operand(dtype: jax.typing.DTypeLike, *shape: int) -> str:
        return parameters.operand(jax.ShapeDtypeStruct(shape, dtype))

    def scales(batch: int, rows: int, groups: int, by_group: bool) -> str:
        shape, strides = ((groups, rows), (1, rows)) if by_group else ((rows, groups), (groups, 1))
        data = operand(jnp.float32, batch, *shape)
        return f"{{{data}, {parameters.scalars('Scales::Shape', (rows, groups, *strides))}}}"

    def block_scales(batch: int, rows: int, blocks: int) -> str:
        data = operand(jnp.uint8, batch, blocks, rows)
        return f"{{{data}, {parameters.scalars('BlockScales::Shape', (rows, blocks))}}}"

    loop, x_batch, groups = Mainloop.of(p), p.batch if p.x_is_batched else 1, ceil_div(p.depth, GROUP_DEPTH)
    dtype = np.dtype(jnp.uint8 if loop.layout is Layout.FP8 else jnp.bfloat16)
    panel, panels = (
        _PANEL_BYTES // dtype.itemsize,
        ceil_div(ceil_div(p.depth, TILE_DEPTH) * loop.token_bytes, _PANEL_BYTES),
    )
    x = operand(dtype, x_batch, p.tokens, row := panels * panel)
    x_scales = w_scales = "{}"
    if loop.x_scaling is not Scaling.NONE:
        x_scales = scales(x_batch, p.tokens, 1 if loop.x_scaling is Scaling.ROW else groups, x_scales_by_group(p))
    x_blocks = block_scales(x_batch, p.tokens, 2 * TILE_BLOCKS * groups) if _folds_x(p) else "{}"
    tiles = operand(jnp.uint8, p.matrices, p.channel_tiles, p.k_tiles, loop.tile_bytes)
    row_scales = operand(jnp.float32, p.matrices, p.channel_tiles * TILE_ROWS)
    w_blocks = (
        block_scales(p.matrices, p.channel_tiles * TILE_ROWS, TILE_BLOCKS * p.k_tiles) if loop.is_expanded else "{}"
    )
    if loop.w_scaling is not Scaling.ROW:
        w_scales = scales(p.matrices, ceil_div(p.channels, SPECS[p.format].block_rows), groups, w_scales_by_group(p))
    bias = "nullptr" if p.bias_dtype is None else operand(p.bias_dtype, p.matrices, p.channels)

    sizes, strides = (panel, p.tokens, panels, x_batch), (1, row, panel, p.tokens * row)
    boxes = ((panel, width, config.stage_tiles * loop.token_bytes // _PANEL_BYTES, 1) for width in config.widths)
    maps = (TensorMap(x, dtype.itemsize, sizes, strides, box) for box in boxes)
    x_map, *_ = (parameters.tensor_map(_by_windows(map, map.box[1]) if p.is_m_grouped else map) for map in maps)
    token_bytes = ceil_div(panels * p.mean_k_tiles, p.k_tiles) * _PANEL_BYTES
    problem = source.declare_sizes(parameters, p, config.tokens * config.cluster_blocks, _BAND_BYTES // token_bytes)
    weights = f"reinterpret_cast<const Decoder::Tile*>({tiles})"
    return (
        ", ".join((f"&{x_map}", weights, row_scales, x_scales, w_scales, x_blocks, w_blocks)),
        row_scales,
        bias,
        problem,
    )


class _Parts(source.Parts):
    """With the readers and writers that use the copy engine."""

    def __init__(self, parameters: Parameters, problem: MatmulProblem, config: Config) -> None:
        super().__init__(parameters, problem)
        self._config = config

    def reader(self, kind: Reader, input: Input) -> Object:
        if kind is not Reader.STAGED:
            return super().reader(kind, input)
        assert input.operand is not None
        is_batched = str(input.view.axes[0].source == BATCH).lower()
        tokens = self._config.chunk_tokens(self._config.stage_chunks)
        map = self._parameters.tensor_map(
            _by_panels(self._declare.operands[input.operand], input.view, input.dtype, tokens)
        )
        return Object(f"{kind}<C, {input.dtype.name}, {input.view.span}, {is_batched}>", f"{{}}, &{map}")

    def writer(self, kind: Writer, output: Output) -> Object:
        if kind is not Writer.STAGED:
            return super().writer(kind, output)
        assert isinstance(output.type, jax.ShapeDtypeStruct)
        pointer, dtype, view = self._parameters.result(output.type), output.type.dtype, output.view
        tokens = self._config.chunk_tokens() if self._config.stores_chunks else self._config.tokens
        panels = _by_panels(pointer, view, dtype, tokens)
        map = self._parameters.tensor_map(
            _by_windows(panels, self._config.tokens) if self._config.is_ragged else panels
        )
        return Object(f"{kind}<C, {dtype.name}, {view.span}, {tokens}>", f"{{}}, &{map}")


def _by_panels(buffer: str, view: View, dtype: np.dtype, box_tokens: int) -> TensorMap:
    """Its box is one panel of a `SwizzledTile`."""
    columns, tokens, batch = [*(axis.size for axis in reversed(view.axes)), 1][:3]
    box = (min(TILE_ROWS // view.span, 128 // dtype.itemsize), box_tokens, 1)
    return TensorMap(buffer, dtype.itemsize, (columns, tokens, batch), (1, columns, tokens * columns), box)


def _by_windows(map: TensorMap, height: int) -> TensorMap:
    """For `first_row_of` in config.cuh, from a map whose second axis is the tokens and whose last is the batch."""
    (columns, tokens, *middle, batch), row = map.sizes, map.strides[1]
    sizes = (columns, height, *middle, batch * tokens + 1)
    return dataclasses.replace(map, sizes=sizes, strides=(*map.strides[:-1], row), start=-height * row)


def _mma(tokens: int, loop: Mainloop) -> str:
    types = "f32.e4m3.e4m3" if loop.layout is Layout.FP8 else "f32.bf16.bf16"
    return mma.source("mma", tokens, types, from_registers=not loop.is_in_place)
