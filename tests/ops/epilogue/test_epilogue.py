"""Tests the contract of `epilogue=` and `apply_epilogue` on every back end, against NumPy float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.cases import marked
from support.generators.epilogue_cases import assert_close, eighths, gelu, operands, sigmoid, swiglu
from support.oracles import oracle

f64 = oracle.values


@pytest.fixture
def matmul(epilogue_backend):
    return functools.partial(jbs.matmul, implementation=epilogue_backend, out_dtype=jnp.float32)


@pytest.fixture(params=["matmul", "apply_epilogue"])
def run(request, rng, epilogue_backend, matmul):
    """Gives a function from a shape to a matmul's float64 result, and to a function that runs an epilogue on that."""

    def prepared(*shape):
        x, w, y = operands(rng, (*shape[:-1], 72), (72, shape[-1]))
        if request.param == "matmul":
            return y, lambda epilogue, **options: matmul(x, w, epilogue=epilogue, **options)
        return y, functools.partial(jbs.apply_epilogue, y=y.astype(np.float32), implementation=epilogue_backend)

    return prepared


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize(("m", "n"), [(1, 1), (5, 7), (16, 128), (131, 330), (300, 2056)])
def test_scalars_rows_columns_and_full_arrays(rng, run, m, n):
    y, apply = run(m, n)
    alpha, row, column = jnp.float32(0.75), eighths(rng, m, 1), eighths(rng, 1, n, dtype=jnp.float16)
    residual = eighths(rng, m, n, dtype=jnp.bfloat16)
    result = apply(lambda y: jax.nn.gelu(alpha * y) * column + row + 0.5 * residual)
    assert_close(result, gelu(0.75 * y) * f64(column) + f64(row) + 0.5 * f64(residual))


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize("shape", [(3, 1, 1, 24), (1, 2, 5, 24), (3, 1, 5, 1), (3, 2, 5, 24)], ids=str)
def test_operands_that_broadcast_over_some_batch_axes(rng, run, shape):
    (y, apply), operand = run(3, 2, 5, 24), eighths(rng, *shape)
    assert_close(apply(lambda y: y * operand), y * f64(operand))


def test_operands_and_results_follow_the_weights_batch_axes(rng, matmul):
    x, w, y = operands(rng, (2, 1, 3, 4, 40), (1, 5, 1, 40, 24))
    full, partial = eighths(rng, *y.shape), eighths(rng, 2, 5, 1, 1, 24)

    def epilogue(y, iota=lambda axis: jax.lax.broadcasted_iota(jnp.float32, y.shape, axis), full=full, partial=partial):
        return y + full * partial, (y + sum(iota(axis) * 8**axis for axis in range(4))).swapaxes(-1, -2)

    expected = epilogue(y, lambda axis: np.indices(y.shape)[axis], f64(full), f64(partial))
    assert_close(matmul(x, w, epilogue=epilogue), expected)


