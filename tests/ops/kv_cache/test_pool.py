"""Checks how a `KVPool` is created, copied within, and stored."""

import pickle
import re

import jax
import jax.numpy as jnp
import pytest
from flax import serialization

import jax_blockscale as jbs
import jax_blockscale.serialization
from support.oracles.ragged_oracle import Pages

LATENT = {"value_dim": 32, "latent": True}


def random_pool(rng, format="nvfp4", **options):
    """Returns a pool of five pages whose leaves hold small random whole numbers."""
    pool = jbs.KVPool.create(5, 3, 2, 40, format, **options)
    return jax.tree.map(lambda leaf: jnp.asarray(rng.integers(1, 64, leaf.shape).astype(leaf.dtype)), pool)


@pytest.mark.parametrize(
    ("format", "head_dim", "options", "token_bytes"),
    [
        (None, 192, {"value_dim": 128, "dtype": jnp.float32}, 4 * (192 + 128)),
        ("mxfp8_e4m3", 40, {}, 2 * (64 + 2)),
        (None, 576, {"value_dim": 512, "latent": True}, 2 * 576),
        ("fp8_1x128", 576, {"value_dim": 512, "latent": True}, 512 + 4 * 4 + 2 * 64),
        ("nvfp4", 576, {"value_dim": 512, "latent": True}, 256 + 32 + 4 + 2 * 64),
    ],
)
def test_sizes(format, head_dim, options, token_bytes):
    pool = jax.eval_shape(lambda: jbs.KVPool.create(5, 3, 2, head_dim, format, **options))
    assert (pool.num_pages, pool.page_size, pool.kv_heads, pool.head_dim, pool.format) == (5, 3, 2, head_dim, format)
    expected = {"dtype": jnp.bfloat16, "value_dim": head_dim, "latent": False, "nbytes": 30 * token_bytes} | options
    assert {name: getattr(pool, name) for name in expected} == expected


def test_repr():
    pool = jbs.KVPool.create(5, 3, 2, 40, None, **LATENT)
    sizes = "head_dim=40, value_dim=32, latent=True"
    assert repr(pool) == f"KVPool(bfloat16, num_pages=5, page_size=3, kv_heads=2, {sizes}, nbytes=3840)"
    assert repr(jax.tree.map(lambda _: 0, pool)) == f"KVPool(unquantized, {sizes})"


@pytest.mark.parametrize(("format", "options"), [(None, {"value_dim": 70}), ("nvfp4", LATENT)])
def test_copy_pages(rng, format, options):
    pool = random_pool(rng, format, **options)
    model = Pages(pool)
    model.keys, model.values = (x[[1, 0, 2, 3, 3]] for x in (model.keys, model.values))
    model.check(pool.copy_pages([0, 1, 2, 3, -1, 5, 1], [1, 0, 4, 4, 2, 2, 5]))


def by_pickle(pool, _):
    return pickle.loads(pickle.dumps(pool))


def by_flax(pool, _):
    return serialization.from_bytes(jax.tree.map(jnp.zeros_like, pool), serialization.to_bytes(pool))


def by_orbax(pool, folder):
    import orbax.checkpoint as ocp  # slow to import

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "pool", pool)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "pool", jax.tree.map(jnp.zeros_like, pool))


def by_export(pool, _):
    exported = jax.export.export(jax.jit(lambda pool: pool))(pool)
    return jax.export.deserialize(exported.serialize()).call(pool)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax
@pytest.mark.parametrize("round_trip", [by_pickle, by_flax, by_orbax, by_export])
def test_a_pool_is_stored_and_restored(rng, on_cpu, tmp_path, round_trip):
    pool = random_pool(rng, **LATENT)
    restored = round_trip(pool, tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(pool)
    Pages(pool).check(restored)


def test_functions_of_a_tree_leave_a_pool_alone(rng):
    pool = random_pool(rng)
    assert jbs.dequantize({"pool": pool})["pool"] is jbs.prepare({"pool": pool})["pool"] is pool


def cast(pool):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), pool)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p: p.create(0, 1, 1, 8, None), ValueError, "num_pages=0 must be from 1"),
        (lambda p: p.create(1, 1.5, 1, 8, None), TypeError, "page_size must be an integer"),
        (lambda p: p.create(1, 1, 1, 8, None, value_dim=0), ValueError, "value_dim=0 must be from 1"),
        (lambda p: p.create(1, 1, 1, 8, None, latent=True), ValueError, "latent=True needs a value_dim"),
        (lambda p: p.create(1, 1, 1, 8, None, latent=4), TypeError, "latent must be True or False"),
        (lambda p: p.create(1, 1, 1, 8, None, **LATENT), ValueError, "value_dim=32 cannot exceed head_dim=8"),
        (lambda p: p.copy_pages([0], [1, 1]), ValueError, "must have one shape"),
        (lambda p: cast(p).copy_pages([0], [1]), TypeError, "were cast"),
        (lambda p: jax.tree.map(lambda leaf: leaf[None], p).copy_pages([0], [1]), ValueError, "use vmap or scan"),
        (lambda p: jbs.partition_specs(p, jax.P("model")), ValueError, "sharded by kv_heads only"),
    ],
)
def test_errors(misuse, error, message):
    with pytest.raises(error, match=re.escape(message)):
        misuse(jbs.KVPool.create(2, 2, 1, 8, "mxfp4"))
