"""Puts the block-scaled mainloop of cc/kernels/sm120 into the `sm80` kernel."""

from jax_blockscale.array.packed import Packed, pad_to, unpack_codes
from jax_blockscale.backends.cuda.sm80.matmul.codegen import Mainloop
from jax_blockscale.backends.cuda.sm80.matmul.config import QUANTIZED_BLOCK_K, OperandFormats
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import E2M1, E2M3, E3M2, E4M3, E5M2

ELEMENTS = {E2M1: "e2m1", E2M3: "e2m3", E3M2: "e3m2", E4M3: "e4m3", E5M2: "e5m2"}


def scaled_mainloop(problem: MatmulProblem, x: Packed) -> Mainloop:
    """Returns the block-scaled mainloop for `problem`, with the quantized activations `x` in the form that it reads."""
    formats = OperandFormats.of(problem)
    kind = "kNvfp4" if formats.x_spec.has_tensor_scale else "kMxfp4" if formats.x_bits == 4 else "kBytes"
    x_codes, w_codes = (f"Kind::{kind}, Element::{ELEMENTS[spec.element]}" for spec in (formats.x_spec, formats.w_spec))
    return Mainloop("sm120", f"Unpacker<{w_codes}>", f"QuantizedRows<C, {x_codes}>", _as_rows(x, formats, problem.k))


def _as_rows(x: Packed, formats: OperandFormats, k: int) -> Packed:
    """Returns `x` as `QuantizedRows` reads it: padded to whole stages, with each code in the bits the MMA takes."""
    codes, padded = x.data, round_up(k, QUANTIZED_BLOCK_K)
    if (bits := formats.x_spec.element.bits) < formats.x_bits:
        codes = unpack_codes(codes, bits) << (2 if bits == 4 else 0)
    scales_length = formats.x_spec.blocks(padded)
    return x._replace(data=pad_to(codes, padded * formats.x_bits // 8), scales=pad_to(x.scales, scales_length))
