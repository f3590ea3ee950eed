"""This module defines the block-scaled formats. `SPECS` is the one table of their elements, scales and blocks."""

from __future__ import annotations

import dataclasses
import enum
import math
from typing import Any

import ml_dtypes
import numpy as np


@dataclasses.dataclass(frozen=True)
class Encoding:
    """An `Encoding` says how a *code*, the bit pattern of an element of at most eight bits, stands for a number."""

    dtype: np.dtype
    bits: int
    mantissa_bits: int
    min_exponent: int  # the exponent of the smallest normal value
    largest: float  # the largest finite value

    @classmethod
    def floating(cls, dtype: Any) -> Encoding:
        info = ml_dtypes.finfo(dtype)
        return cls(np.dtype(dtype), info.bits, info.nmant, info.minexp, float(info.max))

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype.name

    @property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.largest))

    @property
    def fields(self) -> dict[str, int]:
        """Returns the fields of `Encoding` in cc/kernels/common/format/codes.cuh, in their order."""
        return {
            "bits": self.bits,
            "mantissa_bits": self.mantissa_bits,
            "min_exponent": self.min_exponent,
            "max_exponent": self.max_exponent,
            "largest_mantissa": int(np.float32(self.largest).view(np.uint32)) & 0x7FFFFF,
            "is_integer": int(self.is_integer),
        }

    @property
    def values(self) -> np.ndarray:
        """Returns the float32 value of every code, indexed by the code."""
        values = np.arange(1 << self.bits, dtype=np.uint8).view(self.dtype).astype(np.float32)
        return values / (1 << self.mantissa_bits) if self.is_integer else values


E2M1 = Encoding.floating(ml_dtypes.float4_e2m1fn)
E2M3 = Encoding.floating(ml_dtypes.float6_e2m3fn)
E3M2 = Encoding.floating(ml_dtypes.float6_e3m2fn)
E4M3 = Encoding.floating(ml_dtypes.float8_e4m3fn)
E5M2 = Encoding.floating(ml_dtypes.float8_e5m2)
INT8 = Encoding(np.dtype(np.int8), bits=8, mantissa_bits=6, min_exponent=0, largest=127 / 64)
# The integer formats' codes are whole numbers, where `mxint8`'s have six fraction bits.
INT4 = Encoding(np.dtype(ml_dtypes.int4), bits=4, mantissa_bits=0, min_exponent=0, largest=7)
UINT4 = Encoding(np.dtype(ml_dtypes.uint4), bits=4, mantissa_bits=0, min_exponent=0, largest=15)
WHOLE_INT8 = Encoding(np.dtype(np.int8), bits=8, mantissa_bits=0, min_exponent=0, largest=127)

E8M0_BIAS = 127
E8M0_NAN = 0xFF
E4M3_NAN = 0x7F


RULES = ("rceil", "floor", "even", "nearest", "mse")


class Scale(enum.Enum):
    """A `Scale` is the type of a block's scale. Its value is the scale's dtype."""

    E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
    E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)  # multiplied by a float32 tensor scale
    FLOAT32 = np.dtype(np.float32)
    FLOAT16 = np.dtype(np.float16)
    BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

    @property
    def number(self) -> int:
        """Returns the value of this type in `ScaleType` of cc/cpu/rows.h."""
        return list(Scale).index(self)

    @property
    def rules(self) -> tuple[str, ...]:
        """Returns the `scale_rule`s that can choose a scale of this type, with the default first."""
        if self is Scale.E8M0:
            return ("rceil", "floor", "even", "mse")
        if self is Scale.E4M3:
            return ("nearest", "mse")
        return ("nearest",) if self is Scale.FLOAT32 else ("rceil", "mse")

    @property
    def best_rule(self) -> str:
        """Returns the most accurate of `rules`, which is the default of the functions that quantize a whole model."""
        return "mse" if "mse" in self.rules else self.rules[0]


