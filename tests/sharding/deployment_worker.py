"""This script is what test_deployment.py runs in other processes."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.operands import host_normal, random_weight
from support.oracles import oracle


def seeded_operands():
    """Returns the same x and w in every process, on the host."""
    rng = np.random.default_rng(0)
    w = random_weight(rng, "mxfp4", 384, 8)
    return host_normal(rng, 8, 384), jax.device_get(w)


def sharded_along_k(axis_type):
    mesh, (x, w) = jax.sharding.Mesh(jax.devices(), "k", axis_types=(axis_type,)), seeded_operands()
    w = jbs.prepare(jbs.device_put(w, NamedSharding(mesh, P("k"))))
    return mesh, jax.device_put(x, NamedSharding(mesh, P(None, "k"))), w


# These two differ only in name, by which the test finds their entries in the compilation cache.
def on_one_device(x, w):
    return x @ w


def on_explicit_axes(x, w):
    return x @ w


def manual():
    mesh, x, w = sharded_along_k(AxisType.Auto)

    def on_manual_axes(x, w):
        return jbs.matmul_reduce_scatter(x, w, "k")

    specs = (P(None, "k"), jbs.partition_specs(w, P("k")))
    return jax.jit(jax.shard_map(on_manual_axes, mesh=mesh, in_specs=specs, out_specs=P("k"))), x, w


def cache(folder):
    calls = [
        (jax.jit(on_one_device), *seeded_operands()),
        (jax.jit(on_explicit_axes), *sharded_along_k(AxisType.Explicit)[1:]),
        manual(),
    ]
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    results = [function(*arrays) for function, *arrays in calls]
    hits = events.count("/jax/compilation_cache/cache_hits")
    for result in results:
        oracle.assert_product(result, *seeded_operands(), is_tight=False)
    print(hits, "hits")


def distributed(address, index):
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    function, *arrays = manual()
    results = [
        function(*arrays),
        *(jbs.matmul(*sharded_along_k(type)[1:]) for type in (AxisType.Auto, AxisType.Explicit)),
    ]
    x, w = seeded_operands()
    for shard in (shard for result in results for shard in result.addressable_shards):
        oracle.assert_product(np.asarray(shard.data), x[shard.index[0]], w, is_tight=False)
    print(len(results), "ways agree on", jax.device_count(), "devices")


if __name__ == "__main__":
    jax.config.update("jax_numpy_rank_promotion", "raise")
    {"cache": cache, "distributed": distributed}[sys.argv[1]](*sys.argv[2:])
