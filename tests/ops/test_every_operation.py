"""Checks every public operation in 64-bit mode, on a mesh of one device, on empty inputs, and in eager calls."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.oracles import oracle

DIMENSION_NUMBERS = (((1,), (0,)), ((), ()))


def frozen(w, format="nvfp4"):
    return jbs.prepare(jbs.quantize(jax.lax.stop_gradient(w), format, axis=-2))


def experts(w):
    return jnp.stack([w, -w])


def heads(x):
    return jnp.stack([x[:, :32], x[:, 32:]], axis=1)[None]


def routed(x):
    """Returns expert ids and weights for the rows of `x`, in NumPy's default dtypes, which are 64 bits wide."""
    return np.arange(2 * len(x)).reshape(-1, 2) % 3, np.full((len(x), 2), 0.5)


def decode(x, w, **options):
    cache = jbs.KVCache.create(1, 32, 2, 32, **options).append(heads(x), heads(x), [len(x)])
    return cache.replace(lengths=np.array([len(x)])).append(heads(w[:1]), heads(w[:1])).attend(heads(x[:1]))


def serve(x, w):
    tokens, pool = heads(x)[0], jbs.KVPool.create(8, 4, 2, 32, "nvfp4")
    table, starts, mask = np.arange(8).reshape(2, 4), np.array([0, len(x) // 3, len(x)]), np.tri(len(x), 2) > 0
    out, pool = jbs.ragged_paged_attention(
        tokens, tokens, -tokens, pool, np.diff(starts), table, starts, window=3, sinks=np.ones(2), mask=mask
    )
    return out, pool.copy_pages([4], [5])


def edited(x, w):
    q = jbs.quantize(x, "nvfp4", tensor_scale=0.5)
    joined = jbs.concatenate([q, jbs.pad(q, q.shape)])
    return jbs.stack([joined, joined]), jbs.interleave(q.mT, q.mT), jbs.unprepare(jbs.prepare(q))


def scaled(x, w):
    lhs, rhs = (each[None].astype(jnp.float8_e4m3fn) for each in (x, w))
    return jbs.scaled_matmul(lhs, rhs, *(jnp.ones((1, len(each), 2), jnp.float8_e8m0fnu) for each in (x, w)))


def reduce_scatter(x, w):
    shard = functools.partial(jbs.matmul_reduce_scatter, axis_name="k", bias=1.0, epilogue=jnp.tanh)
    return jax.vmap(shard, axis_name="k")(experts(w[: len(x)]), frozen(experts(w)))


# Each operation is a function of x, [M, 64], and w, [64, 64].
DIFFERENTIABLE = {
    "fake_quantize": lambda x, w: jbs.fake_quantize(x, "nvfp4", tensor_scale=0.5, key=jax.random.key(0)),
    "matmul": lambda x, w: jbs.matmul(x, frozen(w), bias=1.0, input_format="mxfp8"),
    "named epilogue": lambda x, w: jbs.matmul(x, frozen(w), bias=np.ones(64), epilogue=jbs.geglu),
    "closure": lambda x, w: jbs.matmul(x, w, epilogue=lambda y: jnp.tril(jax.nn.relu(y) * 0.5 + x)),
    "unfused epilogue": lambda x, w: jbs.matmul(x, frozen(w), epilogue=lambda y: jax.nn.softmax(jax.nn.relu(y) + x)),
    "apply_epilogue": lambda x, w: jbs.apply_epilogue(lambda y: jbs.swiglu(y * x, alpha=1.7, limit=7.0), x),
    "recipe": lambda x, w: jbs.matmul(x, w, recipe="nvfp4", key=jax.random.key(0)),
    "dot_general": lambda x, w: jbs.make_dot_general("fp8")(x, w, DIMENSION_NUMBERS),
    "ragged_dot": lambda x, w: jbs.ragged_dot(x, experts(w), [1, 3, 2], group_offset=1, bias=w[:2]),
    "ragged epilogue": lambda x, w: jbs.ragged_dot(
        x, frozen(experts(w)), np.array([3, 2]), bias=1.0, epilogue=lambda y: jax.nn.softmax(y * w[0, 0] + x)
    ),
    "ragged recipe": lambda x, w: jbs.ragged_dot(x, experts(w), [3, 2], recipe="mxfp4", key=jax.random.key(0)),
    "moe": lambda x, w: jbs.moe(x, frozen(experts(w)), frozen(experts(w[:32])), *routed(x), down_bias=1.0),
    "moe, gathered": lambda x, w: jbs.moe(
        x, (experts(w),) * 2, experts(w), *routed(x), activation=lambda y: jax.nn.relu(y[:, ::2]) * y[:, 1::2]
    ),
    "reduce_scatter": reduce_scatter,
    "attention": lambda x, w: jbs.dot_product_attention(
        *[heads(x)] * 3, np.zeros((1, 1)), is_causal=True, scale=0.1, key_value_seq_lengths=[5], sinks=np.ones(2)
    ),
    "fp8 attention": lambda x, w: jbs.dot_product_attention(
        *[heads(x)] * 3, segment_ids=np.arange(len(x))[None] // 4, local_window_size=(2, 0), compute="fp8"
    ),
}
OPERATIONS = DIFFERENTIABLE | {
    "quantize": lambda x, w: [jbs.quantize(x, name, scale_rule="mse") for name in ("mxfp6", "nvfp4")],
    "dequantize": lambda x, w: jbs.dequantize(jbs.prepare(jbs.quantize(x, "fp8_128x128", axis=0))),
    "edits": edited,
    "out_format": lambda x, w: jbs.matmul(x, frozen(w), epilogue=jbs.swiglu, out_format="nvfp4", out_tensor_scale=0.5),
    "scaled_matmul": scaled,
    "cache": functools.partial(decode, format="nvfp4"),
    "ragged step": serve,
    "mapped pages": lambda x, w: jax.vmap(lambda x: decode(x, w, format="mxfp8", page_size=16))(experts(x)),
    "paged ring": functools.partial(decode, format=None, page_size=4, window=16),
}
every_operation = pytest.mark.parametrize("name", OPERATIONS)
# A costly test runs on one operation of each kind by default, and on the others in the slow tier.
ONE_OF_EACH_KIND = {"quantize", "matmul", "closure", "recipe", "ragged_dot", "moe", "attention", "cache"}
every_operation_mostly_slow = pytest.mark.parametrize(
    "name", [name if name in ONE_OF_EACH_KIND else pytest.param(name, marks=pytest.mark.slow) for name in OPERATIONS]
)


def small_operands(rng, m=8):
    """Returns x and w as unquantized NumPy arrays, with a standard deviation of 1/4."""
    return [rng.standard_normal(shape, np.float32) / 4 for shape in ((m, 64), (64, 64))]


def with_gradients(name):
    """Returns a function that gives the operation's result, and its gradients if it is differentiable."""

    def run(x, w):
        if name not in DIFFERENTIABLE:
            return OPERATIONS[name](x, w)
        result, pull_back = jax.vjp(OPERATIONS[name], x, w)
        return result, pull_back(result)

    return run


@functools.cache
def expected(name):
    """Returns the operation's results under `jit`, with default settings."""
    return jax.jit(with_gradients(name))(*small_operands(np.random.default_rng(0)))


def assert_as_expected(results, name):
    leaves = functools.partial(jax.tree.leaves, is_leaf=lambda node: isinstance(node, jbs.QuantizedArray))
    for got, want in zip(leaves(results), leaves(expected(name)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = oracle.values(got), oracle.values(want)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max(), equal_nan=False)


@pytest.mark.slow
@every_operation
def test_64_bit_mode(rng, name):
    with jax.enable_x64(True):
        results = jax.jit(with_gradients(name))(*small_operands(rng))
    assert_as_expected(results, name)


@pytest.mark.slow
@every_operation_mostly_slow
def test_an_explicit_mesh_of_one_device(rng, name):
    mesh = jax.make_mesh((1,), ("rows",), (AxisType.Explicit,))
    x, w = small_operands(rng)
    with jax.set_mesh(mesh):
        results = jax.jit(with_gradients(name))(jax.device_put(x, P("rows")), jax.device_put(w, P()))
    assert_as_expected(results, name)


def test_out_sharding_on_a_mesh_of_one_device():
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (AxisType.Explicit,))):
        x, w, sizes = jax.device_put((jnp.ones((16, 32)), jnp.ones((2, 32, 32)), jnp.array([8, 8])), P())
        y, pull_back = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, sizes, out_sharding=P("rows", None)), x, w)
        assert y.sharding.spec == P("rows", None)
        for got, want in zip((y, *pull_back(y)), (32, 32 * 32, 32 * 8), strict=True):
            np.testing.assert_array_equal(got, np.full(got.shape, want))


