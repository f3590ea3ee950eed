"""The Hopper kernels, as far as they can be checked without a GPU."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sm90_variants

import jax_blockscale as jbs
from jax_blockscale.array import tiling
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.sm90 import candidates, cost, epilogue, source
from jax_blockscale.backends.cuda.sm90.backend import NOMINAL_GPU
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import EpilogueProblem, MatmulOptions, MatmulProblem
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import Program

pytestmark = pytest.mark.nvrtc


def problem(format, m=16, n=4096, k=4096, *, batch=1, split_k=None):
    casting = EpilogueProblem(Program.cast(np.dtype(jnp.bfloat16)), (batch, m, n), batch_axes=(0,))
    return MatmulProblem(Format(format), k, False, None, casting, MatmulOptions(split_k))


def source_of(problem, config):
    return source.matmul_source(problem, epilogue.plan(problem, config, NOMINAL_GPU.shared_bytes))[0]


def array(dtype, *shape):
    return dtype and jax.ShapeDtypeStruct(shape, dtype)


def weight(format, n=4096):
    return jax.eval_shape(lambda: jbs.prepare(jbs.quantize(jnp.zeros((4096, n)), format, axis=0)))


@pytest.fixture
def faults(monkeypatch):
    """Compiles a function's one kernel, and returns what ptxas complains of."""

    def compile(function, *arguments):
        logs = []
        monkeypatch.setattr(compiler, "cubin", lambda *a: logs.append(compiler.build(*a).log) or b"")
        jbs.explain(function, *arguments, target="sm90")
        (log,) = logs
        assert "bytes spill stores" in log
        return re.findall(r".*(?:serialized|warning|C75\d\d| [1-9]\d* bytes (?:spill|stack)).*", log)

    return compile


@pytest.mark.parametrize("shape", candidates.SHAPES, ids=sm90_variants.name)
@pytest.mark.parametrize("format", source.DECODERS)
def test_no_spills_and_no_serialised_mmas(faults, format, shape):
    # Writers and biases change the pressure on registers, so the schedules take them in turn.
    kinds = itertools.cycle(
        [(4096, jnp.float32, jnp.bfloat16), (4097, jnp.bfloat16, jnp.float32), (4096, None, jnp.float16)]
    )
    for config, (n, bias, out) in zip(sm90_variants.schedules(format, shape), kinds, strict=False):
        n, out = (4096, jnp.bfloat16) if config.staged_store else (n, out)
        kernel = functools.partial(sm90_variants.forced, config, out_dtype=out)
        assert not faults(kernel, array(jnp.bfloat16, 16, 4096), weight(format, n), array(bias, n)), config


@pytest.mark.parametrize("shape", candidates.SHAPES, ids=sm90_variants.name)
def test_no_spills_with_the_common_epilogues(faults, shape):
    format = list(source.DECODERS)[candidates.SHAPES.index(shape) % 2]
    x, w, schedules = array(jnp.bfloat16, 16, 4096), weight(format), sm90_variants.schedules(format, shape)
    for config in (schedules[0], schedules[-1]):
        gelu = functools.partial(sm90_variants.gelu_and_residual, config)
        assert not faults(gelu, x, w, array(jnp.bfloat16, 4096), x), config
        assert not faults(functools.partial(sm90_variants.swiglu, config, out_format="mxfp8"), x, w), config


def test_that_check_can_fail(faults):
    too_wide = dataclasses.replace(candidates.SHAPES[-1], tokens=208)
    assert faults(functools.partial(sm90_variants.forced, too_wide), array(jnp.bfloat16, 16, 4096), weight("nvfp4"))


def test_the_source_refuses_a_wrong_plan():
    text = source_of(problem("mxfp4"), candidates.SHAPES[0]).replace(".stages = 2", ".stages = 3")
    with pytest.raises(RuntimeError, match=r"sizeof\(Kernel::Shared\)"):
        compiler.build(text, "sm_90a")


def test_sizes_stay_out_of_the_source():
    first, second = problem("mxfp4", 3, 128, 64), problem("mxfp4", 7, 8192, 4096, batch=5)
    assert source_of(first, candidates.SHAPES[0]) == source_of(second, candidates.SHAPES[0])


@pytest.mark.parametrize("split_k", [None, *range(1, MAX_SPLIT_K + 1)])
def test_every_size_has_a_kernel_that_fits(rng, split_k):
    for m, n, k in (2 ** rng.uniform(0, 17, (40, 3))).astype(int).tolist():
        config = cost.choose(problem("nvfp4", m, n, k, split_k=split_k), NOMINAL_GPU)
        assert config.shared_bytes(tiling.tile_bytes(SPECS[Format.NVFP4])) <= NOMINAL_GPU.shared_bytes
        assert split_k in (None, config.split_k)


def test_a_batch_past_the_grid_limit_is_persistent():
    assert cost.choose(problem("mxfp4", 1, 64, 64, batch=70_000), NOMINAL_GPU).persistent
    with pytest.raises(ValueError, match="split_k=2"):
        cost.choose(problem("mxfp4", 1, 64, 64, batch=70_000, split_k=2), NOMINAL_GPU)
