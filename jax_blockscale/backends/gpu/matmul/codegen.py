"""A product as the C++ objects of cc/kernels/common/matmul."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.epilogue.operands import Input, Object, Output
from jax_blockscale.backends.gpu.launch import Parameters
from jax_blockscale.backends.gpu.matmul.config import Tiling
from jax_blockscale.backends.gpu.matmul.epilogue import Reader, Writer
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem

TILING_FIELDS = (
    *("tokens", "channel_groups", "group_tiles", "k_groups", "depth", "stages", "grain"),
    *("chunk_quads", "unrolls_chunks"),
)


def designated(tiling: Tiling, fields: Iterable[str]) -> str:
    return f"{{{', '.join(f'.{field} = {int(getattr(tiling, field))}' for field in fields)}}}"


def bias_type(problem: MatmulProblem) -> str:
    return "NoBias" if problem.bias_dtype is None else problem.bias_dtype.name


def declare_sizes(parameters: Parameters, p: MatmulProblem, block_tokens: int, band_tokens: int) -> str:
    """`band_tokens` are those whose activations may stay in L2 while the weights stream past."""
    band = max(1, min(band_tokens // block_tokens, ceil_div(p.tokens, block_tokens)))
    return parameters.scalars("Problem", (p.batch, p.tokens, p.channels, p.k_tiles, p.x_is_batched, band))


def declare_scheduler(parameters: Parameters, p: MatmulProblem, dense: str) -> Object:
    def indices(*shape: int) -> str:
        return parameters.operand(jax.ShapeDtypeStruct(shape, jnp.int32))

    if p.is_k_grouped:
        return Object("SegmentedScheduler<C>", f"{{{indices(p.batch + 1)}}}")
    if not p.is_m_grouped:
        return Object(f"{dense}<C>", "")
    members = [indices(p.batch, p.group_counts.groups), indices(p.batch), indices(p.batch)]
    members.append(parameters.scalars("Groups::Counts", (p.group_counts.groups, p.group_counts.experts)))
    return Object("RaggedScheduler<C>", f"{{{', '.join(members)}}}")


class Parts:
    """Declares an epilogue's operands, and its readers and writers. Each starts with the braces of its base class."""

    def __init__(self, parameters: Parameters, problem: MatmulProblem, tiling: str = "C") -> None:
        self._parameters, self._declare = parameters, arrays.Declarations(parameters, problem.epilogue, channels=2)
        self._tiling = tiling

    def reader(self, kind: Reader, input: Input) -> Object:
        return self._around(kind, self._declare.input(input))

    def writer(self, kind: Writer, output: Output) -> Object:
        if kind is not Writer.TRANSPOSING:
            return self._around(kind, self._declare.output(output))
        assert isinstance(output.type, jax.ShapeDtypeStruct)
        members = f"{{}}, {self._parameters.result(output.type)}, {self._declare.view(output.view)}"
        return Object(f"{kind}<{self._tiling}, {output.type.dtype.name}, {output.view.type}>", members)

    def _around(self, kind: Reader | Writer, array: Object) -> Object:
        return Object(f"{kind}<{self._tiling}, {array.type}>", f"{{}}, {{{array.members}}}")


def as_tuple(objects: list[Object]) -> Object:
    return Object(f"Tuple<{', '.join(each.type for each in objects)}>", ", ".join(map(str, objects)))
