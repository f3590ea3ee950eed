"""Runs a product as one kernel, or where K is split, as two."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.gpu.backend import Portable
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.matmul.operands import as_bfloat16
from jax_blockscale.backends.interface import Conversion, MatmulProblem
from jax_blockscale.backends.rocm import launch
from jax_blockscale.backends.rocm.matmul.codegen import Source
from jax_blockscale.backends.rocm.matmul.config import Config
from jax_blockscale.backends.rocm.matmul.operands import Pair, factored, in_whole_pieces
from jax_blockscale.formats import SPECS, Spec
from jax_blockscale.problems.groups import Groups, Segments


@dataclasses.dataclass(frozen=True)
class Matmul:
    backend: Portable
    problem: MatmulProblem
    shape: Config

    @property
    def config(self) -> Mapping[str, Any]:
        return {
            "tensor_cores": "scaled" if Pair.of(self.problem).x_format else "bf16",
            **dataclasses.asdict(self.shape),
        }

    @property
    def holds_quantized_blocks(self) -> bool:
        """Whether each block of a quantized result lies within one tile."""
        outputs = arrays.outputs(self.problem.epilogue)
        return all(self.shape.channels % output.view.span == 0 for output in outputs if output.spec)

    def __call__(
        self,
        x: jax.Array | QuantizedArray,
        weight: Packed,
        bias: jax.Array | None,
        groups: Groups | Segments | None,
        operands: Sequence[jax.Array],
    ) -> Any:
        matrices, row_scales = self._matrices(x, weight)
        first = Source(self.problem, self.shape)
        product = first.schedule(groups), first.mainloop(matrices)
        if self.shape.split_k == 1:
            stages = [first.matmul(*product, first.epilogue(row_scales, bias, operands))]
        else:
            second = Source(self.problem, self.shape)
            parts = second.workspace(is_written=False)  # a chain gives it first
            stages = [
                first.matmul(*product, first.workspace(is_written=True)),
                second.reduce(second.schedule(groups), parts, second.epilogue(row_scales, bias, operands)),
            ]
        return self.problem.epilogue.unflatten(launch.run(*stages))

    def _matrices(self, x: jax.Array | QuantizedArray, weight: Packed) -> tuple[Sequence[jax.Array], jax.Array | None]:
        """What the mainloop reads, and the factor that it leaves out of each channel."""
        pair = Pair.of(self.problem)
        if pair.x_format is not None:
            packed = x.to_packed() if isinstance(x, QuantizedArray) else self._quantized(x, SPECS[pair.x_format])
            return (*in_whole_pieces(packed.data, packed.scales), *in_whole_pieces(weight.data, weight.scales)), None
        assert not isinstance(x, QuantizedArray)
        scales, row_scales = factored(weight, SPECS[pair.format], self.problem.depth)
        return (as_bfloat16(x), *in_whole_pieces(weight.data, scales)), row_scales

    def _quantized(self, x: jax.Array, spec: Spec) -> Packed:
        batch, tokens, depth = x.shape
        conversion = Conversion(spec, x.dtype, batch, tokens, depth, is_transposed=False)
        return self.backend.quantize(conversion, spec.scale.rules[0], x, None, None)
