"""This module describes a matmul's pair of operands, and brings plain activations to 16-bit tensor cores."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import SPECS, Format, Scale, Spec, spec_of
from jax_blockscale.precision import Precision, nearest_bfloat16

GROUP_K = 128  # the length of a scale group: the values along K that share a float32 scale
_BFLOAT16_DECODERS = {Scale.E8M0: "MxDecoder", Scale.E4M3: "Nvfp4Decoder", Scale.FLOAT32: "UnscaledDecoder"}


@dataclasses.dataclass(frozen=True)
class OperandFormats:
    """`OperandFormats` says what a GPU mainloop multiplies. Each back end's subclass adds what its kernel needs."""

    format: Format | None  # the weight's format, or None for a plain weight
    x_format: Format | None = None  # the format of activations that stay quantized, or None for bfloat16
    terms: int = 1  # bfloat16 values that add up to one activation. Two hold a float16, and 16 bits of a float32
    is_dgrad: bool = False  # the weight is blocked along N
    w_is_transposed: bool = dataclasses.field(default=False, kw_only=True)  # a plain weight's rows run along K
    is_float16: bool = dataclasses.field(default=False, kw_only=True)  # the tensor cores take float16
    rounds_w: bool = dataclasses.field(default=False, kw_only=True)  # a dgrad may round the weight to bfloat16
    has_float16_scales: bool = dataclasses.field(default=False, kw_only=True)  # as in `MatmulProblem`
    w_terms: int = dataclasses.field(default=1, kw_only=True)  # bfloat16 values that add up to one integer weight

    @classmethod
    def of(cls, problem: MatmulProblem) -> Self:
        is_integer, is_highest = not problem.is_plain and problem.spec.is_integer, problem.options.is_highest
        # Only an integer weight may be rounded to float16. A dgrad sums over rows, whose bfloat16 scales may lie too
        # far apart for that.
        may_round = is_integer and not is_highest and (problem.has_float16_scales or not problem.is_dgrad)
        is_float16 = problem.x_type == jnp.float16 and (problem.is_plain or may_round)
        is_split = problem.x_format is None and problem.x_type != jnp.bfloat16 and not (problem.is_plain or is_float16)
        format, terms = None if problem.is_plain else problem.format, 2 if is_split else 1
        w_is_transposed = problem.is_plain and problem.w_is_transposed
        rounds_w = problem.is_dgrad and problem.options.precision is Precision.BFLOAT16
        return cls(
            format,
            problem.x_format,
            terms,
            problem.is_dgrad,
            w_is_transposed=w_is_transposed,
            rounds_w=rounds_w,
            is_float16=is_float16,
            has_float16_scales=problem.has_float16_scales,
            w_terms=2 if is_integer and (is_split or is_highest) else 1,
        )

    @property
    def is_plain(self) -> bool:
        return self.format is None

    @property
    def w_spec(self) -> Spec:
        assert self.format is not None
        return spec_of(self.format, self.has_float16_scales)

    @property
    def x_spec(self) -> Spec:
        assert self.x_format is not None
        return SPECS[self.x_format]

    @property
    def is_integer(self) -> bool:
        return not self.is_plain and self.w_spec.is_integer

    @property
    def operand_type(self) -> str:
        """Returns the type in which 16-bit tensor cores take both operands."""
        return "float16" if self.is_float16 else "bfloat16"

    @property
    def term_pairs(self) -> int:
        """Returns the number of MMAs for each 16 of K. The product of two second terms needs none."""
        return self.terms + self.w_terms - 1

    @property
    def converts_scales(self) -> bool:
        """Says whether the decoder must convert an integer weight's scales to the other 16-bit type."""
        return self.is_integer and self.has_float16_scales != self.is_float16

    @property
    def decodes_like(self) -> Format | None:
        """Returns the format whose decoding time the cost models take for this weight."""
        if not self.is_integer or self.w_terms > 1 or self.converts_scales:
            return self.format
        return Format.NVFP4 if self.is_float16 or self.w_spec.has_zero_points else Format.MXFP4

    @property
    def decoder_headers(self) -> tuple[str, ...]:
        """Returns the headers that the decoder needs beyond its mainloop's."""
        return ("common/format/decode_integer.cuh",) * self.is_integer

    @property
    def bfloat16_decoder(self) -> str:
        """Returns the C++ type that decodes a weight of the bfloat16 layout, or a plain one."""
        if self.is_plain:
            return f"PlainDecoder<{int(self.w_is_transposed)}>"
        spec, element = self.w_spec, cpp.encoding(self.w_spec.element)
        if spec.is_integer:
            blocks = f"{spec.blocks(TILE_K)}, {int(spec.has_zero_points)}, {spec.scale.value.name}"
            forward = f"IntegerDecoder<{element}, {blocks}, {self.operand_type}, {self.w_terms}>"
            return f"TransposedIntegerDecoder<{forward}, {element}>" if self.is_dgrad else forward
        forward = f"{_BFLOAT16_DECODERS[spec.scale]}<{element}>"
        return f"TransposedDecoder<{forward}, {element}, {int(self.rounds_w)}>" if self.is_dgrad else forward

    @property
    def tile_bytes(self) -> int:
        """Returns the size of one tile of the weight."""
        return 2 * TILE_N * TILE_K if self.is_plain else prepared.tile_bytes(self.w_spec)


def with_whole_vectors(x: jax.Array) -> jax.Array:
    """Returns a bfloat16 array whose rows are padded to a multiple of 16 bytes, as asynchronous copies need."""
    return pad_to(x, round_up(x.shape[-1], 8))


def as_terms(x: jax.Array, formats: OperandFormats) -> jax.Array:
    """Returns `x` as the 16-bit tensor cores take it, padded to whole tiles of K."""
    return pad_to(x, round_up(x.shape[-1], TILE_K)) if formats.is_float16 else as_bfloat16(x)


def as_bfloat16(x: jax.Array) -> jax.Array:
    """Returns the bfloat16 terms of `x`, padded to whole tiles of K. The tiles of two terms alternate."""
    x = pad_to(x, round_up(x.shape[-1], TILE_K))
    if x.dtype == jnp.bfloat16:
        return x
    high = nearest_bfloat16(x)
    terms = high, jnp.where(jnp.isfinite(x), x - high, 0)
    return merge_last(jnp.stack([split_last(term, TILE_K) for term in terms], axis=-2), 3).astype(jnp.bfloat16)
