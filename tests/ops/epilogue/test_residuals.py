"""Tests that an epilogue stays fused under differentiation, and what the backward pass keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from support.derivatives import assert_agrees, equations, gradients, kept_for_backward
from support.operands import abstract, host_normal
from support.oracles import oracle

M, K, N = 6, 64, 32
BF16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)

# Each epilogue takes the product and an array of its shape. With it is the dtype that a bfloat16 layer's kernel writes.
EPILOGUES = {
    "affine": (lambda y, r: 0.5 * (y - 1) / 3 + r, None),
    "swiglu": (lambda y, r: jbs.swiglu(y), BF16),
    "gelu and residual": (lambda y, r: jax.nn.gelu(y) + r, BF16),
    "adapter": (lambda y, r: jbs.geglu(y + r).mT, BF16),
    "gain": (lambda y, r: y * r, BF16),
    "mask": (lambda y, r: jnp.where(y > 0, y, r), np.dtype(bool)),
    "pairs": (lambda y, r: jnp.multiply(*jnp.unstack(y.reshape(M, -1, 2), axis=-1)), BF16),
}


def layer(epilogue, is_ragged=False, **options):
    def run(x, w, r):
        fused = functools.partial(epilogue, r=r)
        if is_ragged:
            return jbs.ragged_dot(x, w[None], [M], epilogue=fused, **options)
        return jbs.matmul(x, w, epilogue=fused, **options)

    return run


def arrays(rng, dtype):
    w = jbs.quantize(host_normal(rng, K, N) / 8, "mxfp4", axis=0)
    return host_normal(rng, M, K, dtype=dtype), w, host_normal(rng, M, N, dtype=dtype)


def products(function, *arguments):
    return [each for each in equations(function, *arguments) if each.primitive.name in ("jbs_matmul", "jbs_ragged_dot")]


@pytest.mark.parametrize("is_ragged", [False, True], ids=["matmul", "ragged_dot"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_one_kernel_writes_the_result_and_what_the_derivative_reads(rng, name, is_ragged):
    epilogue, residual = EPILOGUES[name]
    total = jax.value_and_grad(lambda *a: layer(epilogue, is_ragged)(*a).sum(), (0, 2))
    forward, dgrad = products(total, *arrays(rng, BF16))
    assert [result.aval.dtype for result in forward.outvars] == [BF16] + [residual] * (residual is not None)
    assert dgrad.invars[0].aval.dtype == BF16


@pytest.mark.parametrize(("name", "count"), [("affine", 0), ("swiglu", 1), ("adapter", 1), ("gain", 2)])
def test_the_backward_pass_keeps_no_float32(rng, name, count):
    x, w, r = arrays(rng, BF16)
    kept = kept_for_backward(lambda x, r: layer(EPILOGUES[name][0])(x, w, r), x, r)
    assert [each.dtype for each in kept if each.shape[:1] == (M,)] == [BF16] * count


@pytest.mark.parametrize(
    ("dtype", "options"), [(F32, {}), (np.float16, {}), (BF16, {"out_dtype": F32}), (BF16, {"precision": "highest"})]
)
def test_other_layers_keep_float32(rng, dtype, options):
    forward, _ = products(gradients(0)(layer(EPILOGUES["swiglu"][0], **options)), *arrays(rng, dtype))
    assert forward.outvars[1].aval.dtype == F32


@pytest.mark.slow
@pytest.mark.parametrize("name", EPILOGUES)
def test_gradients(rng, name):
    epilogue, _ = EPILOGUES[name]
    ours = layer(epilogue, precision="highest")
    assert_agrees(gradients(0, 2), ours, lambda x, w, r: epilogue(x @ w, r), *arrays(rng, F32))


@pytest.mark.parametrize("activation", [jbs.swiglu, pytest.param(jax.nn.gelu, marks=pytest.mark.slow)])
def test_the_value_has_the_same_bits_and_the_gradient_is_as_accurate_as_xlas(rng, implementation, activation):
    w = jbs.prepare(jbs.quantize(host_normal(rng, K, 256) / 8, "mxfp4", axis=0), target=implementation)
    x, dense = host_normal(rng, 48, K, dtype=BF16), oracle.values(w)
    ours = functools.partial(jbs.matmul, w=w, epilogue=activation, implementation=implementation)
    cotangent = host_normal(rng, *jax.eval_shape(ours, x).shape, dtype=BF16)

    def pulled_back(function, x):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(cotangent.astype(y.dtype))[0]

    y, got = jax.jit(functools.partial(pulled_back, ours))(x)
    np.testing.assert_array_equal(y, jax.jit(ours)(x))
    _, xlas = jax.jit(functools.partial(pulled_back, lambda x: activation(x @ dense.astype(BF16))))(x)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = functools.partial(pulled_back, lambda x: float64(activation)(x @ dense))
        expected = np.asarray(jax.jit(wide)(oracle.values(x))[1])
    assert np.linalg.norm(oracle.values(got) - expected) <= np.linalg.norm(oracle.values(xlas) - expected)


def float64(activation):
    return activation if activation is jax.nn.gelu else lambda y: jax.nn.silu(y[:, ::2]) * y[:, 1::2]


def test_the_gpus_kernel_takes_the_residual(rng):
    x, w, r = arrays(rng, BF16)
    total = jax.value_and_grad(lambda *a: layer(EPILOGUES["swiglu"][0])(*a).sum())
    forward, *_ = jbs.explain(total, x, jbs.prepare(w, target="sm90"), r, target="sm90")
    assert (forward.implementation, len(forward.config["writers"])) == ("sm90", 2)
    assert "logistic" in forward.fused


FORMS = {
    "matmul": lambda f, x, w: jbs.matmul(x, w, epilogue=f),
    "ragged_dot": lambda f, x, w: jbs.ragged_dot(x, w[None], [M], epilogue=f),
    "apply_epilogue": lambda f, x, w: jbs.apply_epilogue(f, x @ w),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives_through_a_scan(rng, form):
    def scanned(multiply, x, w):
        def body(x, _):
            return multiply(lambda y: jnp.tanh(y) * jax.lax.stop_gradient(y) + x, x, w), None

        return jax.lax.scan(body, x, length=2)[0]

    def along(function):
        return lambda x, w: jax.jvp(gradients(0, 1)(function), (x, w), (x * x, w * w))

    ours, plain = (functools.partial(scanned, each) for each in (FORMS[form], lambda f, x, w: f(x @ w)))
    assert_agrees(along, ours, plain, host_normal(rng, M, 8), host_normal(rng, 8, 8) / 4)


def by_hand(x, w):
    return jbs.matmul(jbs.matmul(x, w, epilogue=jnp.tanh), w)


SCANNED = {
    "by hand": (by_hand, (K, K), 1),
    "intercepted": (lambda x, w: jnp.tanh(x @ w) @ w, (K, K), 1),
    "stored transposed": (lambda x, w: jnp.tanh(x @ w.T), (K, K), 2),
    "heads in": (lambda x, w: jnp.einsum("...k,khd->...hd", x, w).reshape(x.shape), (K, 2, K // 2), 1),
    "heads out": (
        lambda x, w: jnp.einsum("...hd,hdn->...n", x.reshape(*x.shape[:-1], 2, -1), w),
        (2, K // 2, K),
        (1, 2),
    ),
}


@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrix", "batched"])
@pytest.mark.parametrize("name", SCANNED)
def test_a_scan_keeps_no_second_copy_of_its_weights(rng, name, batch):
    block, shape, axis = SCANNED[name]
    weights = jbs.quantize(host_normal(rng, 3, *shape, dtype=BF16), "mxfp4", axis=axis)

    def model(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.sin(block(x, w)), None), x, weights)[0].sum()

    total = jax.grad(model if block is by_hand else jbs.intercept(model))
    traced = equations(total, host_normal(rng, *batch, M, K, dtype=BF16), weights)
    forward, _ = (each for each in traced if each.primitive.name == "scan")
    assert {result.aval.dtype for result in forward.outvars} == {BF16}


EXPERTS = {
    "einsum": lambda x, w: jbs.einsum("gecd,edf->gecf", x, w),
    "einsum with an epilogue": lambda x, w: jbs.einsum("gecd,edf->gecf", x, w, epilogue=jnp.tanh),
    "intercepted einsum": jbs.intercept(lambda x, w: jnp.einsum("gecd,edf->gecf", x, w)),
    "matmul": lambda x, w: jbs.matmul(x[0], w)[None],
    "ragged_dot": lambda x, w: jbs.ragged_dot(x.reshape(-1, K), w, [M, M]).reshape(x.shape),
    "moe": lambda x, w: jbs.moe(x, w, w, np.ones((1, 2, M, 1), int), x[..., :1], activation=jnp.tanh),
}
STORED = {
    "prepared": lambda w: jbs.prepare(jbs.quantize(w, "mxfp4", axis=2)),
    "with float scales": lambda w: jbs.quantize(w, "fp8_row", axis=2),
}


@pytest.mark.parametrize("storage", STORED)
@pytest.mark.parametrize("name", EXPERTS)
def test_a_scan_keeps_no_second_copy_of_its_experts(name, storage):
    def total(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.sin(EXPERTS[name](x, w)), None), x, weights)[0].sum()

    weights = jax.eval_shape(STORED[storage], abstract(3, 2, K, K))
    traced = equations(jax.grad(total), abstract(1, 2, M, K), weights)
    forward, _ = (each for each in traced if each.primitive.name == "scan")
    kept = {(result.aval.dtype, result.aval.size) for result in forward.outvars}
    assert kept.isdisjoint((leaf.dtype, leaf.size) for leaf in jax.tree.leaves(weights))
