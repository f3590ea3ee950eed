"""Tests which parts of an epilogue go into a Hopper kernel, and which stay outside. They need no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.api import multiply
from support.generators.epilogue_cases import sm90_reports
from support.operands import abstract, abstract_weight

M, K, N = 24, 128, 256
X = abstract(M, K)
W = abstract_weight("mxfp4", K, N, target="sm90")

pytestmark = pytest.mark.nvrtc


def reports(epilogue, x=X, **options):
    return sm90_reports(functools.partial(jbs.matmul, epilogue=epilogue, **options), x, W)


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def kernel_types(text):
    """Returns the operand types and the result types of the one kernel in the StableHLO `text`."""
    (line,) = (line for line in text.splitlines() if "custom_call @jax_blockscale" in line)
    return [re.findall(r"tensor<(\w+)>", side) for side in line.rsplit(" : ", 1)[1].split("->")]


def test_a_report_lists_what_fuses():
    residual = jnp.ones((M, N), jnp.bfloat16)
    (report,) = reports(lambda y: jax.nn.relu(y) + residual, bias=jnp.ones(N), out_format="mxfp8")
    assert (report.fused, report.outside) == (("bias", "max", "cast", "add", "quantize mxfp8_e4m3"), ())
    assert (report.config["readers"], report.config["writers"]) == (["held", "tma"], ["quantizing"])


@pytest.mark.parametrize(
    ("epilogue", "note"),
    [
        (lambda y: jax.nn.softmax(2 * y), "reduce_max: it is not an element-wise"),
        (lambda y: jnp.sort(2 * y), "sort: it is not an element-wise"),
        (lambda y: jax.nn.glu(2 * y), "split: it is not an element-wise"),
        (lambda y: (2 * y)[:, 1:], "slice: kernels take only the even or the odd"),
        (lambda y: (2 * y).reshape(N, M) + 1, "reshape: it cuts the product's axes unevenly"),
        (lambda y: (2 * y)[None] + jnp.ones((3, 1, 1)), "add: it broadcasts the product"),
        (lambda y: (2 * y).astype(jnp.complex64).real, "do not compute in complex64"),
        (lambda y: jax.debug.print("{}", z := 2 * y) or z, "it has side effects"),
    ],
)
def test_it_says_what_stays_outside_and_why(epilogue, note):
    table = reports(epilogue)
    assert table[0].fused == ("mul",)
    assert re.search(f"\n  outside: .*{note}", str(table))


@pytest.mark.parametrize(
    ("options", "note", "ops"),
    [
        ({"out_format": "nvfp4"}, "give out_tensor_scale", ["matmul", "quantize"]),
        ({"out_format": "fp8_row"}, "its blocks span many tiles", ["matmul", "quantize"]),
        ({"out_format": "fp8_1x128"}, "cannot hold the quantized blocks", ["matmul"]),
    ],
)
def test_a_second_pass_is_reported(options, note, ops):
    table = reports(None, **options)
    assert [report.op for report in table] == ops
    assert note in table[0].outside[0]


@pytest.mark.parametrize("options", [{"out_format": "nvfp4", "out_tensor_scale": 0.1}, {"out_format": "fp8_1x128"}])
def test_one_pass_where_the_scales_are_at_hand(options):
    (report,) = reports(None, abstract(16384, K), **options)
    assert (report.fused, report.outside) == ((f"quantize {options['out_format']}",), ())


def test_a_cpu_says_that_xla_runs_it():
    (report,) = jbs.explain(functools.partial(jbs.matmul, epilogue=jnp.tanh), X, W, target="cpu")
    assert (report.fused, report.outside) == ((), ("tanh: on a CPU, XLA runs the epilogue after the matmul",))


def test_operands_reach_the_kernel_as_they_are():
    def layer(x, w, alpha, row, column, by_position, residual):
        def epilogue(y):
            mask = jnp.arange(M)[None, :, None] >= jnp.arange(N)[None, None]
            return jnp.where(mask, y + row * column + by_position, alpha * residual.astype(jnp.float32))

        return jbs.matmul(x, w, epilogue=epilogue)

    shapes = [(3, M, K), (), (3, M, 1), (1, 1, N), (1, M, N), (3, M, N)]
    x, *arrays = (abstract(*shape) for shape in shapes)
    text = lowered(layer, x, W, *arrays)
    operands, results = kernel_types(text)
    assert sorted(operands[3:]) == sorted(
        f"{size}xbf16" for size in ("1x1x1", "3x24x1", "1x1x256", "1x24x256", "3x24x256")
    )
    assert results == ["3x24x256xbf16"]
    assert "iota" not in text


@jax.numpy_rank_promotion("allow")
def test_element_wise_work_fuses_through_heads():
    def layer(x, w, bias, table, residual):
        def epilogue(y):
            heads = (y.reshape(3, M, 4, 64) + bias) * table + jnp.arange(4)[:, None]
            return heads.transpose(0, 2, 1, 3) + residual

        return jbs.matmul(x, w, epilogue=epilogue)

    x, *arrays = (abstract(*shape) for shape in [(3, M, K), (4, 64), (M, 1, 64), (3, 4, M, 64)])
    operands, results = kernel_types(lowered(layer, x, W, *arrays))
    assert operands[3:] == ["1x1x256xbf16", "1x24x256xbf16", "1x1x256xi32", "3x24x256xbf16"]
    assert results == ["3x24x256xbf16"]


@pytest.mark.parametrize(
    ("epilogue", "options", "fused"),
    [
        (lambda y: jnp.tanh(y.reshape(M, -1, 2)), {}, ("tanh",)),
        (lambda y: jnp.tanh(y).reshape(N, M).T, {}, ("tanh",)),
        (lambda y: jnp.tanh(y.reshape(M, 4, 64)[..., ::2]), {}, ("slice", "tanh")),
        (lambda y: y.reshape(M, 4, 64).swapaxes(0, 1), {"out_format": "mxfp4"}, ("quantize mxfp4",)),
    ],
)
def test_moves_leave_nothing_outside(epilogue, options, fused):
    (report,) = reports(epilogue, **options)
    assert (report.fused, report.outside) == (fused, ())


@pytest.mark.parametrize(("fuses_transposes", "shape"), [(True, "256x24"), (False, "24x256")])
def test_transposes_can_be_left_to_xla(fuses_transposes, shape):
    def layer(x, w, residual):
        output_spec = OutputSpec(x.dtype, fuses_transposes=fuses_transposes)
        return multiply(x, w, None, lambda y: y.T + residual, output_spec, arguments.options(x, None, None, None, None))

    operands, results = kernel_types(lowered(layer, X, W, abstract(N, M)))
    assert operands[3:] == results == [f"{shape}xbf16"]


def test_vmap_does_not_copy_a_shared_operand():
    def layer(x, w, residual):
        return jbs.matmul(x, w, epilogue=lambda y: y + residual)

    x, residual = abstract(7, M, K), abstract(M, N, dtype=jnp.float32)
    assert kernel_types(lowered(jax.vmap(layer, (0, None, None)), x, W, residual))[0][3:] == ["1x24x256xf32"]


@pytest.mark.parametrize(
    ("epilogue", "stored"),
    [
        (lambda y: jax.nn.standardize(jnp.tanh(y)), "f32"),
        (lambda y: jnp.split(jnp.tanh(y).reshape(M, 4, -1), 2, 1), "bf16"),
    ],
)
def test_the_kernel_hands_on_one_array_as_narrow_as_will_do(epilogue, stored):
    assert kernel_types(lowered(functools.partial(jbs.matmul, epilogue=epilogue), X, W))[1] == [f"24x256x{stored}"]


def test_new_values_need_no_new_kernel(monkeypatch):
    sources = set()
    monkeypatch.setattr(compiler, "cubin", lambda source, architecture: sources.add(source) or b"")
    for alpha, m in ((1.0, 5), (0.0, 8), (-2.5, 5), (np.float32(7), 6), (jnp.float32(np.inf), 7)):
        reports(lambda y, alpha=alpha: jax.nn.gelu(alpha * y), abstract(m, K))
    assert len(sources) == 1


def test_new_values_do_not_make_xla_compile_again_in_eager_calls(implementation, caplog):
    x, w = jnp.ones(X.shape, X.dtype), jbs.prepare(jbs.quantize(jnp.ones((K, N)), "mxfp4", axis=0))

    def call(alpha):
        return np.asarray(jbs.matmul(x, w, epilogue=lambda y: alpha * y, implementation=implementation))

    call(2.0)
    with jax.log_compiles():
        assert (call(3.0) == 3 * K).all()
    assert "Compiling" not in caplog.text
