"""A product by an array that has an order is the product by its values, and runs packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import derivatives, intercepted, meshes, reordered
from support.oracles import moe_oracle, oracle
from support.reordered import expanded, values

pytestmark = pytest.mark.usefixtures("on_cpu")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def ops(function, *args):
    return [report.op for report in jbs.explain(function, *args)]


def assert_is(result, plain, *args):
    intercepted.assert_close(result, intercepted.in_float64(plain, *expanded(args)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_matmul(rng, dtype):
    x, w, bias = normal(rng, 2, 3, 200).astype(dtype), reordered.random(rng, 70, 200).T, normal(rng, 70)
    stored = oracle.Product(x[..., w.order], reordered.with_order(w, None).T, bias)
    np.testing.assert_allclose(stored.exact, oracle.Product(x, values(w), bias).exact, rtol=0, atol=1e-11)
    stored.assert_is(jbs.matmul(x, jbs.prepare(w), bias=bias, out_dtype=jnp.float32))
    assert ops(jbs.matmul, x, jbs.prepare(w)) == ["matmul"]


def test_input_format_rounds_the_blocks_of_the_stored_order(rng):
    x, w = normal(rng, 3, 64), reordered.random(rng, 6, 64).T
    expected = jbs.matmul(x[:, w.order], reordered.with_order(w, None).T, input_format="mxint8")
    np.testing.assert_array_equal(jbs.matmul(x, w, input_format="mxint8"), expected)


def test_either_side_of_any_contraction(rng):
    def products(ops, x, w):
        return [
            x @ w.mT,
            x[0] @ w[1, 2],
            w[1, 2] @ x[0],
            w @ x.T,
            ops.einsum("enk,mk->nme", w, x),
            ops.einsum("ek,enk->n", x[:3], w),
            jax.vmap(lambda w, x: x @ w.T)(w, x[:3]),
            lax.scan(lambda y, w: (y + x @ w.T, None), x[:, :6], w)[0],
        ]

    x, w = normal(rng, 5, 64), reordered.random(rng, 3, 6, 64)
    assert_is(jax.jit(lambda x, w: products(jbs, x, w))(x, w), lambda x, w: products(jnp, x, w), x, w)


def test_gradients_through_a_prologue_and_an_epilogue(rng):
    x, w, sizes = normal(rng, 7, 64), reordered.random(rng, 3, 64, 64).mT, np.array([2, 0, 4], np.int32)

    def norm(x):
        return x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True))

    def ours(x, w):
        return jbs.ragged_dot(jbs.matmul(x, w[1], prologue=norm, epilogue=jnp.sin), w, sizes)

    def plain(x, w):
        return lax.ragged_dot(jnp.sin(norm(x) @ w[1]), w, sizes)

    got = jax.jit(jax.value_and_grad(derivatives.loss(ours)))(x, jbs.prepare(w))
    assert_is(got, jax.value_and_grad(derivatives.loss(plain)), x, w)


def test_ragged_dot_with_an_offset_under_vmap(rng):
    x, w, sizes = normal(rng, 9, 64), reordered.random(rng, 2, 6, 64).mT, np.array([[1, 3, 2, 2], [0, 5, 9, 1]])
    results = jax.vmap(lambda sizes: jbs.ragged_dot(x, w, sizes, group_offset=1))(sizes)
    for result, own in zip(results, sizes, strict=True):
        oracle.RaggedProduct(x, values(w), own, offset=1).assert_is(result)


def experts(rng):
    gate_up, down = reordered.random(rng, 4, 256, 64).mT, reordered.random(rng, 4, 8, 128).mT
    ids, biases = rng.integers(0, 4, (6, 2)), (normal(rng, 4, 256), normal(rng, 4, 8))
    return moe_oracle.Layer(normal(rng, 6, 64), gate_up, down, ids, normal(rng, 6, 2), *biases)


def test_moe(rng):
    layer = experts(rng)
    expanded(layer).assert_gives(layer.run())
    assert ops(moe_oracle.Layer.run, layer).count("ragged_dot") == 2


def test_sharding_the_rows_moves_nothing_and_sharding_k_is_right(rng, mesh):
    x, w = normal(rng, 4, 128), reordered.random(rng, 8, 128).T
    by_rows = meshes.run(mesh, jbs.matmul, (x, jbs.prepare(w)), (P("data"), P(None, "model")))
    assert by_rows.counts == {}
    oracle.Product(x, values(w)).assert_is(by_rows.result)

    def uses(x, w):
        return x @ w, jax.grad(lambda x: (x @ w).sum())(x), jbs.dequantize(w), jbs.take(w.T, np.array([7, 1]))

    by_k = meshes.run(mesh, uses, (x, jbs.prepare(w)), (P("data", "model"), P("model")))
    assert_is(by_k.result, lambda x, w: (x @ w, jnp.ones((4, 8)) @ w.T, w, w.T[np.array([7, 1])]), x, w)


@pytest.mark.parametrize(
    "specs",
    [pytest.param([P("model")] * 2, marks=pytest.mark.thorough), (P(None, None, "model"), P(None, "model"))],
    ids=["experts", "hidden"],
)
def test_sharded_experts(rng, specs, mesh):
    layer = experts(rng)

    def run(x, gate_up, down):
        hidden = jbs.ragged_dot(x, gate_up, np.array([1, 2, 0, 3]))
        return layer._replace(x=x, gate_up=gate_up, down=down).run(), hidden

    result, hidden = meshes.run(mesh, run, layer[:3], (P("data"), *specs)).result
    expanded(layer).assert_gives(result)
    oracle.RaggedProduct(layer.x, values(layer.gate_up), [1, 2, 0, 3]).assert_is(hidden)


def test_shard_map_cuts_the_rows_but_not_k(rng):
    x, w, mesh = normal(rng, 4, 128), reordered.random(rng, 8, 128).T, meshes.make("auto")

    def mapped(function, of_x, of_w):
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(of_x, of_w), out_specs=P(None, "model")))

    by_rows = mapped(jbs.matmul, P(), jbs.partition_specs(w, P(None, "model")))
    oracle.Product(x, values(w)).assert_is(by_rows(x, w))
    with pytest.raises(ValueError, match="in shard_map not along the blocked axis"):
        mapped(jbs.matmul, P(None, "model"), jbs.partition_specs(w, P("model")))(x, w)
    plain = mapped(lambda x, w: lax.psum(x @ w, "model"), P(None, "model"), P("model"))
    oracle.Product(x, values(w)).assert_is(jbs.intercept(plain)(x, w)[:, :8])


def test_intercept_keeps_it_packed(rng):
    def model(w, x):
        x = lax.scan(lambda x, w: (jnp.sin(x @ w.T), None), x + w[0][np.array([3, 1, 60])], w)[0]
        heads = jnp.einsum("tk,hsk->ths", x, w[1].reshape(4, 16, 64))
        by_head = lax.map(lambda w: x @ w.T, w[0].reshape(4, 16, 64))
        grouped = lax.ragged_dot(x, w.mT, np.array([1, 2], np.int32))
        return heads, by_head, grouped, x @ w[1, 8:20].T, jbs.matmul(x, w[0].T) if x.dtype == np.float32 else x @ w[0].T

    w, x = reordered.random(rng, 2, 64, 64), normal(rng, 3, 64)
    assert_is(jax.jit(jbs.intercept(model))(w, x), model, w, x)
    assert "dequantize" not in ops(jbs.intercept(model), w, x)


def test_intercept_expands_it_where_the_order_is_in_the_way(rng):
    def model(w, x):
        return x[:, :32] @ w[0, :, :32].T, x @ w.reshape(12, 64).T

    w, x = reordered.random(rng, 2, 6, 64), normal(rng, 3, 64)
    assert_is(jax.jit(jbs.intercept(model))(w, x), model, w, x)
    reasons = [report.config["reason"] for report in jbs.explain(jbs.intercept(model), w, x)]
    assert ["order" in reason for reason in reasons] == [True, True]