@dataclasses.dataclass(frozen=True)
class Spec:
    """A `Spec` describes a format: its elements, its scales, and the shape of the block that shares a scale."""

    element: Encoding
    scale: Scale
    block: int | None  # a block's length along the blocked axis; None for a whole row
    block_rows: int = 1  # the number of rows that share a block

    def __post_init__(self) -> None:
        # Kernels choose a decoder by bit width, so another encoding would compile, and be misread as one of these.
        if self.element not in ((INT4, UINT4, WHOLE_INT8) if self.is_integer else (E2M1, E2M3, E3M2, E4M3, E5M2, INT8)):
            raise NotImplementedError(f"the kernels have no decoder for {self.element.dtype}")

    @property
    def is_mx(self) -> bool:
        """Tells whether this is an OCP microscaling format, whose block scales are powers of two."""
        return self.scale is Scale.E8M0

    @property
    def has_tensor_scale(self) -> bool:
        """Tells whether this is NVFP4, whose E4M3 block scales lie under a float32 scale for the tensor or each row."""
        return self.scale is Scale.E4M3

    @property
    def has_float_scales(self) -> bool:
        """Tells whether this is a block FP8 format, whose block scales are float32."""
        return self.scale is Scale.FLOAT32

    @property
    def is_integer(self) -> bool:
        """Tells whether this is an integer format: whole numbers under 16-bit scales, for weights only."""
        return self.scale in (Scale.FLOAT16, Scale.BFLOAT16)

    @property
    def has_zero_points(self) -> bool:
        """Tells whether each block has a zero point, which is subtracted from its codes."""
        return self.element == UINT4

    def with_scales(self, dtype: Any) -> Spec:
        """Returns the spec of an array whose scales, or the values that it is quantized from, have this dtype.

        Only an integer format has a choice. Its scales are float16 for float16, and otherwise bfloat16.
        """
        if not self.is_integer:
            return self
        return dataclasses.replace(self, scale=Scale.FLOAT16 if dtype == np.float16 else Scale.BFLOAT16)

    @property
    def activation_tensor_scale(self) -> str | None:
        """Returns `quantize`'s `tensor_scale` for activations: by row, so that no token affects another."""
        return "row" if self.has_tensor_scale else None

    def blocks(self, length: int) -> int:
        """Returns the number of blocks in a row of `length` elements."""
        return 1 if self.block is None else -(-length // self.block)

    def block_length(self, length: int) -> int:
        """Returns the number of elements in one block of a row of `length` elements."""
        return length if self.block is None else self.block

    def capacity(self, length: int) -> int:
        """Returns `length` rounded up to whole blocks."""
        return self.blocks(length) * self.block_length(length)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the scales of an array of `shape` that is blocked along its last axis."""
        if self.block_rows == 1:
            return (*shape[:-1], self.blocks(shape[-1]))
        return (*shape[:-2], -(-shape[-2] // self.block_rows), self.blocks(shape[-1]))


class Format(enum.StrEnum):
    """A `Format` names a block-scaled format. `Format(name)` takes any letter case, and a member equals its name.

    >>> Format("MXFP8") is Format.MXFP8_E4M3
    True
    """

    MXFP4 = "mxfp4"
    MXFP6_E2M3 = "mxfp6_e2m3"
    MXFP6_E3M2 = "mxfp6_e3m2"
    MXFP8_E4M3 = "mxfp8_e4m3"
    MXFP8_E5M2 = "mxfp8_e5m2"
    MXINT8 = "mxint8"
    NVFP4 = "nvfp4"
    FP8_1X128 = "fp8_1x128"
    FP8_128X128 = "fp8_128x128"
    FP8_ROW = "fp8_row"
    INT4_G32 = "int4_g32"
    INT4_G64 = "int4_g64"
    INT4_G128 = "int4_g128"
    UINT4_G32 = "uint4_g32"
    UINT4_G64 = "uint4_g64"
    UINT4_G128 = "uint4_g128"
    INT8_G32 = "int8_g32"
    MXFP6 = MXFP6_E2M3
    MXFP8 = MXFP8_E4M3

    @classmethod
    def _missing_(cls, value: object) -> Format:
        return as_format(value)


SPECS = {
    Format.MXFP4: Spec(E2M1, Scale.E8M0, 32),
    Format.MXFP6_E2M3: Spec(E2M3, Scale.E8M0, 32),
    Format.MXFP6_E3M2: Spec(E3M2, Scale.E8M0, 32),
    Format.MXFP8_E4M3: Spec(E4M3, Scale.E8M0, 32),
    Format.MXFP8_E5M2: Spec(E5M2, Scale.E8M0, 32),
    Format.MXINT8: Spec(INT8, Scale.E8M0, 32),
    Format.NVFP4: Spec(E2M1, Scale.E4M3, 16),
    Format.FP8_1X128: Spec(E4M3, Scale.FLOAT32, 128),
    Format.FP8_128X128: Spec(E4M3, Scale.FLOAT32, 128, block_rows=128),
    Format.FP8_ROW: Spec(E4M3, Scale.FLOAT32, None),
    Format.INT4_G32: Spec(INT4, Scale.BFLOAT16, 32),
    Format.INT4_G64: Spec(INT4, Scale.BFLOAT16, 64),
    Format.INT4_G128: Spec(INT4, Scale.BFLOAT16, 128),
    Format.UINT4_G32: Spec(UINT4, Scale.BFLOAT16, 32),
    Format.UINT4_G64: Spec(UINT4, Scale.BFLOAT16, 64),
    Format.UINT4_G128: Spec(UINT4, Scale.BFLOAT16, 128),
    Format.INT8_G32: Spec(WHOLE_INT8, Scale.BFLOAT16, 32),
}


def spec_of(format: Format, has_float16_scales: bool) -> Spec:
    """Returns the spec of an array of `format`. `SPECS` gives an integer format bfloat16 scales."""
    return SPECS[format].with_scales(np.float16) if has_float16_scales else SPECS[format]


def as_format(format: object, argument: str = "format") -> Format:
    if isinstance(format, str) and format.upper() in Format.__members__:
        return Format[format.upper()]
    names = ", ".join(name.lower() for name in Format.__members__)
    error = ValueError if isinstance(format, str) else TypeError
    raise error(f"{argument}={format!r} is not a format; use one of {names}")


def as_activation_format(format: object, argument: str = "format") -> Format:
    """Returns the format for values that kernels quantize as they run: activations, gradients or a cache's tokens."""
    if SPECS[format := as_format(format, argument)].is_integer:
        raise ValueError(f'{argument}="{format}" is a format for weights only; use one such as mxfp8, mxint8 or nvfp4')
    return format
