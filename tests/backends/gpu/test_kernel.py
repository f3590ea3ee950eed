"""Checks that `Parameters` keeps a kernel's declarations and their values in step."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters
from support.operands import abstract


def kernel_with_struct(**fields):
    parameters = Parameters()
    body = f"*{parameters.result(abstract(dtype=jnp.int32))} = {parameters.struct('Extent', **fields)}.n;"
    preamble = "struct Extent { int m, n; float scale; int strides[2]; };"
    return Kernel("jbs_test", ["common/epilogue/operands.cuh"], body, 1, 1, parameters, preamble)


@pytest.mark.nvrtc
def test_a_struct_with_the_right_fields_compiles_and_is_passed_as_words():
    kernel = kernel_with_struct(m=3, n=5, scale=1.0, strides=(7, 9))
    assert kernel.parameters.words == [3, 5, 0x3F800000, 7, 9]
    assert compiler.build(kernel.source, "sm_80").cubin


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("fields", "error"),
    [
        pytest.param({"m": 3, "k": 5, "scale": 1.0, "strides": (7, 9)}, 'has no field "k"', id="misnamed"),
        pytest.param({"n": 5, "m": 3, "scale": 1.0, "strides": (7, 9)}, "out-of-order", id="out of order"),
        pytest.param({"m": 3, "scale": 1.0, "strides": (7, 9)}, "static assertion failed", id="missing"),
        pytest.param({"m": 3, "n": 5, "scale": 1.0, "strides": (7,)}, "static assertion failed", id="too short"),
    ],
)
def test_a_struct_with_other_fields_does_not_compile(fields, error):
    with pytest.raises(RuntimeError, match=f"error: .*{error}"):
        compiler.build(kernel_with_struct(**fields).source, "sm_80")


def test_an_operand_of_an_unplanned_shape_is_refused():
    parameters, x = Parameters(), np.zeros((2, 3), np.float32)
    with pytest.raises(AssertionError, match=r"planned for \(3, 2\), and not \(2, 3\)"):
        parameters.operand(x, (3, 2))
    assert not parameters.operands
    assert parameters.operands[parameters.operand(x, (2, 3))] is x


def test_a_missing_operand_is_a_null_pointer_and_takes_no_buffer():
    parameters = Parameters()
    assert (parameters.operand(None, (2, 3)), parameters.operands) == ("nullptr", {})


def test_too_many_blocks_are_refused():
    with pytest.raises(ValueError, match=f"jbs_test takes up to {MAX_SIZE} blocks"):
        Kernel("jbs_test", [], "", MAX_SIZE + 1, 1, Parameters())