def test_coordinates_and_masks(rng, run):
    (y, apply), keep = run(37, 144), rng.random((37, 144)) < 0.5

    def epilogue(y, xp=jnp):
        causal = xp.arange(37)[:, None] + 3 >= xp.arange(0, 288, 2)[None]
        return xp.where(causal | keep, y, -xp.inf), xp.tril(y), y > 0, (4 * y).astype(xp.int32) % 5

    assert_close(apply(epilogue), epilogue(y, np))


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize(
    ("shape", "out_dtype"),
    marked(
        itertools.product([(1, 6), (9, 70), (2, 34, 256)], ["bfloat16", "float16", "float32"]),
        gfx950_sample=[((9, 70), "bfloat16")],
    ),
    ids=str,
)
def test_pairs_transposes_and_tuples(rng, run, shape, out_dtype):
    (y, apply), (m, n) = run(*shape), shape[-2:]
    half, transposed = eighths(rng, *shape[:-1], n // 2), eighths(rng, *shape[:-2], n, m)

    def epilogue(y):
        pairs = y.reshape(*y.shape[:-1], -1, 2)
        return {"gated": jbs.swiglu(y) + half, "others": (y.mT * transposed, (pairs[..., 1] - pairs[..., 0]).mT, y)}

    result = apply(epilogue, out_dtype=out_dtype)
    assert {leaf.dtype for leaf in jax.tree.leaves(result)} == {np.dtype(out_dtype)}
    others = (y.mT * f64(transposed), (y[..., 1::2] - y[..., ::2]).mT, y)
    assert_close(result, {"gated": swiglu(y) + f64(half), "others": others})


def test_gated_activations(run):
    y, apply = run(6, 40)
    gate, up = np.minimum(y[:, ::2], 1.5), np.clip(y[:, 1::2], -1.5, 1.5) + 1
    result = apply(lambda y: (jbs.swiglu(y, alpha=1.702, limit=1.5, offset=1), jbs.geglu(y, limit=1.5, offset=1)))
    assert_close(result, (gate * sigmoid(1.702 * gate) * up, gelu(gate) * up))


def test_gpt_oss_constants_are_kept(epilogue_backend):
    activation = functools.partial(jbs.swiglu, alpha=1.702, limit=7.0, offset=1.0)
    result = jbs.apply_epilogue(activation, jnp.array([10.0, -9.0, 1.0, 0.0]), implementation=epilogue_backend)
    assert_close(result, np.array([-41.99972, 0.845796]))


def test_an_explicit_cast_rounds(run):
    y, apply = run(8, 64)
    result = apply(lambda y: (y * 1.0009765625 + 64).astype(jnp.bfloat16).astype(jnp.float32) - 64)
    assert_close(result, f64((y * 1.0009765625 + 64).astype(np.float32).astype(jnp.bfloat16)) - 64)


def test_what_cannot_fuse_runs_afterwards(rng, run):
    (y, apply), table = run(12, 50), eighths(rng, 20, 50)
    rows = rng.integers(0, 20, 12)

    def epilogue(y):
        z = 2 * y + table[rows]
        return jax.nn.softmax(z), jnp.sort(z)[:, -3:], z.argmax(-1), z[:, :25] * z[:, 25:], jax.nn.relu(z), 1.5

    z = 2 * y + f64(table)[rows]
    softmax = np.exp(z) / np.exp(z).sum(-1, keepdims=True)
    expected = softmax, np.sort(z)[:, -3:], z.argmax(-1), z[:, :25] * z[:, 25:], np.maximum(z, 0), np.float64(1.5)
    assert_close(apply(epilogue), expected)


def test_dropout(run):
    (y, apply), key = run(12, 48), jax.random.key(0)
    result = apply(lambda y: jnp.where(jax.random.bernoulli(key, 0.5, y.shape), 2 * y, 0))
    assert_close(result, np.where(jax.random.bernoulli(key, 0.5, y.shape), 2 * y, 0))


def test_control_flow_and_nested_calls(rng, run):
    (y, apply), (_, w, _) = run(4, 32), operands(rng, (1, 32), (32, 6))

    def epilogue(y):
        y = jax.checkpoint(jax.jit(jax.nn.relu))(y)
        return jax.lax.fori_loop(0, 3, lambda i, y: y + i, y), jbs.matmul(y, w, implementation="reference")

    assert_close(apply(epilogue), (np.maximum(y, 0) + 3, np.maximum(y, 0) @ f64(w)))


def test_side_effects_happen_once(run):
    (y, apply), seen = run(2, 4), []
    result = apply(lambda y: (jax.debug.callback(seen.append, y + 1), y * 2)[1])
    jax.effects_barrier()
    assert_close(result, 2 * y)
    assert_close(seen, [y + 1])


def test_a_changed_closure_is_seen(run):
    (y, apply), factor = run(2, 4), [2.0]

    def epilogue(y):
        return y * factor[0]

    assert_close(apply(epilogue), 2 * y)
    factor[0] = 3.0
    assert_close(apply(epilogue), 3 * y)


def test_more_operands_than_a_kernel_takes(run):
    y, apply = run(2, 4)
    assert_close(apply(lambda y: functools.reduce(lambda y, i: y + i / 8, range(100), y)), y + 4950 / 8)


def test_hundreds_of_operations_on_an_operand(rng, run):
    (y, apply), operand = run(2, 4), eighths(rng, 2, 4)
    assert_close(apply(lambda y: y + functools.reduce(lambda a, _: -a, range(501), operand)), y - f64(operand))


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize(("x_shape", "w_index"), [((40,), ()), ((3, 40), (..., 0)), ((40,), (..., 0))], ids=str)
def test_vectors(rng, matmul, x_shape, w_index):
    x, w, y = operands(rng, x_shape, (40, 6))
    operand = eighths(rng, *y[w_index].shape)
    assert_close(matmul(x, w[w_index], epilogue=lambda y: y * operand), y[w_index] * f64(operand))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 4), (3, 0, 4), (3, 32, 0)])
