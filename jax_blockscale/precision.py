"""This module maps JAX's `precision` to how many bits of its operands a matmul keeps."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

PrecisionLike = Any  # whatever `lax.dot_general` takes as its `precision`


class Precision(enum.IntEnum):
    """A `Precision` is one of the three levels that kernels tell apart, from the fastest to the most accurate."""

    BFLOAT16 = 0  # plain operands are rounded to bfloat16 first
    DEFAULT = 1  # plain operands keep at least the bits that XLA keeps
    HIGHEST = 2  # quantized activations also stay off FP8 tensor cores

    @classmethod
    def of(cls, precision: PrecisionLike) -> "Precision":
        """Returns the fastest level that is as accurate as JAX's `precision`, or for None as JAX's current default."""
        if precision is None:
            precision = jax.config.jax_default_matmul_precision or "default"
        if isinstance(precision, tuple | list) and len(precision) == 2:
            return max(map(cls.of, precision))
        if isinstance(precision, lax.DotAlgorithm):
            return cls._of_algorithm(precision)
        name = precision.name if isinstance(precision, lax.Precision | lax.DotAlgorithmPreset) else precision
        if not isinstance(name, str) or name not in _LEVELS:
            raise ValueError(
                f'precision={precision!r} must be None, "default", "high", "highest", a lax.Precision, or a '
                "lax.DotAlgorithmPreset of up to 32 bits"
            )
        return _LEVELS[name]

    @classmethod
    def _of_algorithm(cls, algorithm: lax.DotAlgorithm) -> "Precision":
        bits = max(
            (jnp.finfo(algorithm.lhs_precision_type).nmant + 1) * algorithm.lhs_component_count,
            (jnp.finfo(algorithm.rhs_precision_type).nmant + 1) * algorithm.rhs_component_count,
        )
        return cls.BFLOAT16 if bits <= 8 else cls.DEFAULT if bits <= 11 else cls.HIGHEST


# As in XLA on a GPU, the string "bfloat16" only means the default. Only a dot algorithm asks for rounding.
_NAMES = {
    Precision.BFLOAT16: "BF16_BF16_F32 BF16_BF16_BF16 ANY_F8_ANY_F8_F32 ANY_F8_ANY_F8_F32_FAST_ACCUM ANY_F8_ANY_F8_ANY "
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM",
    Precision.DEFAULT: "default DEFAULT fastest bfloat16 high HIGH tensorfloat32 bfloat16_3x TF32_TF32_F32 F16_F16_F32 "
    "F16_F16_F16 F8E4M3FN_F8E4M3FN_F32_X3 F8E4M3FN_F8E4M3FN_F32_X4",
    Precision.HIGHEST: "highest HIGHEST float32 F32_F32_F32 TF32_TF32_F32_X3 BF16_BF16_F32_X3 BF16_BF16_F32_X6 "
    "BF16_BF16_F32_X9",
}
_LEVELS = {name: level for level, names in _NAMES.items() for name in names.split()}
_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)


def nearest_bfloat16(x: jax.Array) -> jax.Array:
    """Returns `x` rounded to bfloat16's precision, in float32. A finite value stays finite."""
    x = x.astype(jnp.float32)
    # Unlike a pair of casts, XLA never removes this rounding.
    return lax.reduce_precision(jnp.where(jnp.isfinite(x), jnp.clip(x, -_BFLOAT16_MAX, _BFLOAT16_MAX), x), 8, 7)


def rounded(operand: Any, precision: Precision) -> Any:
    """Returns a plain operand in bfloat16 if `precision` asks for that, and any other operand as it is."""
    if precision is not Precision.BFLOAT16 or not isinstance(operand, jax.Array) or operand.dtype == jnp.bfloat16:
        return operand
    return nearest_bfloat16(operand).astype(jnp.bfloat16)
