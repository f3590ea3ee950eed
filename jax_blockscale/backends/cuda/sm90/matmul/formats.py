"""This module says which tensor cores, decoder and mainloop multiply a pair of operands on Hopper."""

import dataclasses
import enum
from typing import Self

from jax_blockscale.array.bit_layouts import TILE_K, Layout
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.matmul import multipliers, operands
from jax_blockscale.backends.gpu.matmul.operands import GROUP_K
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format, Spec

_SUB_BYTE_MX = (Format.MXFP4, Format.MXFP6_E2M3, Format.MXFP6_E3M2)
_MXFP8 = (Format.MXFP8_E4M3, Format.MXFP8_E5M2)
# Each format of activations meets these formats of weight on FP8 tensor cores.
FP8_PAIRS = {
    Format.FP8_1X128: (Format.FP8_128X128, Format.FP8_1X128, *_SUB_BYTE_MX),
    Format.FP8_ROW: (Format.FP8_ROW, *_SUB_BYTE_MX),
    **dict.fromkeys(_MXFP8, (*_MXFP8, *_SUB_BYTE_MX)),
}


class Scaling(enum.StrEnum):
    """A `Scaling` says what shares one float32 scale of an operand, once any scale bytes are in its elements."""

    NONE = "kNone"  # the operand has no scales
    ROW = "kRow"  # a whole row
    GROUP = "kGroup"  # a scale group: 128 of K in one row
    BLOCK = "kBlock"  # 128 of K in 128 rows

    @classmethod
    def of(cls, spec: Spec) -> "Scaling":
        if not spec.has_float_scales or spec.block is None:
            return cls.ROW
        return cls.GROUP if spec.block_rows == 1 else cls.BLOCK


@dataclasses.dataclass(frozen=True)
class OperandFormats(operands.OperandFormats):
    """`OperandFormats` sends quantized activations to FP8 tensor cores, and plain ones to bfloat16 tensor cores."""

    is_dequantized: bool = False  # the weight is an MX one that dequant_to_fp8.py has decoded

    @classmethod
    def of(cls, problem: MatmulProblem) -> Self:
        return dataclasses.replace(super().of(problem), is_dequantized=problem.dequantized_from is not None)

    @property
    def x_scaling(self) -> Scaling:
        return Scaling.NONE if self.x_format is None else Scaling.of(self.x_spec)

    @property
    def folds_x(self) -> bool:
        """Says whether the activations have MX scales, which a prologue folds into one scale for each row."""
        return self.x_format is not None and self.x_spec.is_mx

    @property
    def layout(self) -> Layout:
        return Layout.BF16 if self.x_scaling is Scaling.NONE else Layout.FP8

    @property
    def w_scaling(self) -> Scaling:
        return Scaling.NONE if self.is_plain else Scaling.of(self.w_spec)

    @property
    def promotes(self) -> bool:
        """Says whether the mainloop needs a second accumulator: for FP8 MMAs, or float32 scales that vary along K."""
        return self.layout is Layout.FP8 or (self.w_scaling in (Scaling.GROUP, Scaling.BLOCK) and not self.is_dgrad)

    @property
    def is_in_place(self) -> bool:
        """Says whether the MMA reads the weight straight from shared memory, with no decoding."""
        return self.layout is Layout.FP8 and self.w_spec.has_float_scales

    @property
    def needs_swap_ab(self) -> bool:
        """Says whether M must be the MMA's columns. It can be the rows only under one scale for all of an MMA's N."""
        return self.x_scaling is not Scaling.GROUP or not (self.is_dequantized or self.w_scaling is Scaling.BLOCK)

    @property
    def decoder(self) -> str:
        """Returns the C++ type that turns the weight's tiles into MMA operands."""
        if self.layout is Layout.BF16:
            return self.bfloat16_decoder
        kind = "Dequantized" if self.is_dequantized else "InPlace" if self.is_in_place else "Folding"
        return f"{kind}Decoder<{cpp.encoding(self.w_spec.element)}>"

    @property
    def x_row_bytes(self) -> int:
        """Returns the bytes that a row of x takes for each tile of K. An MMA takes 32 of those bytes."""
        return TILE_K * (1 if self.layout is Layout.FP8 else 2 * self.terms)

    def stage_bytes(self, config: Config) -> int:
        """Returns the size of a loader's `Stage`."""
        x_rows = 0 if config.resident_rows else config.block_m
        tiles = config.block_k_tiles * (x_rows * self.x_row_bytes + config.block_n_tiles * self.tile_bytes)
        if self.is_dgrad:
            sets = config.block_n_tiles if multipliers.has_groups(self.w_spec) else 1
            return round_up(tiles + sets * config.block_k * 4, 1024)
        groups = config.block_k // GROUP_K
        x_scales = config.block_m * {Scaling.ROW: 1, Scaling.GROUP: groups}.get(self.x_scaling, 0)
        w_rows = {Scaling.GROUP: config.block_n, Scaling.BLOCK: ceil_div(config.block_n, 128)}.get(self.w_scaling, 0)
        return round_up(tiles + 4 * (x_scales + groups * w_rows), 1024)
