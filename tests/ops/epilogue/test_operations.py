"""Tests each operation that fuses, at ordinary and at special values, against JAX itself."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_blockscale as jbs
from jax_blockscale.fusion.operations import DTYPES, ELEMENTWISE
from support.cases import marked
from support.generators.epilogue_cases import assert_close, sm90_reports
from support.operands import abstract

FLOAT_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, -0.8, 3.0, -7.0]
FLOAT_VALUES += [1e-4, 20.0, -20.0, 100.0, -100.0, 464.0, 465.0, 61439.0, 61440.0, 65520.0, 3e9, -3e9, 1e30, -1e30]
INTEGER_DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
INTEGER_VALUES = [0, 1, -1, 2, -3, 7, 8, 31, 32, 33, 100, 127, -128, 255, 32767, -32768, 2**31 - 1, -(2**31)]

ACTIVATIONS = {
    name: getattr(jax.nn, name)
    for name in (
        *("relu", "relu6", "sigmoid", "softplus", "sparse_plus", "sparse_sigmoid", "soft_sign", "silu", "mish", "elu"),
        *("log_sigmoid", "leaky_relu", "hard_sigmoid", "hard_silu", "hard_tanh", "celu", "selu", "gelu", "tanh"),
        *("squareplus", "identity", "log1mexp"),
    )
} | {"exact gelu": functools.partial(jax.nn.gelu, approximate=False)}

UNARY = [
    *("neg", "abs", "sign", "logistic", "is_finite", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "cbrt"),
    *("erf", "erfc", "floor", "ceil", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh"),
    *("acosh", "atanh", "square", "stop_gradient"),
]
BINARY = ["add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
BITWISE = ["and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"]


def results_of(names, *arguments):
    return {name: ELEMENTWISE[name].function(*arguments) for name in names}


def on_floats(a, b):
    return results_of(UNARY, a) | results_of([*BINARY, "pow", "atan2"], a, b) | {
        "round": (jnp.round(a), lax.round(a)),
        "integer_pow": (a**0, a**3, a**-2),
        "clamp": lax.clamp(-b, a, b),
        "select_n": (jnp.where(a > b, a, b), lax.select_n(jnp.int32(a > 0) + (a > 1), a, b, -a)),
        "bitcast_convert_type": (jnp.signbit(jnp.nan_to_num(a)), lax.bitcast_convert_type(b, jnp.int32) + (a > 0)),
        "add_any": jax.vjp(lambda a: (a, a), a)[1]((a, b))[0],
        "not": ~(a > b),
        "plus tanh": jnp.tanh(a) + b,
    }  # fmt: skip


def on_integers(a, b):
    signed = ["neg", "abs", "sign"] if jnp.issubdtype(a.dtype, jnp.signedinteger) else []
    return (
        results_of(["not", "square", *signed], a)
        | results_of(BINARY + BITWISE, a, b)
        | {"float": a.astype(jnp.float32)}
    )


def all_pairs(values, dtype):
    return (
        np.array(side).astype(dtype).reshape(len(values), -1)
        for side in zip(*itertools.product(values, values), strict=True)
    )


def assert_fuses_and_agrees(function, y, implementation):
    """Checks that all of `function` fuses, and that it agrees with JAX's eager result on a CPU."""
    run = functools.partial(jbs.apply_epilogue, function, implementation=implementation)
    assert not jbs.explain(run, y)[0].outside
    with jax.default_device(jax.devices("cpu")[0]):
        expected = function(jnp.asarray(y))
    for name, result in run(y).items():
        try:
            assert_close(result, expected[name])
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def test_every_operation_is_covered():
    a, i = abstract(1, dtype=jnp.float32), abstract(1, dtype=jnp.int32)
    assert {*jax.eval_shape(on_floats, a, a), *jax.eval_shape(on_integers, i, i)} >= set(ELEMENTWISE)


def test_float32(generated_backend):
    a, b = all_pairs(FLOAT_VALUES, np.float32)
    assert_fuses_and_agrees(lambda a: on_floats(a, jnp.asarray(b)), a, generated_backend)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_arithmetic_rounds(generated_backend, dtype):
    a, b = all_pairs([0.3, -1.7, 255.0, 1e-3, np.inf, np.nan], np.float32)
    assert_fuses_and_agrees(lambda a: results_of(BINARY, a.astype(dtype), jnp.asarray(b, dtype)), a, generated_backend)


@pytest.mark.parametrize("dtype", marked(INTEGER_DTYPES, slow=[np.uint8, np.int16, np.uint16, np.int32]))
def test_integers(generated_backend, dtype):
    a, b = all_pairs(INTEGER_VALUES, dtype)
    assert_fuses_and_agrees(
        lambda y: on_integers(y.astype(dtype) + a, jnp.asarray(b)), np.zeros(a.shape, np.float32), generated_backend
    )


def test_casts(generated_backend):
    def casts(y):
        narrow = {dtype.name: y.astype(dtype) for dtype in DTYPES if dtype.itemsize < 8}
        return narrow | {f"from {name}": value.astype(jnp.float32) for name, value in narrow.items()}

    assert_fuses_and_agrees(casts, np.array(FLOAT_VALUES, np.float32), generated_backend)


def test_activations(generated_backend):
    y = np.concatenate([FLOAT_VALUES, np.linspace(-12, 12, 1001)]).astype(np.float32)
    for names in np.array_split(list(ACTIVATIONS), 2):  # together they have too many constants
        assert_fuses_and_agrees(
            lambda y, names=names: {str(name): ACTIVATIONS[name](y) for name in names}, y, generated_backend
        )


@pytest.mark.slow
@pytest.mark.nvrtc
def test_all_of_them_compile_for_sm90():
    def everything(y):
        return on_floats(y, y * y), on_integers(y.astype(jnp.int8), y.astype(jnp.int8) >> 1)

    (report,) = sm90_reports(functools.partial(jbs.apply_epilogue, everything), jnp.ones((4, 8)))
    assert set(report.fused) >= set(ELEMENTWISE)
