"""Checks that bad input is refused, while tracing or by the CPU's FFI handler, with a message that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import native
from jax_blockscale.formats import E2M1

X = np.ones((4, 64), jnp.bfloat16)
DATA, SCALES = np.zeros((8, 32), np.uint8), np.zeros((8, 2), np.uint8)


def w(format="mxfp4", shape=(64, 8)):
    """Returns a packed weight of ones, which unlike a random one costs nothing to make while tracing."""
    return jbs.quantize(jnp.ones(shape), format, axis=-2)


def experts(k=64, n=8):
    return w(shape=(2, k, n))


def moe(**changes):
    layer = {"x": X, "gate_up": experts(), "down": experts(4, 5), "expert_ids": np.zeros((4, 2), np.int32)}
    return jbs.moe(**layer | {"expert_weights": X[:, :2]} | changes)


CASES = [
    (lambda: jbs.quantize(X, "fp4"), ValueError, "format='fp4'.*mxfp4"),
    (lambda: jbs.quantize(X, 4), TypeError, "format=4"),
    (lambda: jbs.quantize(X.astype(np.int32), "mxfp4"), TypeError, "dtype of x.*int32"),
    (lambda: jbs.quantize(w(), "mxfp4"), TypeError, "x must be an array"),
    (lambda: jbs.quantize(1.0, "mxfp4"), ValueError, "at least 1 axes"),
    (lambda: jbs.quantize(X[0], "fp8_128x128"), ValueError, "at least 2 axes"),
    (lambda: jbs.quantize(X[None], "mxfp4", axis=(0, 2)), ValueError, "neighbouring"),
    (lambda: jbs.quantize(X, "mxfp4", axis=2), ValueError, "axis=2"),
    (lambda: jbs.quantize(X, "mxfp4", axis=0.5), TypeError, "axis"),
    (lambda: jbs.quantize(X, "nvfp4", scale_rule="floor"), ValueError, "scale_rule='floor'.*nearest"),
    (lambda: jbs.quantize(X, "mxfp4", tensor_scale=1.0), ValueError, "nvfp4 only"),
    (lambda: jbs.quantize(X, "nvfp4", tensor_scale="column"), ValueError, "tensor_scale='column'"),
    (lambda: jbs.quantize(X, "nvfp4", tensor_scale=0.0), ValueError, "positive"),
    (lambda: jbs.quantize(X, "nvfp4", tensor_scale=np.ones(3)), ValueError, r"tensor_scale has shape \(3,\)"),
    (lambda: jbs.quantize(X, "nvfp4", key=0), TypeError, "key"),
    (lambda: jbs.dequantize(X), TypeError, "q must be a QuantizedArray"),
    (lambda: jbs.dequantize(w(), jnp.int8), TypeError, "dtype.*int8"),
    (lambda: jbs.from_packed(DATA.astype(np.int32), SCALES, "mxfp4"), TypeError, "data.*int32"),
    (lambda: jbs.from_packed(DATA, SCALES.astype(np.float32), "mxfp4"), TypeError, "scales.*float32"),
    (lambda: jbs.from_packed(DATA, SCALES, "fp8_row"), TypeError, "scales.*uint8"),
    (lambda: jbs.from_packed(DATA, SCALES, "nvfp4"), ValueError, r"scales has shape \(8, 2\).*\(8, 4\)"),
    (lambda: jbs.from_packed(DATA, SCALES, "mxfp4", length=65), ValueError, "length=65"),
    (lambda: jbs.from_packed(DATA, SCALES, "mxfp4", length=32), ValueError, "length=32"),
    (lambda: jbs.from_packed(jnp.zeros((8, 64), jnp.float6_e2m3fn), SCALES, "mxfp6"), TypeError, "a NumPy array"),
    (lambda: jbs.prepare(X), TypeError, "QuantizedArray"),
    (lambda: jbs.prepare(w().T[0]), ValueError, "two axes"),
    (lambda: jbs.prepare(w(), target="sm70"), ValueError, "target='sm70'"),
    (lambda: jbs.prepare(w(), input_format="int3"), ValueError, "input_format='int3'"),
    (lambda: jbs.pad(w(), (32, 8)), ValueError, r"shape=\(32, 8\)"),
    (lambda: w()[:32], IndexError, "blocked"),
    (lambda: w(shape=(2, 64, 8))[0, :, np.arange(2)], IndexError, "one axis at a time"),
    (lambda: w()[0, 0, 0], IndexError, "too many"),
    (lambda: w(shape=(2, 64, 8)).T, ValueError, "mT"),
    (lambda: np.asarray(w()), TypeError, "dequantize"),
    (lambda: jax.vmap(jbs.dequantize)(w()), ValueError, "can be mapped"),
    (lambda: jbs.matmul(X[:, :32], w()), ValueError, "K = 32.*K = 64"),
    (lambda: jbs.matmul(X[:, :8], w().T), ValueError, "w.*blocked along axis -1.*mT"),
    (lambda: jbs.matmul(np.stack([X] * 3), w(shape=(2, 64, 8))), ValueError, "batch axes"),
    (lambda: jbs.matmul(1.0, w()), ValueError, "x must have at least one axis"),
    (lambda: jbs.matmul(X.astype(np.int8), w()), TypeError, "dtype of x"),
    (lambda: jbs.matmul(X, w(), bias=np.ones(7, np.float32)), ValueError, r"bias has shape \(7,\)"),
    (lambda: jbs.matmul(X, w(), out_dtype=jnp.int32), TypeError, "out_dtype"),
    (lambda: jbs.matmul(X, w(), precision="exact"), ValueError, "precision='exact'"),
    (lambda: jbs.matmul(X, w(), split_k=0), ValueError, "split_k=0"),
    (lambda: jbs.matmul(X, w(), split_k=True), TypeError, "split_k"),
    (lambda: jbs.matmul(X, w(), split_k=9, implementation="sm90"), ValueError, "split_k=9"),
    (lambda: jbs.matmul(X, w(), implementation="fast"), ValueError, "implementation='fast'"),
    (lambda: jbs.matmul(X, X.T, implementation="cpu"), ValueError, "neither operand is quantized"),
    (lambda: jbs.explain(jbs.matmul, X, w(), target="h100"), ValueError, "target='h100'"),
    (lambda: jbs.matmul(X, w(), epilogue="gelu"), TypeError, "epilogue must be a function.*str"),
    (lambda: jbs.matmul(X, w(), epilogue=lambda y: None), TypeError, "epilogue must return plain arrays, not None"),
    (lambda: jbs.matmul(X, w(), epilogue=lambda y: jbs.quantize(y, "mxfp8")), TypeError, "pass out_format"),
    (lambda: jbs.matmul(X, w(), out_format="fp8"), ValueError, "out_format='fp8'"),
    (lambda: jbs.matmul(X, w(), epilogue=jnp.sum, out_format="mxfp8"), ValueError, "too few axes for out_format"),
    (lambda: jbs.matmul(X, w(), out_format="mxfp8", out_tensor_scale=1.0), ValueError, "out_tensor_scale is for"),
    (lambda: jbs.matmul(X, w(), out_format="nvfp4", out_tensor_scale=-1.0), ValueError, "out_tensor_scale must be"),
    (lambda: jbs.matmul(X, w(), out_format="nvfp4", out_tensor_scale=np.ones(3)), ValueError, "out_tensor_scale has"),
    (lambda: jbs.matmul(X, w(shape=(64, 7)), epilogue=jbs.swiglu), ValueError, "even number of columns"),
    (lambda: jbs.apply_epilogue(jnp.tanh, w()), TypeError, "y must be an array"),
    (lambda: jbs.apply_epilogue(jnp.tanh, X, out_dtype=jnp.int8), TypeError, "out_dtype must be .* not int8"),
    (lambda: jbs.ragged_dot(X, w(), [4]), ValueError, r"w \[E, K, N\].*\(64, 8\)"),
    (lambda: jbs.ragged_dot(X[None], experts(), [2, 2]), ValueError, r"x must be \[M, K\]"),
    (lambda: jbs.ragged_dot(X, experts(), [2.0, 2.0]), TypeError, "group_sizes must hold integers"),
    (lambda: jbs.ragged_dot(X, experts(), [1, 1, 2]), ValueError, "2 experts.*with a group_offset"),
    (lambda: jbs.ragged_dot(X, experts(), [4], group_offset=0), ValueError, r"group_sizes has shape \(1,\)"),
    (lambda: jbs.ragged_dot(X, experts(), [2, 2], group_offset=[0, 1]), ValueError, "group_offset must be one"),
    (lambda: jbs.ragged_dot(X, experts(), [2, 2], bias=X[:, :8]), ValueError, r"bias has shape \(4, 8\).*experts"),
    (lambda: jbs.ragged_dot(X, X.reshape(2, 64, 2), [2, 2], implementation="cpu"), ValueError, "w is not quantized"),
    (lambda: moe(expert_ids=np.zeros((3, 2), np.int32)), ValueError, "expert_ids and expert_weights must be"),
    (lambda: moe(expert_ids=X[:, :2]), TypeError, "expert_ids must hold integers"),
    (lambda: moe(down=experts(8, 5)), ValueError, r"need one of shape \(2, 64, 16\)"),
    (lambda: moe(gate_up=(experts(), experts())), ValueError, r"need a pair of shape \(2, 64, 4\)"),
    (lambda: moe(gate_up=[experts()] * 3), ValueError, "one array or a pair"),
    (lambda: moe(gate_up=experts().mT), ValueError, "gate_up.mT"),
    (lambda: moe(down_bias=X[0, :4]), ValueError, "down_bias has shape"),
    (lambda: moe(activation=jax.nn.relu), ValueError, r"activation must turn \(8, 8\)"),
    (lambda: jbs.concatenate([]), ValueError, "at least one array"),
    (lambda: jbs.concatenate(w()), TypeError, "list or tuple"),
    (lambda: jbs.concatenate([w(), X]), TypeError, "each of qs"),
    (lambda: jbs.concatenate([w(), w()], 2), ValueError, "axis=2 is out of range"),
    (lambda: jbs.concatenate([w(), w(shape=(64, 9))]), ValueError, "one shape but for axis -2"),
    (lambda: jbs.concatenate([w(shape=(40, 8)), w()]), ValueError, "cut blocks of 32; pad"),
    (lambda: jbs.stack([w(), w("nvfp4")]), ValueError, "one format, not mxfp4 and nvfp4"),
    (lambda: jbs.stack([w(), w().T]), ValueError, "blocked along one axis"),
    (lambda: jbs.interleave(w(), w(shape=(64, 9))), ValueError, "one shape, not"),
    (lambda: jbs.interleave(w()[:, 0], w()[:, 0]), ValueError, "two axes to be interleaved"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[message for *_, message in CASES])
def test_refused_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize(("name", "platform"), [("sm90", "cuda"), ("sm100", "cuda"), ("gfx950", "rocm")])
def test_a_named_implementation_never_falls_back(on_cpu, name, platform):
    with pytest.raises(ValueError, match=f"runs on {platform}"):
        jbs.matmul(X, w(), implementation=name)


def call_cpu_matmul(short=None, bounds=(0, 2), first_matrix=0, span=(0, 1)):
    """Calls the CPU's matmul handler directly, with the buffer named `short` cut short along one axis."""
    buffers = {
        "x": np.zeros((1, 2, 64), np.uint8),
        "x_scales": np.zeros((1, 2, 2), np.uint8),
        "tiles": np.zeros((1, 1, 1, 2176), np.uint8),
        "float_scales": np.zeros((1, 8, 0), np.float32),
        "row_scales": np.zeros((1, 64), np.float32),
        "bias": np.zeros((1, 8), np.float32),
        "bounds": np.array([bounds], np.int32),
        "first_matrices": np.array([first_matrix], np.int32),
        "spans": np.array([span], np.int32),
    }
    call = jax.ffi.ffi_call(native.CPU_MATMUL, jax.ShapeDtypeStruct((1, 2, 8), jnp.float32))
    options = {
        "encoding": np.array([*E2M1.fields.values()], np.int32),
        "scale": np.int32(0),
        "tiles_per_float_scale": np.int64(1),
    }
    with jax.default_device(jax.devices("cpu")[0]):
        if short is not None:
            buffers[short] = buffers[short][:, :-1] if short == "x" else buffers[short][..., :-1]
        call(*buffers.values(), **options).block_until_ready()


@pytest.mark.parametrize("short", ["x", "x_scales", "tiles", "row_scales", "bias", "bounds", "spans"])
def test_the_cpu_handler_checks_its_buffers(short):
    with pytest.raises(Exception, match=f"{short} must have shape"):
        call_cpu_matmul(short)


@pytest.mark.parametrize(
    ("bounds", "first_matrix"), [((0, 3), 0), ((-1, 2), 0), ((2, 1), 0), ((0, 2), 1), ((0, 2), -1)]
)
def test_the_cpu_handler_checks_its_groups(bounds, first_matrix):
    with pytest.raises(Exception, match="groups must lie in order"):
        call_cpu_matmul(None, bounds, first_matrix)


@pytest.mark.parametrize("span", [(-1, 1), (1, 0), (0, 2)])
def test_the_cpu_handler_checks_its_spans(span):
    with pytest.raises(Exception, match="spans must lie in order"):
        call_cpu_matmul(span=span)
