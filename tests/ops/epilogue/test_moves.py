"""Tests element-wise work that follows reshapes and transposes of a matmul's result, against NumPy float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from jax_blockscale.fusion.split import Split
from support import meshes
from support.cases import marked
from support.generators.epilogue_cases import assert_close, eighths, operands
from support.oracles import oracle

B, T, H, S = 2, 6, 4, 32
f64 = oracle.values


def by_head(y, bias, table, residual, xp=jnp):
    """Takes `[B * T, N]` to `[B, H, T, S]` with work at each stage, and its gated pairs to `[N / 2, B, T]`."""
    heads = (y.reshape(B, T, H, S) + bias) * table + xp.arange(H)[:, None]
    gated = (heads[..., ::2] * heads[..., 1::2]).reshape(B, T, -1).transpose(2, 0, 1) - xp.arange(T)
    return heads.transpose(0, 2, 1, 3) + residual, gated


def layer(x, w, *arrays, **options):
    return jbs.matmul(x, w, epilogue=lambda y: by_head(y, *arrays), out_dtype=jnp.float32, **options)


@pytest.fixture
def case(rng):
    """Gives the arguments of `layer`, and those of `by_head` in float64."""
    x, w, y = operands(rng, (B * T, 64), (64, H * S))
    arrays = eighths(rng, H, S), eighths(rng, T, 1, S), eighths(rng, B, H, T, S)
    return (x, w, *arrays), (y, *map(f64, arrays))


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.slow_on("reference")
def test_heads(case, epilogue_backend):
    result = jax.jit(functools.partial(layer, implementation=epilogue_backend))(*case[0])
    assert_close(result, by_head(*case[1], np))


def test_vmap_over_an_operand_that_is_repeated(rng, case):
    (x, w, bias, _, residual), (y, *_) = case
    tables = eighths(rng, 3, T, 1, S)
    result = jax.jit(jax.vmap(lambda table: layer(x, w, bias, table, residual)[0]))(tables)
    assert_close(result, np.stack([by_head(y, f64(bias), table, f64(residual), np)[0] for table in f64(tables)]))


def test_gradients(rng, case):
    (x, w, bias, table, residual), (y, *_) = case
    cotangent = eighths(rng, B, H, T, S)
    gradient = jax.grad(lambda *arrays: (layer(x, w, *arrays)[0] * cotangent).sum(), (0, 1, 2))
    by_token = f64(cotangent).transpose(0, 2, 1, 3)
    of_table = (by_token * (y.reshape(B, T, H, S) + f64(bias))).sum((0, 2))[:, None]
    expected = (by_token * f64(table)).sum((0, 1)), of_table, f64(cotangent)
    assert_close(jax.jit(gradient)(bias, table, residual), expected)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", marked(["explicit", "auto"], slow=["auto"]))
def test_sharded_heads_need_no_collective(case, kind):
    specs = P("data"), P(None, "model"), P("model"), P(), P("data", "model")

    def function(x, w, bias, table, residual):
        def epilogue(y):
            return ((y.reshape(B, T, H * S).reshape(B, T, H, S) + bias) * table).transpose(0, 2, 1, 3) + residual

        return jbs.matmul(x, w, epilogue=epilogue, out_dtype=jnp.float32)

    mesh, (y, bias, table, residual) = meshes.make(kind), case[1]
    run = meshes.run(mesh, function, case[0], specs)
    assert_close(run.result, ((y.reshape(B, T, H, S) + bias) * table).transpose(0, 2, 1, 3) + residual)
    assert run.result.sharding.is_equivalent_to(jax.NamedSharding(mesh, specs[-1]), 4)
    assert run.counts == {}


@pytest.mark.usefixtures("on_cpu")
def test_an_eager_call_with_a_sharded_minor_factor(case):
    mesh, (x, w, bias, *_), (y, *_) = meshes.make("explicit"), *case
    x, w, sharded = meshes.put(mesh, (x, w, bias), (P(), P(), P(None, "model")))
    with jax.set_mesh(mesh):
        result = jbs.matmul(x, w, epilogue=lambda y: y.reshape(-1, H, S) + sharded, out_dtype=jnp.float32)
    assert_close(result, y.reshape(-1, H, S) + f64(bias))
    assert result.sharding.spec == P(None, None, "model")


@pytest.mark.slow_on("reference", "host")
@pytest.mark.parametrize(
    ("format", "scale"),
    marked([("mxfp6", None), ("nvfp4", 0.01), ("nvfp4", "by row")], slow=[("nvfp4", 0.01)]),
)
def test_quantized_results(rng, epilogue_backend, format, scale):
    x, w, y = operands(rng, (B * T, 64), (64, 192))
    scale = rng.uniform(0.01, 0.1, (T, B)).astype(np.float32) if scale == "by row" else scale

    def epilogue(y):
        rows = y.reshape(B, T, -1).swapaxes(0, 1)
        if np.ndim(scale):
            return (
                rows,
                rows[..., ::2],
                y.reshape(B * T // 2, 2, -1),
                y.reshape(T, B, 2, 96).swapaxes(2, 3).reshape(T, B, -1),
            )
        return rows, y.reshape(B, T, 3, 64).transpose(2, 0, 1, 3), y.reshape(-1, 4, 48), y.reshape(B, -1)

    options = {"out_format": format, "out_tensor_scale": scale, "implementation": epilogue_backend}
    results = jax.jit(functools.partial(jbs.matmul, epilogue=epilogue, **options))(x, w)
    for result, values in zip(results, epilogue(y.astype(np.float32)), strict=True):
        expected = jbs.quantize(values, format, tensor_scale=scale)
        assert result.shape == expected.shape
        for got, wanted in zip(result.to_packed(), expected.to_packed(), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("shape", [(8, 2, 4), (2, 4, 8)], ids=["columns", "rows"])
def test_rows_in_no_group_stay_zero_and_reach_no_gradient(rng, shape):
    x, w = np.abs(eighths(rng, 8, 8)) + 1, np.abs(eighths(rng, 1, 8, 8)) + 1
    table, kept = eighths(rng, *shape[1:]), (np.arange(64) < 5 * 8).reshape(shape)

    def function(gain):
        def epilogue(y):
            return (jnp.log(gain * y).reshape(shape) * table + 1).swapaxes(0, 1)

        return jbs.ragged_dot(x, w, [5], epilogue=epilogue)

    result, gradient = jax.jit(lambda gain: (function(gain), jax.grad(lambda gain: function(gain).sum())(gain)))(2.0)
    values = np.log(2 * f64(x) @ f64(w)[0]).reshape(shape) * f64(table) + 1
    assert_close((result, gradient), (np.where(kept, values, 0).swapaxes(0, 1), (kept * f64(table)).sum() / 2))


def test_an_activation_that_reorders_its_columns_is_not_all_in_its_program():
    """`moe` runs the program alone on each shard, if that is all there is to the activation."""

    def activation(y):
        return jbs.swiglu(y).reshape(4, 2, 4).swapaxes(1, 2).reshape(4, 8)

    assert not Split(activation, jax.typeof(np.zeros((4, 16), np.float32)), (-2, -1), rank=2).is_all_in_program
