"""Writes the few lines of CUDA C++ that pick a matmul kernel's parts from cc/kernels/sm80."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_K
from jax_blockscale.backends.cuda.sm80.matmul.config import Config, OperandFormats
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul import codegen
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, quantizing_bytes
from jax_blockscale.backends.gpu.matmul.multipliers import DgradWeight
from jax_blockscale.backends.gpu.matmul.operands import GROUP_K, as_terms, with_whole_vectors
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem
from jax_blockscale.fusion import functor

# A raster group has this many bytes of activations, which are expected to stay in L2 while weights stream past.
# Ampere's smaller cards have under 6 MB of L2.
_RASTER_GROUP_BYTES, _MIN_RASTER_ROWS = 4 << 20, 1024


class Mainloop(NamedTuple):
    """A `Mainloop` names the C++ parts that depend on the tensor cores, and holds the activations that they read."""

    namespace: str  # the C++ namespace, which is also the back end's name and its folder in cc/kernels
    decoder: str  # the C++ type that turns packed weights into MMA operands
    x_loader: str  # the C++ type that copies x into the pipeline
    x: Sequence[jax.Array | None]  # the members of `x_loader`


def bfloat16_mainloop(problem: MatmulProblem, x: jax.Array) -> Mainloop:
    """Returns the mainloop that decodes weights of the bfloat16 layout, or reads plain ones."""
    formats = OperandFormats.of(problem)
    rows = with_whole_vectors(x) if problem.is_plain else as_terms(x, formats)
    return Mainloop("sm80", formats.bfloat16_decoder, f"PlainRows<C, {formats.operand_type}, {formats.terms}>", [rows])


def kernels(problem: MatmulProblem, plan: Plan[Config], mainloop: Mainloop, arrays: MatmulArrays) -> list[Kernel]:
    """Returns the matmul kernel, and where K is split, the kernel that adds the partials.

    The problem's sizes are parameters; only their alignment reaches the source.
    """
    if problem.is_dgrad:
        arrays = arrays._replace(weight=DgradWeight.of(arrays.weight, problem))
    if problem.is_plain:
        arrays = arrays._replace(weight=with_whole_vectors(arrays.weight))
    c, first = plan.config, _Declarations(problem, plan, mainloop, arrays)
    name = (
        f"jbs_{problem.kind}{'_dgrad' * problem.is_dgrad}_{mainloop.namespace}_{problem.w_type}_{c.block_m}x{c.block_n}"
    )
    tiles = math.prod(c.output_tiles(problem))
    loader, schedule = first.loader(), first.schedule()
    if c.split_k == 1:
        return [first.kernel(name, tiles, f"run({schedule}, {loader}, {first.epilogue()})", plan.shared_bytes)]

    workspace = first.parameters.result(jax.ShapeDtypeStruct((tiles, c.split_k, c.acc_bytes // 4), jnp.float32))
    split = f"run_split({schedule}, {loader}, {first.splits()}, (Partial<C>*){workspace})"
    matmul = first.kernel(name, tiles * c.split_k, split, c.shared_bytes(OperandFormats.of(problem)))

    second = _Declarations(problem, plan, mainloop, arrays)
    partials = f"(const Partial<C>*){second.parameters.operand(matmul.results[0])}"
    reduce = f"reduce_splits({second.schedule()}, {second.splits()}, {partials}, {second.epilogue()})"
    return [
        matmul,
        second.kernel("jbs_join", tiles, reduce, quantizing_bytes(c, [output for _, output in plan.writers])),
    ]


class _Declarations:
    """`_Declarations` builds one kernel's parameters. Each method but `kernel` returns a C++ expression."""

    def __init__(self, problem: MatmulProblem, plan: Plan[Config], mainloop: Mainloop, arrays: MatmulArrays) -> None:
        self._problem, self._plan, self._mainloop, self._arrays = problem, plan, mainloop, arrays
        self._formats, self.parameters = OperandFormats.of(problem), Parameters()

    def loader(self) -> str:
        p, parameters, weight = self._problem, self.parameters, self._arrays.weight
        if p.is_plain:
            operands = ", ".join(map(self._matrices, (*self._mainloop.x, weight)))
            return f"Load{{{operands}, {codegen.declare_unaligned_segments(parameters, p, self._arrays.groups)}}}"
        x = ", ".join(map(parameters.operand, self._mainloop.x))
        if p.is_dgrad:
            tiles, scales = codegen.declare_dgrad_weight(parameters, p, weight)
        else:
            tiles, scales = codegen.declare_tiles(parameters, p, weight.tiles), "{}"
        if self._formats.has_group_scales:
            shape = (p.matrices, ceil_div(p.n, self._formats.w_spec.block_rows), ceil_div(p.k, GROUP_K))
            scales = f"{{(const float*){parameters.operand(weight.float_scales, shape)}}}"
        return f"Load{{{{{x}}}, {tiles}, {parameters.integer(ceil_div(p.k, TILE_K))}, {scales}}}"

    def _matrices(self, array: Any) -> str:
        """Passes a plain operand as the `Matrices` of loader_plain.cuh."""
        _, rows, columns = array.shape
        shape = self.parameters.struct("Matrices::Shape", rows=rows, columns=columns)
        return f"{{{self.parameters.operand(array)}, {shape}}}"

    def schedule(self) -> str:
        p, parameters = self._problem, self.parameters
        raster_rows = max(_RASTER_GROUP_BYTES // (p.mean_k_tiles * self._formats.x_row_bytes), _MIN_RASTER_ROWS)
        sizes = codegen.declare_sizes(parameters, p, self._plan.config.block_m, raster_rows)
        return f"{codegen.declare_scheduler(parameters, p, self._arrays.groups, 'DenseScheduler')}, {sizes}"

    def splits(self) -> str:
        return self.parameters.integer(self._plan.config.split_k)

    def epilogue(self) -> str:
        p, parameters, arrays = self._problem, self.parameters, self._arrays
        row_scales = "nullptr" if p.is_plain else codegen.declare_row_scales(parameters, p, arrays.weight.row_scales)
        bias = parameters.operand(arrays.bias, (p.matrices, p.n))
        readers, writers = codegen.EpilogueDeclarations(parameters, arrays.operands).declare(self._plan)
        types = f"C, Loop, {codegen.bias_type(p)}, Functor, {readers.type}, {writers.type}"
        return f"Epilogue<{types}>{{{row_scales}, {bias}, {readers}, {writers}}}"

    def kernel(self, name: str, blocks: int, call: str, shared_bytes: int) -> Kernel:
        c, formats, (namespace, decoder, x_loader, _) = self._plan.config, self._formats, self._mainloop
        ungrouped = "DgradRows" if formats.is_dgrad else "NoGroupScales"
        scales = f"GroupScales<{formats.w_spec.block_rows}>" if formats.has_group_scales else ungrouped
        header, loader, loop = "mainloop", f"Loader<C, Decoder, {x_loader}, {scales}>", "Mainloop"
        if formats.is_plain:
            header, loader, loop = "mainloop_plain", "PlainLoader<C, Decoder>", "PlainMainloop"
        elif formats.is_dgrad:
            header, loop = "mainloop_dgrad", "DgradMainloop"
        preamble = f"""using namespace {namespace};
{functor.source(self._problem.epilogue.program)}
constexpr Tiling C{cpp.from_fields(c, codegen.TILING_FIELDS)};
using Decoder = {decoder};
using Load = {loader};
using Loop = {namespace}::{loop}<C, Load>;
static_assert(sizeof(Decoder::Tile) == {formats.tile_bytes} && sizeof(Partial<C>) == {c.acc_bytes});"""
        body = f"Matmul<C, Loop, {shared_bytes}>::{call};"
        headers = [*codegen.EPILOGUE_HEADERS, f"{namespace}/matmul/{header}.cuh", "sm80/matmul/kernel.cuh"]
        headers += formats.decoder_headers
        return Kernel(
            name, headers, body, blocks, c.threads, self.parameters, preamble, c.resident_blocks, shared_bytes
        )
