"""The Hopper kernels, as far as they can be checked without a GPU."""

import dataclasses
import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest
import sm90_variants

from jax_blockscale.array import tiling
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm90 import candidates, cost, source
from jax_blockscale.backends.cuda.sm90.backend import NOMINAL_GPU
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import MatmulOptions, MatmulProblem
from jax_blockscale.formats import SPECS, Format

pytestmark = pytest.mark.nvrtc


def problem(format, m=16, n=4096, k=4096, *, batch=1, bias=None, out=jnp.bfloat16, split_k=None):
    options = MatmulOptions(np.dtype(out), split_k)
    return MatmulProblem(Format(format), batch, m, n, k, False, bias and np.dtype(bias), options)


def faults(log):
    return re.findall(r".*(?:serialized|warning|C75\d\d| [1-9]\d* bytes (?:spill|stack)).*", log)


@pytest.mark.parametrize("shape", candidates.SHAPES, ids=sm90_variants.name)
@pytest.mark.parametrize("format", source.DECODERS)
def test_no_spills_and_no_serialised_mmas(format, shape):
    # Writers and biases change the pressure on registers, so the schedules take them in turn.
    kinds = itertools.cycle(
        [(4096, jnp.float32, jnp.bfloat16), (4097, jnp.bfloat16, jnp.float32), (4096, None, jnp.float16)]
    )
    for config, (n, bias, out) in zip(sm90_variants.schedules(format, shape), kinds, strict=False):
        out = jnp.bfloat16 if config.staged_store else out
        log = compiler.build(source.matmul_source(problem(format, n=n, bias=bias, out=out), config), "sm_90a").log
        assert "0 bytes spill stores" in log
        assert not faults(log), config


def test_that_check_can_fail():
    too_wide = dataclasses.replace(candidates.SHAPES[-1], tokens=208)
    assert faults(compiler.build(source.matmul_source(problem("nvfp4"), too_wide), "sm_90a").log)


def test_the_source_refuses_a_wrong_plan():
    text = source.matmul_source(problem("mxfp4"), candidates.SHAPES[0]).replace(".stages = 2", ".stages = 3")
    with pytest.raises(RuntimeError, match=r"sizeof\(Kernel::Shared\)"):
        compiler.build(text, "sm_90a")


def test_sizes_stay_out_of_the_source():
    first, second = problem("mxfp4", 3, 128, 64), problem("mxfp4", 7, 8192, 4096, batch=5)
    assert source.matmul_source(first, candidates.SHAPES[0]) == source.matmul_source(second, candidates.SHAPES[0])


@pytest.mark.parametrize("split_k", [None, *range(1, MAX_SPLIT_K + 1)])
def test_every_size_has_a_kernel_that_fits(rng, split_k):
    for m, n, k in (2 ** rng.uniform(0, 17, (40, 3))).astype(int).tolist():
        config = cost.choose(problem("nvfp4", m, n, k, split_k=split_k), NOMINAL_GPU)
        assert config.shared_bytes(tiling.tile_bytes(SPECS[Format.NVFP4])) <= NOMINAL_GPU.shared_bytes
        assert split_k in (None, config.split_k)
        assert not config.staged_store or n % 8 == 0


def test_a_batch_past_the_grid_limit_is_persistent():
    assert cost.choose(problem("mxfp4", 1, 64, 64, batch=70_000), NOMINAL_GPU).persistent
    with pytest.raises(ValueError, match="split_k=2"):
        cost.choose(problem("mxfp4", 1, 64, 64, batch=70_000, split_k=2), NOMINAL_GPU)