def test_an_eager_gradient_of_an_epilogue_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (AxisType.Explicit,))):
        y = jax.device_put(np.array([-1, 0.5, 2], np.float32), P("rows"))
        gradient = jax.grad(lambda y: jbs.apply_epilogue(lambda y: jnp.clip(y, 0, 1), y).sum())(y)
    assert gradient.tolist() == [0, 1, 0]


def test_float64_operands_are_refused_and_not_rounded():
    with jax.enable_x64(True), pytest.raises(TypeError, match="float32, not float64"):
        jbs.matmul(np.ones((2, 32)), np.ones((32, 2), np.float32))


@pytest.mark.slow
@every_operation
def test_no_rows(rng, name):
    results = jax.jit(with_gradients(name))(*small_operands(rng, m=0))
    assert len(jax.tree.leaves(results)) == len(jax.tree.leaves(expected(name)))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(results))


def test_scaled_matmul_over_no_blocks():
    elements, scales = jnp.ones((1, 2, 0), jnp.float8_e4m3fn), jnp.ones((1, 2, 0), jnp.float8_e8m0fnu)
    np.testing.assert_array_equal(jbs.scaled_matmul(elements, elements, scales, scales), np.zeros((1, 2, 2)))


@contextlib.contextmanager
def compilations():
    """Yields a list that collects the name of each function that XLA compiles."""
    names = []

    def listen(event, _, fun_name=None, **__):
        names.extend([fun_name] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@every_operation_mostly_slow
def test_a_repeated_eager_call_compiles_nothing(rng, name):
    def call():
        x, w = map(jnp.asarray, small_operands(rng))
        return OPERATIONS[name](x, w), with_gradients(name)(x, w)

    call()
    with compilations() as names:
        call()
    assert not names


def test_an_eager_call_sees_what_its_function_reads_now():
    x, w, factors = jnp.ones((1, 32)), frozen(jnp.ones((1, 32, 2)), "mxfp4"), {}

    def epilogue(y):
        return y[..., ::2] * factors["number"] * factors["array"]

    def results(number, array):
        factors.update(number=number, array=jnp.full((1, 1), array))
        down, ids, weights = np.ones((1, 1, 1), np.float32), np.zeros((1, 1), int), np.ones((1, 1), np.float32)
        return (
            jbs.matmul(x, w[0], epilogue=epilogue),
            jbs.ragged_dot(x, w, [1], epilogue=epilogue),
            jbs.apply_epilogue(epilogue, np.full((1, 2), 32, np.float32)),
            jbs.moe(x, w, down, ids, weights, activation=epilogue),
        )

    with compilations() as first:
        np.testing.assert_array_equal(results(1.0, 2.0), np.full((4, 1, 1), 64))
    with compilations() as second:
        np.testing.assert_array_equal(results(3.0, 5.0), np.full((4, 1, 1), 480))
    assert first
    assert not second
