"""The back end for AMD's CDNA4. All but its products and attention are the portable kernels."""

from collections.abc import Sequence

import jax

from jax_blockscale.backends import native
from jax_blockscale.backends.gpu.attention.codegen import Stage
from jax_blockscale.backends.gpu.backend import Portable
from jax_blockscale.backends.gpu.launch import MAX_SIZE, Kernel
from jax_blockscale.backends.interface import AttentionKernel, MatmulOptions, MatmulProblem
from jax_blockscale.backends.rocm import compiler, launch
from jax_blockscale.backends.rocm.attention import flash as attention
from jax_blockscale.backends.rocm.matmul import config, operands
from jax_blockscale.backends.rocm.matmul.kernel import Matmul
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import Call, Options

_MAX_DEPTH = 2**28  # so that a row's bytes are an int32


class Gfx950(Portable):
    name = "gfx950"
    platform = "rocm"
    is_verified = False

    def unavailable(self, assume_hardware: bool) -> str | None:
        if not assume_hardware and (reason := _gpu_refusal()):
            return reason
        if not assume_hardware and not native.HAS_ROCM_LAUNCHER:
            return "this build has no ROCm launcher"
        return compiler.unavailable()

    def check(self, options: MatmulOptions) -> None:
        if (options.split_k or 1) > config.MAX_SPLIT_K:
            raise ValueError(
                f"split_k={options.split_k} is more than the {config.MAX_SPLIT_K} that the {self.name} kernel takes"
            )

    def layout(self, x_format: Format | None, format: Format) -> None:
        return None

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return x_format in operands.SCALED_FORMATS and format in operands.SCALED_FORMATS

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        is_held = self.matmul(problem).holds_quantized_blocks
        return None if is_held else "the tile that suits this product cannot hold the quantized blocks"

    def matmul(self, problem: MatmulProblem) -> Matmul:
        if max(problem.out_shape) > MAX_SIZE or problem.depth > _MAX_DEPTH:
            raise ValueError(
                f"the {self.name} kernel takes sizes up to {MAX_SIZE} and a K up to {_MAX_DEPTH}; "
                f"split this {problem.out_shape} product, whose K is {problem.depth}"
            )
        return Matmul(self, problem, config.choose(problem))

    def attention_refusal(self, call: Call, options: Options) -> str | None:
        return attention.refusal(call, options)

    def attention(self, call: Call, options: Options) -> AttentionKernel:
        return attention.Attention(call, options)

    def launch(self, kernel: Kernel, *operands: jax.Array) -> Sequence[jax.Array]:
        return launch.run(Stage(kernel, list(operands)))


def _gpu_refusal() -> str | None:
    """Of this process's first ROCm device; its others are taken to be alike."""
    try:
        device = jax.local_devices(backend="rocm")[0]
    except RuntimeError:
        return None
    architecture = str(device.compute_capability).partition(":")[0]
    return None if architecture == compiler.ARCHITECTURE else f"{device.device_kind} is {architecture}, not gfx950"
