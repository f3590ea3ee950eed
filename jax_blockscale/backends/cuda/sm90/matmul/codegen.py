"""This module writes the few lines of CUDA C++ that pick a matmul kernel's parts from cc/kernels/sm90/matmul."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90 import wgmma
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats, Scaling
from jax_blockscale.backends.cuda.sm90.matmul.operands import Activations, Weight
from jax_blockscale.backends.gpu import cpp, prologue
from jax_blockscale.backends.gpu.cpp import Object
from jax_blockscale.backends.gpu.epilogue.operands import Input, Output
from jax_blockscale.backends.gpu.epilogue.views import BATCH, View
from jax_blockscale.backends.gpu.kernel import Buffer, Kernel, Parameters, Pdl, TensorMap
from jax_blockscale.backends.gpu.matmul import codegen, multipliers
from jax_blockscale.backends.gpu.matmul.config import WARPGROUP_THREADS
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, Reader, Writer
from jax_blockscale.backends.gpu.matmul.multipliers import DgradWeight
from jax_blockscale.backends.gpu.matmul.operands import GROUP_K
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem
from jax_blockscale.fusion import functor
from jax_blockscale.fusion.prologue import RUN, Prologue
from jax_blockscale.problems.groups import Groups, Segments

_HEADERS = (
    *codegen.EPILOGUE_HEADERS,
    "sm90/matmul/kernel.cuh",
    "sm90/matmul/mainloop_grouped.cuh",
    "sm90/matmul/scheduler_grouped.cuh",
    "sm90/matmul/epilogue_direct.cuh",
    "sm90/matmul/row_sums.cuh",
)
_TILING_FIELDS = (*codegen.TILING_FIELDS, "split_k", "stage_chunks")
_OPTION_FIELDS = (
    "cluster_blocks",
    "m_splits",
    "resident_rows",
    "promotes",
    "looks_ahead",
    "swap_ab",
    "holds_x_scales",
    "moves_registers",
    "direct_epilogue",
)
_EXACT_COLUMNS = 64  # the columns of the exact loop's MMAs in mainloop_exact.cuh
_SWIZZLE_BYTES = 128  # the bytes of a row of x in one swizzle atom
# The persistent scheduler expects this many bytes of activations to stay in L2 while the weights stream past.
_RASTER_GROUP_BYTES = 16 << 20


def kernel(
    problem: MatmulProblem,
    plan: Plan[Config],
    gpu: Gpu,
    x: Activations | Prologue,
    w: Weight | DgradWeight | jax.Array,
    arrays: MatmulArrays,
) -> Kernel:
    """Returns the matmul kernel. The problem's sizes are parameters; only their alignment reaches the source."""
    p, c, formats, parameters = problem, plan.config, OperandFormats.of(problem), Parameters()
    assert c.persistent or not p.is_k_grouped
    by_tma = x if isinstance(x, Activations) else Activations(None)
    if isinstance(w, DgradWeight):
        loader = _declare_dgrad_loader(parameters, p, c, by_tma, w)
    elif isinstance(w, Weight):
        loader = _declare_loader(parameters, p, c, by_tma, w)
    else:
        loader = _declare_plain_loader(parameters, p, c, by_tma, w, arrays.groups)
    bias = parameters.operand(arrays.bias, (p.matrices, p.n))
    x_row_bytes = ceil_div(_atoms(p) * p.mean_k_tiles, p.k_tiles) * _SWIZZLE_BYTES
    sizes = codegen.declare_sizes(parameters, p, c.block_m * c.cluster_blocks, _RASTER_GROUP_BYTES // x_row_bytes)
    dense = "PersistentScheduler" if c.persistent else "GridScheduler"
    scheduler = codegen.declare_scheduler(parameters, p, arrays.groups, dense)
    readers, writers = _EpilogueDeclarations(parameters, arrays.operands, c).declare(plan)
    run_arguments = [
        str(scheduler),
        "loader",
        "epilogue",
        sizes,
        parameters.is_complete(*jax.tree.leaves((w, arrays.groups))),
    ]
    if isinstance(x, Prologue):
        loader, function = _as_resident(loader, p, c), prologue.declare(parameters, x, stores_x=False)
        run_arguments.append(f"[&] {{ loader.fill_x({sizes}, {parameters.integer(p.k)}, {function}); }}")

    header, mainloop = _mainloop(formats, c)
    epilogue, row_scaling = "DirectEpilogue" if c.direct_epilogue else "Epilogue", "Unscaled" if p.is_plain else "Loop"
    preamble = f"""{_mmas(p, c)}
using namespace sm90;
{functor.source(p.epilogue.program)}
constexpr Config C{{{cpp.from_fields(c, _TILING_FIELDS)}, {cpp.from_fields(c, _OPTION_FIELDS)}}};
using Decoder = {formats.decoder};
using Load = {loader.object.type};
using Loop = {f"GroupedMainloop<C, {mainloop}, Load>" if c.is_ragged and not p.is_dgrad else f"{mainloop}<C, Load>"};
using Bias = {codegen.bias_type(p)};
using Readers = {readers.type};
using Writers = {writers.type};
using Finish = {epilogue}<C, {row_scaling}, Bias, Functor, Readers, Writers>;
using Kernel = Matmul<C, {scheduler.type}, Load, Loop, Finish>;
static_assert(Kernel::kThreads == {c.threads});
static_assert(sizeof(Decoder::Tile) == {formats.tile_bytes});
static_assert(sizeof(Kernel::Shared) == {plan.shared_bytes - c.resident_bytes});"""
    body = f"""const Readers readers{{{readers.members}}};
  const Writers writers{{{writers.members}}};
  const Load loader{{{loader.object.members}}};
  const Finish epilogue{{{loader.row_scales}, {bias}, readers, writers}};
  Kernel::run({", ".join(run_arguments)});"""
    grid = c.grid(p, gpu)
    # Under PDL, CTAs go wherever there is room at the time. Two on one SM would take twice as long, beside idle SMs.
    least_bytes = gpu.shared_bytes_among(2) + 1024 if math.prod(grid) <= gpu.multiprocessors else 0
    return Kernel(
        f"jbs_{p.kind}_{'dgrad' if p.is_dgrad else formats.layout}_{p.w_type}_{c.block_m}x{c.block_n}",
        [*_HEADERS, loader.header, header, *formats.decoder_headers],
        body,
        blocks=grid[0],
        threads=c.threads,
        parameters=parameters,
        preamble=preamble,
        resident_blocks=1,
        shared_bytes=max(plan.shared_bytes, least_bytes),
        cluster_blocks=c.split_k * c.cluster_blocks,
        grid_yz=grid[1:],
        pdl=Pdl.NONE if p.is_k_grouped or p.is_dgrad else Pdl.WAITS_FIRST,
    )


def _mainloop(formats: OperandFormats, config: Config) -> tuple[str, str]:
    """Returns the header and the name of the mainloop."""
    if formats.is_dgrad:
        return "sm90/matmul/mainloop_dgrad.cuh", "DgradMainloop"
    if config.resident_rows:
        return "sm90/matmul/resident.cuh", "ResidentMainloop"
    if not config.swap_ab:
        return "sm90/matmul/mainloop_fp8_blockwise.cuh", "Fp8BlockwiseMainloop"
    if config.holds_x_scales:
        return "sm90/matmul/mainloop_fp8_groupwise.cuh", "Fp8GroupwiseMainloop"
    if formats.promotes:
        return "sm90/matmul/mainloop_promote.cuh", "PromoteMainloop"
    return "sm90/matmul/mainloop_bf16.cuh", "Bf16Mainloop"


def _mmas(p: MatmulProblem, config: Config) -> str:
    """Returns a wgmma wrapper for each instruction shape that the kernel issues."""
    formats, x_is_transposed = OperandFormats.of(p), p.is_plain and p.is_k_grouped
    columns = {config.with_block_m(tile_m).mma_columns for tile_m in config.tile_m_values}
    if formats.layout is Layout.FP8:
        columns.add(_EXACT_COLUMNS)
    types = (
        "f32.e4m3.e4m3" if formats.layout is Layout.FP8 else "f32.f16.f16" if formats.is_float16 else "f32.bf16.bf16"
    )
    return "".join(
        wgmma.source("mma", count, types, from_registers=not formats.is_in_place, transposes_b=x_is_transposed)
        for count in sorted(columns)
    )


def _atoms(p: MatmulProblem) -> int:
    """Returns how many swizzle atoms span one padded row of the activations."""
    return ceil_div(ceil_div(p.k, TILE_K) * OperandFormats.of(p).x_row_bytes, _SWIZZLE_BYTES)


class _Loader(NamedTuple):
    header: str
    object: Object
    row_scales: str  # the scale for each n, which the epilogue applies


def _declare_loader(parameters: Parameters, p: MatmulProblem, c: Config, x: Activations, w: Weight) -> _Loader:
    formats, groups = OperandFormats.of(p), ceil_div(p.k, GROUP_K)

    def scales(of: Activations | Weight, rows: int, groups: int) -> str:
        if of.scales is None:
            return "{}"
        row_stride, group_stride = (1, rows) if of.scales_by_group else (groups, 1)
        assert math.prod(of.scales.shape[1:]) == rows * groups
        data = parameters.operand(of.scales)
        shape = parameters.struct(
            "Scales::Shape", rows=rows, groups=groups, row_stride=row_stride, group_stride=group_stride
        )
        return f"{{(const float*){data}, {shape}}}"

    def block_scales(of: Activations | Weight) -> str:
        if of.block_scales is None:
            return "{}"
        _, blocks, rows = of.block_scales.shape
        data = parameters.operand(of.block_scales)
        return f"{{{data}, {parameters.struct('BlockScales::Shape', rows=rows, blocks=blocks)}}}"

    by_segment = p.is_k_grouped and formats.folds_x and p.options.weight_format is not None
    x_maps = _declare_activations(parameters, p, c, x)
    x_scales, x_blocks = scales(x, p.m, 1 if formats.x_scaling is Scaling.ROW else groups), block_scales(x)
    tiles = codegen.declare_tiles(parameters, p, w.tiles)
    row_scales = codegen.declare_row_scales(parameters, p, w.row_scales, by_segment)
    w_blocks, w_scales = block_scales(w), scales(w, ceil_div(p.n, formats.w_spec.block_rows), groups)
    suit_tma = c.holds_x_scales and x.scales_by_group and w.scales_by_group and p.m % 4 == p.n % 4 == 0
    flags = ", ".join(str(int(flag)) for flag in (formats.folds_x, by_segment, suit_tma))
    scalings = f"Scaling::{formats.x_scaling}, Scaling::{formats.w_scaling}, {flags}"
    members = ", ".join((x_maps, tiles, row_scales, x_scales, w_scales, x_blocks, w_blocks))
    return _Loader(
        "sm90/matmul/loader.cuh", Object(f"Loader<C, Decoder, {formats.terms}, {scalings}>", members), row_scales
    )


def _as_resident(weights: _Loader, p: MatmulProblem, c: Config) -> _Loader:
    """Returns the loader that keeps x in shared memory, and takes only the weights from another."""
    formats = OperandFormats.of(p)
    runs = ceil_div(
        round_up(p.k_tiles, c.block_k_tiles) * TILE_K * c.resident_rows, RUN * c.consumers * WARPGROUP_THREADS
    )
    type = f"ResidentLoader<C, {weights.object.type}, {formats.operand_type}, {runs}>"
    return weights._replace(
        object=Object(type, f"{{{weights.object.members}}}, (decltype(Load::x))Kernel::spare_memory()")
    )


def _declare_dgrad_loader(
    parameters: Parameters, p: MatmulProblem, c: Config, x: Activations, w: DgradWeight
) -> _Loader:
    formats = OperandFormats.of(p)
    members = ", ".join((_declare_activations(parameters, p, c, x), *codegen.declare_dgrad_weight(parameters, p, w)))
    loader = Object(f"DgradLoader<C, Decoder, {formats.terms}, {int(multipliers.has_groups(formats.w_spec))}>", members)
    return _Loader("sm90/matmul/loader_dgrad.cuh", loader, codegen.declare_row_scales(parameters, p, w.row_scales))


def _declare_plain_loader(
    parameters: Parameters, p: MatmulProblem, c: Config, x: Activations, w: jax.Array, groups: Groups | Segments | None
) -> _Loader:
    def tensor_maps(array: Buffer | None, heights: Sequence[int]) -> str:
        if array is None:
            return "nullptr"
        (batch, rows, columns), buffer = array.shape, parameters.operand(array)
        sizes, strides = (columns, rows, batch), (1, columns, rows * columns)
        maps = (TensorMap(buffer, 2, sizes, strides, (_SWIZZLE_BYTES // 2, height, 1)) for height in heights)
        first, *_ = (parameters.tensor_map(_by_windows(map, TILE_K) if p.is_k_grouped else map) for map in maps)
        return f"&{first}"

    members = (
        tensor_maps(x.values, [TILE_K] if p.is_k_grouped else c.tile_m_values),
        tensor_maps(w, [TILE_N if p.w_is_transposed else TILE_K]),
        codegen.declare_unaligned_segments(parameters, p, groups),
    )
    loader = Object(f"PlainLoader<C, Decoder, {int(p.is_k_grouped)}>", ", ".join(members))
    return _Loader("sm90/matmul/loader_plain.cuh", loader, "nullptr")


def _declare_activations(parameters: Parameters, p: MatmulProblem, c: Config, x: Activations) -> str:
    """Passes the activations, and returns the address of their first tensor map."""
    if x.values is None:
        return "nullptr"
    formats, x_batch, element_bytes = OperandFormats.of(p), p.batch if p.x_is_batched else 1, x.values.dtype.itemsize
    atom, atoms = _SWIZZLE_BYTES // element_bytes, _atoms(p)
    values = parameters.operand(x.values, (x_batch, p.m, row := atoms * atom))

    # An M-grouped kernel has a tensor map for each size of its MMAs, and finds the others after the first.
    sizes, strides = (atom, p.m, atoms, x_batch), (1, row, atom, p.m * row)
    boxes = ((atom, tile_m, c.block_k_tiles * formats.x_row_bytes // _SWIZZLE_BYTES, 1) for tile_m in c.tile_m_values)
    maps = (TensorMap(values, element_bytes, sizes, strides, box) for box in boxes)
    x_map, *_ = (parameters.tensor_map(_by_windows(map, map.box[1]) if p.is_m_grouped else map) for map in maps)
    return f"&{x_map}"


class _EpilogueDeclarations(codegen.EpilogueDeclarations):
    """`_EpilogueDeclarations` adds the readers and writers that only Hopper has to the common ones."""

    def __init__(self, parameters: Parameters, operands: Sequence[jax.Array], config: Config) -> None:
        super().__init__(parameters, operands)
        self._operands, self._config = operands, config

    def reader(self, kind: Reader, input: Input) -> Object:
        if kind not in (Reader.TMA, Reader.SUMMING):
            return super().reader(kind, input)
        assert input.operand is not None
        if kind is Reader.SUMMING:
            tiles = self._parameters.integer(self._operands[input.operand].shape[0])
            return Object(f"{kind}<C>", f"{{}}, {self._declare.operands[input.operand]}, {tiles}")
        is_batched = str(input.view.axes[0].source == BATCH).lower()
        rows = self._config.chunk_m(self._config.stage_chunks)
        map = self._parameters.tensor_map(
            _by_atoms(self._declare.operands[input.operand], input.view, input.dtype, rows)
        )
        return Object(f"{kind}<C, {input.dtype.name}, {input.view.span}, {is_batched}>", f"{{}}, &{map}")

    def writer(self, kind: Writer, output: Output) -> Object:
        if kind not in (Writer.TMA, Writer.SUMMING):
            return super().writer(kind, output)
        assert isinstance(output.type, jax.ShapeDtypeStruct)
        pointer, dtype, view = self._parameters.result(output.type), output.type.dtype, output.view
        if kind is Writer.SUMMING:
            return Object(f"{kind}<C>", f"{{}}, {pointer}")
        rows = self._config.chunk_m() if self._config.stores_chunks else self._config.block_m
        atoms = _by_atoms(pointer, view, dtype, rows)
        map = self._parameters.tensor_map(_by_windows(atoms, self._config.block_m) if self._config.is_ragged else atoms)
        return Object(f"{kind}<C, {dtype.name}, {view.span}, {rows}>", f"{{}}, &{map}")


def _by_atoms(buffer: str, view: View, dtype: np.dtype, box_rows: int) -> TensorMap:
    """Returns the tensor map of a row-major array, whose box is one swizzle atom of a `SwizzledTile`."""
    columns, rows, batch = [*(axis.size for axis in reversed(view.axes)), 1][:3]
    box = (min(TILE_N // view.span, 128 // dtype.itemsize), box_rows, 1)
    return TensorMap(buffer, dtype.itemsize, (columns, rows, batch), (1, columns, rows * columns), box)


def _by_windows(map: TensorMap, height: int) -> TensorMap:
    """Returns `map` as overlapping windows of `height` rows, one of which ends at each row.

    TMA clips only at the end of an axis, so this is how a ragged tile stops at its group's end: see `first_row_of` in
    cc/kernels/sm90/matmul/config.cuh. The second axis of `map` must be the rows, and its last the batch.
    """
    (columns, rows, *middle, batch), row = map.sizes, map.strides[1]
    sizes = (columns, height, *middle, batch * rows + 1)
    return dataclasses.replace(map, sizes=sizes, strides=(*map.strides[:-1], row), start=-height * row)
