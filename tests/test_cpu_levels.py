"""Choosing the CPU's level. The contract suite runs on every level too: see conftest.py."""

import os
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import native

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_the_environment_forces_a_level():
    def run(level):
        command = [sys.executable, "-c", "from jax_blockscale.backends import native; print(native.cpu_level())"]
        environment = os.environ | {"JAX_BLOCKSCALE_CPU_LEVEL": level}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    assert run("Portable").stdout == "portable\n"
    assert f"'sse9' must be one that this CPU has: {', '.join(native.CPU_LEVELS)}" in run("sse9").stderr


def test_explain_names_the_level():
    (report,) = jbs.explain(
        jbs.matmul, jnp.ones((1, 64)), jbs.prepare(jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0))
    )
    assert (report.config["level"], report.config["prepared"]) == (native.cpu_level(), True)
