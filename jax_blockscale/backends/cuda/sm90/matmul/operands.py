"""Brings activations and float32 scales into the form that an 8-bit mainloop reads."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_blockscale.array.packed import pad_to
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.sm90.matmul.codegen import ARCHITECTURE, x_scales_by_group
from jax_blockscale.backends.gpu import quantize as conversions
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.launch import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul.operands import GROUP_DEPTH
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.backends.interface import Conversion, MatmulProblem
from jax_blockscale.formats import SPECS, Format, Spec

_FOLD_THREADS = 128


def as_e4m3(x: jax.Array | QuantizedArray, problem: MatmulProblem) -> tuple[Kernel | None, list[jax.Array]]:
    """Codes padded to whole groups, and float32 scales for each row or group: these arrays, or a kernel's on them."""
    assert isinstance(problem.x_type, Format)
    spec, depth = SPECS[problem.x_type], round_up(problem.depth, GROUP_DEPTH)
    if isinstance(x, QuantizedArray):
        data, scales, _ = x.to_packed()
    else:
        conversion = Conversion(spec, x.dtype, len(x), problem.tokens, problem.depth, is_transposed=False)
        kernel = conversions.quantize(conversion, spec.scale.rules[0], None, None, spec.has_float_scales)
        if spec.has_float_scales:
            return _as_prologue(kernel), [x]
        data, scales = kernel.compiled(ARCHITECTURE)(x)
    if spec.has_float_scales:
        return None, [pad_to(data, depth), scales.mT if x_scales_by_group(problem) else scales]
    return _as_prologue(_fold(data, scales, spec, depth)), [data, scales]


def _as_prologue(kernel: Kernel) -> Kernel:
    body = f"allow_next_kernel();\n  {kernel.body}"
    return dataclasses.replace(kernel, headers=[*kernel.headers, "common/ptx/pdl.cuh"], body=body)


def _fold(data: jax.Array, scales: jax.Array, spec: Spec, depth: int) -> Kernel:
    batch, tokens, blocks = scales.shape
    parameters = Parameters()
    arguments = (
        parameters.operand(data),
        parameters.operand(scales),
        parameters.result(jax.ShapeDtypeStruct((batch, tokens, depth), jnp.uint8)),
        parameters.result(jax.ShapeDtypeStruct((batch, tokens, 1), jnp.float32)),
        parameters.result(jax.ShapeDtypeStruct((batch, spec.blocks(depth), tokens), jnp.uint8)),
        parameters.scalars("FoldedRows", (tokens, blocks, spec.blocks(depth))),
    )
    body = f"fold_row<{arrays.encoding(spec.element)}, {_FOLD_THREADS}>({', '.join(arguments)});"
    return Kernel("jbs_fold_rows", ["common/quantize/fold_rows.cuh"], body, batch * tokens, _FOLD_THREADS, parameters)
