"""These tables list the primitives and dtypes that can be fused into a kernel's epilogue."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

HALVES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
NARROW_FLOATS = (*HALVES, np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2))
FLOATS = (np.dtype(np.float32), *NARROW_FLOATS)
DTYPES = (*FLOATS, np.dtype(bool), *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)))


class Elementwise(NamedTuple):
    """An `Elementwise` gives one primitive's implementation in JAX and in C++."""

    function: Callable[..., jax.Array]  # the JAX function of the inputs, and then the parameter if there is one
    source: str  # a C++ expression; namespace `op` is in cc/kernels/common/epilogue/operations.cuh
    parameter: str | None = None  # the name of the equation's parameter that the operation takes
    instructions: int = 1  # a rough count of instructions for one element


def _from_header(*names: str, instructions: int = 1) -> dict[str, Elementwise]:
    return {name: Elementwise(getattr(lax, name), f"op::{name}({{all}})", None, instructions) for name in names}


def _from_c(*names: str, instructions: int) -> dict[str, Elementwise]:
    return {name: Elementwise(getattr(lax, name), f"{name}f({{all}})", None, instructions) for name in names}


def _infix(function: Callable[..., Any], operator: str) -> Elementwise:
    return Elementwise(function, f"{{0}} {operator} {{1}}")


# The keys are the names of JAX's primitives.
ELEMENTWISE = {
    **_from_header("add", "sub", "mul", "neg", "abs", "sign", "max", "min", "select_n", "is_finite"),
    **_from_header("shift_left", "shift_right_logical", "shift_right_arithmetic", "logistic", "div", instructions=4),
    **_from_header("rem", instructions=40),
    **_from_c("floor", "ceil", instructions=1),
    **_from_c("exp", "exp2", "sqrt", "rsqrt", "tanh", instructions=10),
    **_from_c("expm1", "log", "log1p", "cbrt", "pow", "erf", "erfc", "sin", "cos", "tan", instructions=40),
    **_from_c("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", instructions=40),
    "eq": _infix(lax.eq, "=="),
    "ne": _infix(lax.ne, "!="),
    "lt": _infix(lax.lt, "<"),
    "le": _infix(lax.le, "<="),
    "gt": _infix(lax.gt, ">"),
    "ge": _infix(lax.ge, ">="),
    "and": _infix(lax.bitwise_and, "&"),
    "or": _infix(lax.bitwise_or, "|"),
    "xor": _infix(lax.bitwise_xor, "^"),
    "not": Elementwise(lax.bitwise_not, "op::bitwise_not({0})"),
    "stop_gradient": Elementwise(lax.stop_gradient, "{0}", instructions=0),
    "add_any": Elementwise(lax.add, "op::add({all})"),  # the sum of two tangents or cotangents
    "square": Elementwise(lax.square, "op::mul({0}, {0})"),
    "clamp": Elementwise(lax.clamp, "op::min(op::max({0}, {1}), {2})"),
    "integer_pow": Elementwise(lax.integer_pow, "op::integer_pow<{parameter:d}>({0})", "y"),
    "round": Elementwise(lax.round, "{parameter:d} ? rintf({0}) : roundf({0})", "rounding_method"),
    "bitcast_convert_type": Elementwise(
        lax.bitcast_convert_type, "widen(__builtin_bit_cast({type}, narrow<{input_type}>({0})))", "new_dtype"
    ),
}

# A prologue may reduce along K by these. Each has its operation above, and the C++ of that one's identity.
REDUCTIONS = {
    "reduce_sum": ("add", "0.f"),
    "reduce_max": ("max", "-from_bits(kInfinityBits)"),
    "reduce_min": ("min", "from_bits(kInfinityBits)"),
}

# These primitives change no value.
IDENTITIES = ("copy", "name")
