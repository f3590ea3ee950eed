"""Programs still work outside their process: through `jax.export`, the persistent cache and `jax.distributed`."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support import meshes, paths
from support.operands import host_normal, random_weight
from support.oracles import oracle

WORKER = pathlib.Path(__file__).with_name("deployment_worker.py")


def start(*arguments, devices):
    # The worker imports `support`, and pytest's `pythonpath` does not reach other processes.
    path = os.pathsep.join(filter(None, [str(paths.TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": path}
    command = [sys.executable, WORKER, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def last_lines(*processes):
    try:
        streams = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), streams
    return [out.splitlines()[-1] for out, _ in streams]


def test_export_on_one_device(rng, implementation):
    def step(x, w, cache):
        y = jbs.matmul(x, w, epilogue=jnp.tanh, implementation=implementation).reshape(1, 3, 1, 32)
        cache = cache.append(y, y, implementation=implementation)
        return cache.attend(y, implementation=implementation), cache

    w = jbs.prepare(random_weight(rng, "mxfp4", 70, 32))
    arrays = (jnp.asarray(rng.standard_normal((3, 70)) / 16, jnp.bfloat16), w, jbs.KVCache.create(1, 4, 1, 32, "mxfp8"))
    platforms = ["cpu"] if implementation == "cpu" else None
    exported = jax.export.export(jax.jit(step), platforms=platforms, disabled_checks=jbs.export_checks())(*arrays)
    meshes.assert_as_on_one_device(jax.export.deserialize(exported.serialize()).call(*arrays), step, arrays, 0)


@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_export_on_a_mesh(rng, on_cpu, kind):
    x, w = host_normal(rng, 8, 256), random_weight(rng, "mxfp4", 256, 8)
    mesh = meshes.make("auto" if kind == "manual" else kind)
    specs, function = (P("data", "model"), P("model")), jbs.matmul
    if kind == "manual":
        in_specs = (specs[0], jbs.partition_specs(w, specs[1]))
        function = jax.shard_map(
            lambda x, w: jax.lax.psum(x @ w, "model"), mesh=mesh, in_specs=in_specs, out_specs=P("data")
        )
    placed = meshes.put(mesh, (x, w), specs)
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        exported = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=jbs.export_checks())(*placed)
        result = jax.export.deserialize(exported.serialize()).call(*placed)
    oracle.assert_product(result, x, w, is_tight=False)


@pytest.mark.slow
def test_a_second_process_finds_every_program_in_the_cache(tmp_path):
    def entries():
        return sorted(path.name.split("-")[0] for path in tmp_path.glob("jit_on_*-cache"))

    for hits in (0, 3):
        assert last_lines(start("cache", tmp_path, devices=4)) == [f"{hits} hits"]
        assert entries() == ["jit_on_explicit_axes", "jit_on_manual_axes", "jit_on_one_device"]


@pytest.mark.slow
def test_two_processes_share_a_matmul():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start("distributed", address, index, devices=2) for index in range(2)]
    assert last_lines(*processes) == ["3 ways agree on 4 devices"] * 2


def test_a_program_with_no_mesh_names_none():
    """Constraints on a kernel's operands could keep XLA from reading a stacked weight in place."""
    x = jnp.ones((1, 8, 1, 64), jnp.bfloat16)
    w = jbs.quantize(jnp.ones((64, 64)), "mxfp4", axis=0)
    assert "sdy." not in jax.jit(lambda x, w: jbs.dot_product_attention(x @ w, x, x)).lower(x, w).as_text()