def test_empty_sizes(rng, matmul, m, k, n):
    x, w, y = operands(rng, (m, k), (k, n))
    assert_close(matmul(x, w, epilogue=lambda y: jbs.swiglu(y + 1)), swiglu(y + 1))


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("split_k", [1, 3, 8])
def test_with_split_k_it_runs_once(rng, matmul, split_k):
    (x, w, y), bias, residual = operands(rng, (40, 2048), (2048, 200)), eighths(rng, 200), eighths(rng, 40, 200)
    result = matmul(x, w, bias=bias, split_k=split_k, epilogue=lambda y: jax.nn.relu(y) + residual)
    assert_close(result, np.maximum(y + f64(bias), 0) + f64(residual))


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize("quantized", ["x w", "x", "neither"])
def test_quantized_or_plain_operands(rng, matmul, epilogue_backend, quantized):
    (x, w, y), bias = operands(rng, (6, 64), (64, 10)), eighths(rng, 6, 1)
    x = jbs.quantize(x, "mxfp4") if "x" in quantized.split() else x
    w = w if "w" in quantized.split() else jbs.dequantize(w)
    named = None if quantized == "neither" else epilogue_backend
    assert_close(matmul(x, w, bias=bias, epilogue=jbs.swiglu, implementation=named), swiglu(y + f64(bias)))


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize(
    "mapped", ["x", "w", "alpha", "residual", "x w", "x residual", "w alpha", "alpha residual", "x w alpha residual"]
)
def test_vmap_over_any_operands(rng, matmul, mapped):
    axes = tuple(0 if name in mapped.split() else None for name in ("x", "w", "alpha", "residual"))
    x, w, _ = operands(rng, (3, 5, 40), (3, 40, 16))
    stacked = (x, w, eighths(rng, 3), eighths(rng, 3, 5, 16))
    x, w, alpha, residual = (value if axis == 0 else value[0] for value, axis in zip(stacked, axes, strict=True))

    def layer(x, w, alpha, residual):
        return matmul(x, w, epilogue=lambda y: (alpha * y + residual + jnp.arange(5.0)[:, None], y.max(0)))

    y = np.broadcast_to(f64(x) @ f64(w), (3, 5, 16))
    expected = f64(alpha)[..., None, None] * y + f64(residual) + np.arange(5.0)[:, None], y.max(1)
    assert_close(jax.jit(jax.vmap(layer, axes))(x, w, alpha, residual), expected)


def test_apply_epilogue_under_nested_vmap(rng, epilogue_backend):
    y, gains = eighths(rng, 6, 4, dtype=jnp.bfloat16), eighths(rng, 3, 6)

    def apply(y, gain):
        return jbs.apply_epilogue(lambda y: jbs.swiglu(y * gain), y, implementation=epilogue_backend)

    result = jax.vmap(jax.vmap(apply, (1, None)), (None, 0))(y, gains)
    assert result.dtype == jnp.bfloat16
    assert_close(result, swiglu(f64(y).T * f64(gains)[:, None]))


