"""Checks how the CPU's ISA is chosen. The contract tests run on every ISA too: see conftest.py."""

import functools
import itertools
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends import native
from support.oracles import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_the_environment_forces_an_isa():
    command = [sys.executable, "-c", "from jax_blockscale.backends import native; print(native.cpu_isa())"]
    environment = os.environ | {"JAX_BLOCKSCALE_CPU_LEVEL": "Portable"}
    assert subprocess.check_output(command, env=environment, text=True) == "portable\n"


def test_an_unknown_isa_is_refused():
    with pytest.raises(ValueError, match=f"'sse9' must be one that this CPU has: {', '.join(native.CPU_ISAS)}"):
        native.set_cpu_isa("sse9")


def test_explain_names_the_isa():
    (report,) = jbs.explain(
        jbs.matmul, jnp.ones((1, 64)), jbs.prepare(jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0))
    )
    assert (report.config["level"], report.config["prepared"]) == (native.cpu_isa(), True)


@pytest.mark.every_isa
@pytest.mark.parametrize("implementation", ["cpu"])
def test_a_gemv_keeps_every_bit(rng, implementation):
    """Values further apart take more digits, and at last floats. A diagonal picks each one out."""
    size = 256
    codes, scales = oracle.pack(3 * np.eye(size, dtype=np.uint8), 4), np.full((size, size // 32), 127, np.uint8)
    w = jbs.from_packed(codes, scales, "mxfp4").T
    matmul = functools.partial(jbs.matmul, implementation=implementation, out_dtype=jnp.float32)
    mantissas = np.concatenate([np.arange(128, 256), -np.arange(128, 256)]) / 128
    for exponent, spread in itertools.product((-60, 0, 63), (1, 9, 16, 24, 32, 38, 60)):
        x = rng.permutation(mantissas)[None] * 2.0 ** (exponent - rng.integers(0, spread, (1, size)))
        np.testing.assert_array_equal(matmul(x.astype(jnp.bfloat16), w), x @ oracle.values(w))
