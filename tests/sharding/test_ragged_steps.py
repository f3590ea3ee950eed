"""`ragged_paged_attention` shards its heads over eight CPU devices, and is right by the float64 oracle."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import meshes
from support.operands import host_normal
from support.oracles.attention_oracle import EXACT
from support.oracles.ragged_oracle import Pages, as_stored

# The last sequence names a page that is not in the pool.
INDICES = np.int32([5, 2, 1]), np.int32([[2, 0], [1, -1], [3, 0]]), np.int32([0, 4, 5, 6])
HEADS = P(None, "model")
LATENT = {"value_dim": 24, "latent": True}


def step(pool, query, key, sinks, *indices):
    value = None if pool.latent else -key
    return jbs.ragged_paged_attention(query, key, value, pool.copy_pages([0], [1]), *indices, sinks=sinks)


def operands(rng, format, heads, kv_heads, sizes):
    """Returns the arguments of `step`, and their specs. The KV heads are sharded if the mesh divides them."""
    kv_axis, pool = None if kv_heads % 4 else "model", jbs.KVPool.create(3, 3, kv_heads, 32, format, **sizes)
    arrays = pool, host_normal(rng, 8, heads, 32), host_normal(rng, 8, kv_heads, 32), host_normal(rng, heads), *INDICES
    return arrays, (P(None, None, kv_axis), HEADS, P(None, kv_axis), P("model"), P(), P(), P())


def check(result, pool, query, key, sinks, *indices):
    model = Pages(pool)
    model.step(query, *as_stored(pool, key, -key), *indices, sinks=sinks).check(result[0], None, EXACT)
    model.check(result[1])


def assert_sharded(result, mesh, pool_spec):
    out, pool = result
    expected = NamedSharding(mesh, HEADS), jbs.partition_specs(pool, NamedSharding(mesh, pool_spec))
    for leaf, sharding in zip(jax.tree.leaves((out, pool)), jax.tree.leaves(expected), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


@pytest.mark.parametrize(
    ("format", "heads", "kv_heads", "sizes"),
    [
        ("nvfp4", 8, 4, {}),
        (None, 4, 1, LATENT),
        ("mxfp8", 8, 2, {}),
        pytest.param(None, 12, 3, {}, marks=pytest.mark.slow),
    ],
    ids=["sharded", "latent", "fewer KV heads than shards", "shards of two KV heads"],
)
def test_heads_shard_with_no_collective(rng, mesh, format, heads, kv_heads, sizes):
    arrays, specs = operands(rng, format, heads, kv_heads, sizes)
    run = meshes.run(mesh, step, arrays, specs)
    assert run.counts == {}
    check(run.result, *arrays)
    assert_sharded(run.result, mesh, specs[0])


@pytest.mark.parametrize("format", ["fp8_128x128", pytest.param("mxfp4", marks=pytest.mark.slow)])
def test_tokens_that_are_sharded_are_gathered(rng, mesh, format):
    arrays, specs = operands(rng, format, 8, 4, {})
    specs = (specs[0], P("data", "model"), P("data", "model"), *specs[3:6], P("data"))
    run = meshes.run(mesh, step, arrays, specs)
    check(run.result, *arrays)


@pytest.mark.parametrize(("format", "kv_heads", "sizes"), [(None, 4, {}), ("mxfp4", 1, LATENT), ("fp8_128x128", 1, {})])
def test_in_shard_map(rng, mesh, format, kv_heads, sizes):
    arrays, specs = operands(rng, format, 8, kv_heads, sizes)
    of_pool = jbs.partition_specs(arrays[0], specs[0])
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(of_pool, *specs[1:]), out_specs=(HEADS, of_pool))
    run = meshes.run(mesh, mapped, arrays, specs)
    assert run.counts == {}
    check(run.result, *arrays)
