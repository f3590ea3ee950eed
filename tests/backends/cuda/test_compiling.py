"""Checks that NVRTC compiles a kernel once, across processes, and again when anything that it depends on changes."""

import os
import subprocess
import sys

import pytest

from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.gpu import cache

pytestmark = pytest.mark.nvrtc

SOURCE = 'extern "C" __global__ void nothing() {}'
EXPLAIN = """
import sys, jax, jax.numpy as jnp, jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
if sys.argv[1] == "cached":
    compiler.build = None
w = jax.eval_shape(lambda: jbs.prepare(jbs.quantize(jnp.ones((4096, 4096)), "mxfp4", axis=0), target="sm90"))
jbs.explain(jbs.matmul, jax.ShapeDtypeStruct((int(sys.argv[2]), 4096), jnp.bfloat16), w, target="sm90")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_BLOCKSCALE_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def cubin(architecture="sm_90a"):
    compiler.cubin.cache_clear()
    return compiler.cubin(SOURCE, architecture)


def test_a_second_process_compiles_nothing(folder):
    for arguments in (["fresh", "5"], ["cached", "7"]):
        subprocess.run(
            [sys.executable, "-c", EXPLAIN, *arguments], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
        )
    assert len(list(folder.iterdir())) == 1


def test_the_key_covers_headers_and_architecture(folder, monkeypatch):
    cubin(), cubin("sm_80")
    headers = compiler._headers() | {b"extra.cuh": b"// changed"}
    monkeypatch.setattr(compiler, "_headers", lambda: headers)
    cubin()
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"\x55"])
def test_a_damaged_entry_is_replaced(folder, damage):
    expected = cubin()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cubin() == expected
    assert cache.read(entry.name) == expected


def test_an_unwritable_cache_only_warns(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="JAX_BLOCKSCALE_CACHE_DIR"):
        assert cubin().startswith(b"\x7fELF")


@pytest.mark.slow
def test_compiling_after_something_else_has_loaded_nvrtc():
    """JAX's CUDA plugin loads it first, from a wheel."""
    program = f"""
import ctypes, nvidia.cu13
ctypes.CDLL(nvidia.cu13.__path__[0] + "/lib/libnvrtc.so.13")
from jax_blockscale.backends.cuda import compiler
print(len(compiler.build({SOURCE!r}, "sm_90a").cubin))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "cpu"})) > 0


@pytest.mark.slow
def test_jaxs_compilation_cache_hits_across_processes(tmp_path):
    program = """
import jax, jax.numpy as jnp, jax_blockscale as jbs
w = jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
def layer(x, w):
    return jbs.matmul(x, w)
assert (jax.jit(layer)(jnp.ones((2, 64), jnp.bfloat16), w) == 64).all()
"""
    options = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | options)
    assert len(list(tmp_path.glob("jit_layer*-cache"))) == 1
