"""Writes the few lines of CUDA C++ that pick a kernel's parts from cc/kernels/sm80.

Kernels take their operands in the order in which they are declared here.
"""

import math

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_DEPTH, TILE_ROWS
from jax_blockscale.backends.cuda.sm80.matmul.config import Config, Operands
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.launch import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul import codegen as source
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, quantizing_bytes
from jax_blockscale.backends.gpu.matmul.operands import BFLOAT16_DECODERS, GROUP_DEPTH
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion import functor

# Activations that are expected to stay in L2 while weights stream past. Ampere's smaller cards have under 6 MB.
_BAND_BYTES, _MIN_BAND_TOKENS = 4 << 20, 1024


def kernels(problem: MatmulProblem, plan: Plan[Config], declarations: type["Declarations"]) -> list[Kernel]:
    """One, or where K is split, two. The problem's sizes are parameters; only their alignment reaches the source."""
    c, first = plan.config, declarations(problem, plan)
    name = f"jbs_{problem.kind}_{first.backend}_{problem.format}_{c.tokens}x{c.channels}"
    tiles = math.prod(c.output_tiles(problem))
    loader, schedule = first.loader(), first.schedule()
    if c.split_k == 1:
        return [first.kernel(name, tiles, f"run({schedule}, {loader}, {first.epilogue()})", plan.shared_bytes)]

    second, sums = declarations(problem, plan), jax.ShapeDtypeStruct((tiles, c.split_k, c.sum_bytes // 4), jnp.float32)
    split = f"run_split({schedule}, {loader}, {first.splits()}, (Partial<C>*){first.parameters.result(sums)})"
    partials = f"(const Partial<C>*){second.parameters.operand(sums)}"
    join = f"join({second.schedule()}, {second.splits()}, {partials}, {second.epilogue()})"
    return [
        first.kernel(name, tiles * c.split_k, split, c.shared_bytes(Operands.of(problem))),
        second.kernel("jbs_join", tiles, join, quantizing_bytes(c, [output for _, output in plan.writers])),
    ]


class Declarations:
    """One kernel's parameters. Each method returns C++."""

    backend = "sm80"  # whose folder and namespace have the mainloop

    def __init__(self, problem: MatmulProblem, plan: Plan[Config]) -> None:
        self._problem, self._plan, self._operands = problem, plan, Operands.of(problem)
        self.parameters = Parameters()

    def operand_types(self) -> tuple[str, str]:
        """The weight's decoder, and the activations."""
        spec = SPECS[self._problem.format]
        decoder = f"{BFLOAT16_DECODERS[spec.scale]}<{arrays.encoding(spec.element)}>"
        return decoder, f"Bfloat16Rows<C, {self._operands.terms}>"

    def activations(self, *rows: int) -> str:
        return self._operand(jnp.bfloat16, *rows, round_up(self._problem.depth, TILE_DEPTH) * self._operands.terms)

    def loader(self) -> str:
        p, spec, x_tiles = self._problem, SPECS[self._problem.format], ceil_div(self._problem.depth, TILE_DEPTH)
        x = self.activations(p.batch if p.x_is_batched else 1, p.tokens)
        tiles = self._operand(jnp.uint8, p.matrices, p.channel_tiles, p.k_tiles, self._operands.tile_bytes)
        scales = ""
        if self._operands.has_group_scales:
            rows, groups = ceil_div(p.channels, spec.block_rows), ceil_div(p.depth, GROUP_DEPTH)
            scales = self._operand(jnp.float32, p.matrices, rows, groups)
        return (
            f"Load{{{{{x}}}, (const Decoder::Tile*){tiles}, {self.parameters.scalars('int', [x_tiles])}, {{{scales}}}}}"
        )

    def schedule(self) -> str:
        p, parameters = self._problem, self.parameters
        band_tokens = max(_BAND_BYTES // (p.mean_k_tiles * self._operands.token_bytes), _MIN_BAND_TOKENS)
        sizes = source.declare_sizes(parameters, p, self._plan.config.tokens, band_tokens)
        return f"{source.declare_scheduler(parameters, p, 'DenseScheduler')}, {sizes}"

    def splits(self) -> str:
        return self.parameters.scalars("int", [self._plan.config.split_k])

    def epilogue(self) -> str:
        p = self._problem
        row_scales = self._operand(jnp.float32, p.matrices, p.channel_tiles * TILE_ROWS)
        bias = "nullptr" if p.bias_dtype is None else self._operand(p.bias_dtype, p.matrices, p.channels)
        parts = source.Parts(self.parameters, p)
        readers = source.as_tuple([parts.reader(*each) for each in self._plan.readers])
        writers = source.as_tuple([parts.writer(*each) for each in self._plan.writers])
        types = f"C, Loop, {source.bias_type(p)}, Functor, {readers.type}, {writers.type}"
        return f"Epilogue<{types}>{{{row_scales}, {bias}, {readers}, {writers}}}"

    def kernel(self, name: str, blocks: int, call: str, shared_bytes: int) -> Kernel:
        c, spec = self._plan.config, SPECS[self._problem.format]
        scales = f"GroupScales<{spec.block_rows}>" if self._operands.has_group_scales else "NoGroupScales"
        decoder, activations = self.operand_types()
        preamble = f"""using namespace {self.backend};
{functor.source(self._problem.epilogue.program)}
constexpr Tiling C{source.designated(c, source.TILING_FIELDS)};
using Decoder = {decoder};
using Load = Loader<C, Decoder, {activations}, {scales}>;
using Loop = {self.backend}::Mainloop<C, Load>;
static_assert(sizeof(Decoder::Tile) == {self._operands.tile_bytes} && sizeof(Partial<C>) == {c.sum_bytes});"""
        body = f"Matmul<C, Loop, {shared_bytes}>::{call};"
        headers = [
            "common/epilogue/operations.cuh",
            "common/epilogue/quantizer.cuh",
            f"{self.backend}/matmul/mainloop.cuh",
            "sm80/matmul/kernel.cuh",
        ]
        return Kernel(
            name, headers, body, blocks, c.threads, self.parameters, preamble, c.resident_blocks, shared_bytes
        )

    def _operand(self, dtype: jax.typing.DTypeLike, *shape: int) -> str:
        return self.parameters.operand(jax.ShapeDtypeStruct(shape, dtype))
