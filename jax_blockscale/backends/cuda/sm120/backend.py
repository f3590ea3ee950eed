"""Defines the back end for RTX 50 cards, whose block-scaled `mma.sync` multiplies two quantized operands."""

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.activations import packed_activations
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm80.matmul.codegen import Mainloop
from jax_blockscale.backends.cuda.sm80.matmul.config import OperandFormats
from jax_blockscale.backends.cuda.sm120.matmul.codegen import ELEMENTS, scaled_mainloop
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem
from jax_blockscale.formats import SPECS, Format


class Sm120(Sm80):
    """`Sm120` is `Sm80` with another mainloop for the pairs of formats that its tensor cores take."""

    name = "sm120"
    is_verified = False
    nominal_gpu = Gpu("RTX 5090", (12, 0), multiprocessors=170, shared_bytes=99 * 1024)

    def gpu_unsupported_reason(self, gpu: Gpu) -> str | None:
        return None if gpu.capability[0] == 12 else f"{gpu.name} does not have compute capability 12"

    @property
    def architecture(self) -> str:
        return f"{super().architecture}a"

    def layout(self, x_format: Format | None, format: Format) -> Layout:
        if x_format is None or not self.takes_quantized(x_format, format):
            return Layout.BF16
        return Layout.SCALED_FP4 if OperandFormats(format, x_format).x_bits == 4 else Layout.SCALED

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        x, w = SPECS[x_format], SPECS[format]
        return x.scale is w.scale and not x.has_float_scales and x.element in ELEMENTS and w.element in ELEMENTS

    def _mainloop(self, problem: MatmulProblem, arrays: MatmulArrays) -> Mainloop:
        if problem.x_format is None:
            return super()._mainloop(problem, arrays)
        return scaled_mainloop(problem, packed_activations(self, arrays.x, problem.x_format))