def test_pmap_with_collectives(rng, implementation):
    devices = jax.devices("cpu") if implementation == "cpu" else jax.devices()
    x, w, y = operands(rng, (len(devices), 5, 40), (40, 16))
    residual = eighths(rng, *y.shape)

    def layer(x, w, residual):
        def epilogue(y):
            return y + residual + jax.lax.axis_index("i"), jax.lax.psum(jax.nn.relu(y), "i")

        return jbs.matmul(x, w, epilogue=epilogue, out_dtype=jnp.float32, implementation=implementation)

    result = jax.pmap(layer, "i", in_axes=(0, None, 0), devices=devices)(x, w, residual)
    own = y + f64(residual) + np.arange(len(devices))[:, None, None]
    assert_close(result, (own, np.broadcast_to(np.maximum(y, 0).sum(0), y.shape)))


def test_apply_epilogue_under_pmap(rng, implementation):
    devices = jax.devices("cpu") if implementation == "cpu" else jax.devices()
    y, residual = eighths(rng, len(devices), 5, 16), eighths(rng, 5, 8)

    def apply(y, residual):
        return jbs.apply_epilogue(lambda y: jbs.swiglu(y) + residual, y, implementation=implementation)

    assert_close(jax.pmap(apply, in_axes=(0, None), devices=devices)(y, residual), swiglu(f64(y)) + f64(residual))


def test_scan(rng, matmul):
    x, w, y = operands(rng, (4, 32), (3, 32, 32))

    def step(total, w):
        return matmul(x, w, epilogue=lambda y: total + jax.nn.relu(y)), None

    assert_close(jax.lax.scan(step, jnp.zeros((4, 32)), w)[0], np.maximum(y, 0).sum(0))


@pytest.mark.parametrize("x_spec", [P("rows"), P()], ids=["varying", "replicated"])
def test_shard_map_tracks_varying_axes(rng, x_spec):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    x, w, y = operands(rng, (8 if x_spec else 2, 40), (40, 16))
    residual, gain = eighths(rng, 8, 16), eighths(rng, 1, 16)

    def layer(x, w, residual, gain):
        return jbs.matmul(x, w, epilogue=lambda y: jnp.cumsum(y * gain + residual, 1), out_dtype=jnp.float32)

    sharded = functools.partial(jax.shard_map, layer, mesh=mesh, in_specs=(x_spec, P(), P("rows"), P()))
    arguments = jax.device_put((x, w, residual, gain), NamedSharding(mesh, P()))
    expected = np.cumsum(np.resize(y, (8, 16)) * f64(gain) + f64(residual), 1)
    assert_close(jax.jit(sharded(out_specs=P("rows")))(*arguments), expected)
    with pytest.raises(ValueError, match="out_specs"):
        sharded(out_specs=P())(*arguments)


def test_64_bit_mode(run):
    y, apply = run(5, 8)
    with jax.enable_x64():
        result = apply(lambda y: jnp.where(jnp.arange(8)[None] > jnp.arange(5)[:, None], y, 0.5))
    assert_close(result, np.where(np.arange(8) > np.arange(5)[:, None], y, 0.5))


def test_a_custom_derivative_after_the_kernel_is_kept(rng):
    x, w, y = operands(rng, (2, 32), (32, 4))
    doubled_gradient = jax.custom_jvp(lambda a: a)
    doubled_gradient.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))

    def loss(alpha):
        return jbs.matmul(x, w, epilogue=lambda y: doubled_gradient(alpha * y.sum()), out_dtype=jnp.float32)

    assert_close(jax.grad(loss)(1.0), 2 * y.sum())
