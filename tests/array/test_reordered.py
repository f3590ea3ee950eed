"""An array that has an order stands for its columns in that order, and whatever cannot respect that refuses it."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jax_blockscale as jbs
import jax_blockscale.serialization
from support import reordered
from support.oracles import oracle
from support.reordered import values

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def stack(rng):
    return reordered.random(rng, 3, 6, 64)


def test_stored_column_j_is_column_order_j(rng):
    columns, order = oracle.random_quantized(rng, "int4_g32", (5, 40)), rng.permutation(40)
    q = reordered.with_order(columns, order)
    assert isinstance(q, jbs.QuantizedArray)
    assert (columns.order, q.order.dtype, q.shape, q.nbytes) == (None, np.int32, (5, 40), columns.nbytes + 160)
    assert repr(q).endswith(", reordered)")
    np.testing.assert_array_equal(q.to_packed().data, columns.to_packed().data)
    np.testing.assert_array_equal(np.asarray(jbs.dequantize(q))[:, order], oracle.values(columns))
    np.testing.assert_array_equal(values(q)[:, order], oracle.values(columns))


def test_transposes_and_layouts_keep_it(stack):
    prepared = jbs.prepare(stack.mT)
    assert repr(prepared).endswith("prepared, reordered)")
    np.testing.assert_array_equal(jbs.dequantize(prepared), values(stack).mT)
    np.testing.assert_array_equal(values(jbs.unprepare(prepared)), values(stack).mT)
    abstract = jbs.unprepare(jax.eval_shape(lambda: prepared))
    assert jax.tree.structure(abstract) == jax.tree.structure(stack.mT)


@pytest.mark.parametrize(
    "index",
    [np.s_[1], np.s_[1:, ::2], np.s_[[2, 0], 1:], np.s_[:, [4, 0]], np.s_[2, 3], np.s_[2, 1, None], np.s_[None, 0]],
    ids=str,
)
def test_indexing(stack, index):
    np.testing.assert_array_equal(values(stack[index]), values(stack)[index])


def test_joining_and_padding(rng, stack):
    a, b = stack[0], reordered.random(rng, 6, 64, order=stack.order[0])
    ordinary = oracle.random_quantized(rng, "uint4_g32", (6, 64), scale_dtype=jnp.float16)
    for qs, join, expected in [
        ([a, stack[1], ordinary], jbs.stack, np.stack),
        ([a[0], b[1]], jbs.stack, np.stack),
        ([a, b], jbs.concatenate, np.concatenate),
        ([stack, stack[:1]], jbs.concatenate, np.concatenate),
        ([a, ordinary, b], lambda qs: jbs.concatenate(qs, 1), np.hstack),
        ([a.T, b.T], lambda qs: jbs.interleave(*qs), lambda xs: np.stack(xs, -1).reshape(64, 12)),
        ([stack], lambda qs: jbs.pad(*qs, (4, 7, 70)), lambda xs: np.pad(*xs, [(0, 1), (0, 1), (0, 6)])),
    ]:
        np.testing.assert_array_equal(values(jax.jit(join)(qs)), expected([*map(values, qs)]))


def test_take(rng):
    table, rows = reordered.random(rng, 70, 64), np.array([[69, 0], [-2, 3]])
    np.testing.assert_array_equal(jbs.take(jbs.prepare(table), rows), values(table)[rows])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax
def test_pickles_copies_and_checkpoints(stack, tmp_path):
    import orbax.checkpoint as ocp  # slow to import

    q = jbs.prepare(stack.mT)
    blank = jax.tree.map(jnp.zeros_like, q)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "q", {"q": jbs.unprepare(q)})
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "q", {"q": jbs.unprepare(blank)})["q"]
    from_flax = serialization.from_bytes(blank, data := serialization.to_bytes(q))
    for restored in pickle.loads(pickle.dumps(q)), copy.copy(q), copy.deepcopy(q), from_flax, from_orbax:
        np.testing.assert_array_equal(values(restored), values(stack).mT)
    assert b"jax_blockscale." not in pickle.dumps(q)
    with pytest.raises(ValueError, match=r"reordered\), so it cannot be restored"):
        serialization.from_bytes(reordered.with_order(stack, None).mT, data)


def test_bad_orders_are_refused(stack):
    for order, error, message in [
        (np.arange(64), ValueError, r"needs \(3, 64\)"),
        (stack.order.at[2, 0].set(stack.order[2, 1]), ValueError, "must be a permutation"),
        (stack.order - 1, ValueError, "must be a permutation"),
        (stack.order * 1.0, TypeError, "must hold integers"),
    ]:
        with pytest.raises(error, match=message):
            reordered.with_order(stack, order)
    with pytest.raises(ValueError, match="integer formats only"):
        jbs.from_packed(np.zeros((1, 16), np.uint8), np.zeros((1, 1), np.uint8), "mxfp4", order=np.arange(32))
    with pytest.raises(TypeError, match="must be int32, not float32"):
        jbs.dequantize(jax.tree.map(lambda x: x * 1.0 if x.dtype == np.int32 else x, stack))


def test_traced_mistakes_give_nan(stack):
    repeats = jax.jit(reordered.with_order)(stack, stack.order.at[2].set(0))
    joined = jax.jit(jbs.interleave)(stack, stack[np.array([0, 1, 0])])
    for q in repeats, joined:
        assert np.isnan(jbs.dequantize(q)).mean(axis=(1, 2)).tolist() == [0, 0, 1]


def test_what_cannot_respect_it_refuses(rng, stack):
    square, heads = reordered.random(rng, 64, 64), reordered.random(rng, 1, 2, 1, 64)
    for operation, message in [
        (lambda: stack[:, 0], "share one order"),
        (lambda: stack[[0, 1], [2, 3]], "share one order"),
        (lambda: jbs.concatenate([stack[0], stack[1]]), "must have one order"),
        (lambda: jax.vmap(jbs.dequantize)(square), "Only a stack of such matrices can be mapped"),
        (lambda: jbs.matmul(jbs.quantize(jnp.ones((1, 64)), "mxfp8"), square.T), "only by a plain one"),
        (lambda: jbs.ragged_dot(square, jnp.ones((1, 64, 1)), [1]), "has an order|integer"),
        (lambda: jbs.dot_product_attention(jnp.ones(heads.shape), heads, heads), "has an order|for weights"),
        (lambda: jbs.calibrate(jnp.inner, square, jnp.ones((64, 64)), [(jnp.ones((2, 64)),)]), "has an order"),
    ]:
        with pytest.raises(ValueError, match=message):
            operation()
