"""This module quantizes a matmul's activations, for the kernels that take them packed."""

import jax

from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends.interface import Backend, QuantizeProblem
from jax_blockscale.formats import SPECS, Format, Spec


def packed_activations(backend: Backend, x: Operand, format: Format) -> Packed:
    """Returns `[batch, M, K]` activations in `format`. Plain ones are quantized along K by its default rule."""
    if isinstance(x, QuantizedArray):
        return x.to_packed()
    spec = SPECS[format]
    return backend.quantize(along_k(x, spec), spec.scale.rules[0], x, spec.activation_tensor_scale, None)


def along_k(x: jax.Array, spec: Spec) -> QuantizeProblem:
    """Returns the problem of quantizing `[batch, M, K]` activations in blocks along K."""
    batch, m, k = x.shape
    return QuantizeProblem(spec, x.dtype, batch, m, k, is_transposed=False)
