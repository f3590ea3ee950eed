"""Writes the few lines of CUDA C++ that pick a kernel's parts from cc/kernels/sm90."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.layouts import TILE_DEPTH, TILE_ROWS, Layout
from jax_blockscale.backends.cuda import arrays
from jax_blockscale.backends.cuda.arrays import Input, Object, Output
from jax_blockscale.backends.cuda.launch import Parameters, TensorMap
from jax_blockscale.backends.cuda.sm90 import mma
from jax_blockscale.backends.cuda.sm90.config import Config, ceil_div
from jax_blockscale.backends.cuda.sm90.epilogue import Plan, Reader, Writer
from jax_blockscale.backends.cuda.sm90.mainloop import GROUP_DEPTH, Mainloop, Scaling
from jax_blockscale.backends.cuda.views import BATCH, View
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format, Scale
from jax_blockscale.fusion import functor

ARCHITECTURE = "sm_90a"
_CONFIG_FIELDS = (
    *("tokens", "channel_groups", "group_tiles", "k_groups", "depth", "split_k", "cluster_blocks", "stages"),
    *("bands", "chunk_quads", "stage_chunks", "grain"),
    *("looks_ahead", "transposes", "moves_registers", "unrolls_chunks", "skips_turn"),
)
_PANEL_BYTES = 128  # of a token, in one swizzled tile of activations
# Activations that the persistent schedule expects to stay in L2 while weights stream past.
_BAND_BYTES = 16 << 20
# From here on, scales are worth transposing first: a gather down the rows takes the kernel more time than that.
_TRANSPOSING_TOKENS = 2048


def kernel_name(problem: MatmulProblem, config: Config) -> str:
    op = "ragged_dot" if problem.ragged else "segmented_dot" if problem.is_segmented else "matmul"
    return f"jbs_{op}_{Mainloop.of(problem).layout}_{problem.format}_{config.tokens}x{config.channels}"


def has_prologue(problem: MatmulProblem) -> bool:
    """Whether a kernel in the same call writes the activations, to quantize them or to fold their scale bytes."""
    x = problem.x_type
    return isinstance(x, Format) and (problem.options.input_format is not None or SPECS[x].scale is Scale.E8M0)


def x_scales_by_group(problem: MatmulProblem) -> bool:
    """Whether the kernel takes them as [batch, groups, tokens]."""
    return has_prologue(problem) or problem.tokens >= _TRANSPOSING_TOKENS


def w_scales_by_group(problem: MatmulProblem) -> bool:
    return Mainloop.of(problem).w_scaling is Scaling.GROUP and problem.tokens >= _TRANSPOSING_TOKENS


def matmul_source(problem: MatmulProblem, plan: Plan) -> tuple[str, Parameters]:
    """The problem's sizes are parameters. Only their alignment reaches the source."""
    c, loop, parameters = plan.config, Mainloop.of(problem), Parameters()
    loader, row_scales, bias, sizes = _declare_product(parameters, problem, c)
    scheduler = _declare_scheduler(parameters, problem, c)
    parts = _Parts(parameters, arrays.Declarations(parameters, problem.epilogue, channels=2), c)
    readers, writers = [parts.reader(*each) for each in plan.readers], [parts.writer(*each) for each in plan.writers]
    cluster = f"__cluster_dims__({c.split_k * c.cluster_blocks})" if c.split_k * c.cluster_blocks > 1 else ""
    header, mainloop = ("promoting", "PromotingMainloop") if loop.promotes else ("mainloop", "Mainloop")
    if c.transposes:
        header, mainloop = "transposed", "TransposedMainloop"
    mmas = "".join(_mma(columns, loop) for columns in sorted({c.narrowed(width).mma_columns for width in c.widths}))
    text = f"""\
#include "common/operations.cuh"
#include "common/quantizer.cuh"
#include "sm90/matmul.cuh"
#include "sm90/narrowing.cuh"
#include "sm90/ragged.cuh"
#include "sm90/unturned.cuh"
#include "sm90/{header}.cuh"

namespace jbs::sm90 {{
{mmas}
{functor.source(problem.epilogue.program)}
constexpr Config C{{{", ".join(f".{field} = {int(getattr(c, field))}" for field in _CONFIG_FIELDS)}}};
using Decoder = {loop.decoder}<{arrays.encoding(SPECS[problem.format].element)}>;
using Load = Loader<C, Decoder, {loop.terms}, Scaling::{loop.x_scaling}, Scaling::{loop.w_scaling}>;
using Loop = {f"Narrowing<C, {mainloop}, Load>" if c.is_ragged else f"{mainloop}<C, Load>"};
using Bias = {"NoBias" if problem.bias_dtype is None else problem.bias_dtype.name};
using Readers = Tuple<{", ".join(reader.type for reader in readers)}>;
using Writers = Tuple<{", ".join(writer.type for writer in writers)}>;
using Finish = {"UnturnedEpilogue" if c.skips_turn else "Epilogue"}<C, Loop, Bias, Functor, Readers, Writers>;
using Kernel = Matmul<C, {scheduler.type}, Load, Loop, Finish>;

{parameters.scalars_struct}
static_assert(Kernel::kThreads == {c.threads});
static_assert(sizeof(Decoder::Tile) == {loop.tile_bytes});
static_assert(sizeof(Kernel::Shared) == {plan.shared_bytes});

extern "C" __global__ __launch_bounds__(Kernel::kThreads, 1) {cluster}
void {kernel_name(problem, c)}({parameters.declaration}) {{
  const Readers readers{{{", ".join(map(str, readers))}}};
  const Writers writers{{{", ".join(map(str, writers))}}};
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
    tiles = operand(jnp.uint8, p.matrices, p.channel_tiles, p.k_tiles, loop.tile_bytes)
    row_scales = operand(jnp.float32, p.matrices, p.channel_tiles * TILE_ROWS)
    if loop.w_scaling is not Scaling.ROW:
        w_scales = scales(p.matrices, ceil_div(p.channels, SPECS[p.format].block_rows), groups, w_scales_by_group(p))
    bias = "nullptr" if p.bias_dtype is None else operand(p.bias_dtype, p.matrices, p.channels)

    sizes, strides = (panel, p.tokens, panels, x_batch), (1, row, panel, p.tokens * row)
    boxes = ((panel, width, config.stage_tiles * loop.token_bytes // _PANEL_BYTES, 1) for width in config.widths)
    maps = (TensorMap(x, dtype.itemsize, sizes, strides, box) for box in boxes)
    x_map, *_ = (parameters.tensor_map(_by_windows(map, map.box[1]) if p.ragged else map) for map in maps)
    cluster_tokens = config.tokens * config.cluster_blocks
    token_bytes = ceil_div(panels * p.mean_k_tiles, p.k_tiles) * _PANEL_BYTES
    band = max(1, min(_BAND_BYTES // (cluster_tokens * token_bytes), ceil_div(p.tokens, cluster_tokens)))
    problem = parameters.scalars("Problem", (p.batch, p.tokens, p.channels, p.k_tiles, p.x_is_batched, band))
    loader = f"&{x_map}, reinterpret_cast<const Decoder::Tile*>({tiles}), {row_scales}, {x_scales}, {w_scales}"
    return loader, row_scales, bias, problem


def _declare_scheduler(parameters: Parameters, p: MatmulProblem, config: Config) -> Object:
    if p.is_segmented:
        assert config.persistent
        return Object("SegmentedScheduler<C>", parameters.operand(jax.ShapeDtypeStruct((p.batch + 1,), jnp.int32)))
    if p.ragged is None:
        return Object("PersistentScheduler<C>" if config.persistent else "GridScheduler<C>", "")
    shapes = ((p.batch, p.ragged.groups), (p.batch,), (p.batch,))
    members = [parameters.operand(jax.ShapeDtypeStruct(shape, jnp.int32)) for shape in shapes]
    members.append(parameters.scalars("Groups::Counts", (p.ragged.groups, p.ragged.experts)))
    return Object("RaggedScheduler<C>", f"{{{', '.join(members)}}}")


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
        map = self._parameters.tensor_map(
            _by_panels(self._declare.operands[input.operand], input.view, input.dtype, tokens)
        )
        return Object(f"{kind}<C, {input.dtype.name}, {input.view.span}, {is_batched}>", f"{{}}, &{map}")

    def writer(self, kind: Writer, output: Output) -> Object:
        if kind in (Writer.DIRECT, Writer.QUANTIZING):
            return self._around(kind, self._declare.output(output))
        assert isinstance(output.type, jax.ShapeDtypeStruct)
        pointer, dtype, view = self._parameters.result(output.type), output.type.dtype, output.view
        if kind is Writer.TRANSPOSING:
            return Object(f"{kind}<C, {dtype.name}, {view.type}>", f"{{}}, {pointer}, {self._declare.view(view)}")
        tokens = self._config.chunk_tokens() if self._config.stores_chunks else self._config.tokens
        panels = _by_panels(pointer, view, dtype, tokens)
        map = self._parameters.tensor_map(
            _by_windows(panels, self._config.tokens) if self._config.is_ragged else panels
        )
        return Object(f"{kind}<C, {dtype.name}, {view.span}, {tokens}>", f"{{}}, &{map}")

    @staticmethod
    def _around(kind: Reader | Writer, array: Object) -> Object:
        return Object(f"{kind}<C, {array.type}>", f"{{}}, {{{array.members}}}")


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
