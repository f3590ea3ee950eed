"""The back end for RTX 50 cards: `sm80`, but two quantized operands meet on block-scaled tensor cores."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.packed import Packed, pad_to, unpack_codes
from jax_blockscale.array.prepared import Tiled
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm80.matmul.codegen import kernels
from jax_blockscale.backends.cuda.sm80.matmul.config import CODED_DEPTH, Config, Operands
from jax_blockscale.backends.cuda.sm120.matmul.codegen import ELEMENTS, Declarations
from jax_blockscale.backends.gpu.launch import chain
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.backends.interface import Conversion, MatmulKernel, MatmulProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.problems.groups import Groups, Segments


class Sm120(Sm80):
    name = "sm120"
    is_verified = False
    nominal_gpu = Gpu("RTX 5090", (12, 0), multiprocessors=170, shared_bytes=99 * 1024)

    def gpu_refusal(self, gpu: Gpu) -> str | None:
        return None if gpu.capability[0] == 12 else f"{gpu.name} does not have compute capability 12"

    @property
    def architecture(self) -> str:
        return f"{super().architecture}a"

    def layout(self, x_format: Format | None, format: Format) -> Layout:
        if x_format is None or not self.takes_quantized(x_format, format):
            return Layout.BF16
        return Layout.SCALED_FP4 if Operands(format, x_format=x_format).x_bits == 4 else Layout.SCALED

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        x, w = SPECS[x_format], SPECS[format]
        return x.scale is w.scale and not x.has_float_scales and x.element in ELEMENTS and w.element in ELEMENTS

    def matmul(self, problem: MatmulProblem) -> MatmulKernel:
        if not isinstance(problem.x_type, Format):
            return super().matmul(problem)
        return _Matmul(self, problem, problem.x_type, self._matmul_plan(problem))


@dataclasses.dataclass(frozen=True)
class _Matmul:
    backend: Sm120
    problem: MatmulProblem
    x_format: Format
    plan: Plan[Config]

    @property
    def config(self) -> Mapping[str, Any]:
        cores = self.backend.layout(self.x_format, self.problem.format)
        return {"tensor_cores": str(cores), "architecture": self.backend.architecture, **self.plan.report}

    def __call__(
        self,
        x: jax.Array | QuantizedArray,
        weight: Tiled,
        bias: jax.Array | None,
        groups: Groups | Segments | None,
        operands: Sequence[jax.Array],
    ) -> Any:
        launches = [each.compiled(self.backend.architecture) for each in kernels(self.problem, self.plan, Declarations)]
        rows = self._as_rows(x.to_packed() if isinstance(x, QuantizedArray) else self._quantized(x))
        inputs = rows, weight.tiles, [groups] * len(launches), weight.row_scales, bias, operands
        return self.problem.epilogue.unflatten(chain(launches, jax.tree.leaves(inputs)))

    def _quantized(self, x: jax.Array) -> Packed:
        spec = SPECS[self.x_format]
        conversion = Conversion(spec, x.dtype, len(x), self.problem.tokens, self.problem.depth, is_transposed=False)
        return self.backend.quantize(conversion, spec.scale.rules[0], x, spec.activation_tensor_scale, None)

    def _as_rows(self, x: Packed) -> Packed:
        """As `CodedRows` reads them."""
        spec, x_bits = SPECS[self.x_format], Operands.of(self.problem).x_bits
        codes, depth = x.data, round_up(self.problem.depth, CODED_DEPTH)
        if (bits := spec.element.bits) < x_bits:
            codes = unpack_codes(codes, bits) << (2 if bits == 4 else 0)
        return x._replace(data=pad_to(codes, depth * x_bits // 8), scales=pad_to(x.scales, spec.blocks(depth)))
