"""Checks that the same inputs give the same bits, whatever else is going on."""

import concurrent.futures
import contextlib
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.gpu import launch
from support.gpu import kernel_families
from support.gpu.busy_gpu import busy_gpu
from support.gpu.kernel_families import FAMILIES

REPEATS, THREADS = 1000, 4


def cases():
    for backend, families in FAMILIES.items():
        for name in families:
            on_cpu = () if name == "one_row" else pytest.mark.thorough
            yield pytest.param(backend, name, marks=on_cpu if backend == "cpu" else kernel_families.MARKS[backend])


@jax.jit
def count_differences(count, results, expected):
    def bits(x):
        return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")

    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    return count + sum(jnp.any(bits(a) != bits(b)) for a, b in pairs)


@pytest.mark.parametrize(("backend", "name"), list(cases()))
def test_repeats_give_the_same_bits(backend, name):
    """Two inputs alternate, so that what the last call left in memory is never right."""
    with kernel_families.running(backend):
        program, inputs = kernel_families.compiled(backend, name, inputs=2)
    firsts = [program(*arguments) for arguments in inputs]
    assert count_differences(np.int32(0), *firsts) > 0

    def differences(calls):
        count = np.int32(0)
        for call in calls:
            count = count_differences(count, program(*inputs[call % 2]), firsts[call % 2])
        return int(count)

    assert differences(range(REPEATS)) == 0
    per_thread = np.array_split(np.arange(REPEATS), THREADS)
    with contextlib.nullcontext() if backend == "cpu" else busy_gpu(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(differences, per_thread)) == [0] * THREADS


@pytest.mark.nvrtc
@pytest.mark.thorough
def test_the_families_have_every_nvidia_kernel(monkeypatch):
    launched, attributes = set(), launch._attributes
    monkeypatch.setattr(compiler, "cubin", lambda *_: b"")
    monkeypatch.setattr(launch, "_attributes", lambda kernel, *a: launched.add(kernel.name) or attributes(kernel, *a))
    for backend in FAMILIES.keys() - {"cpu"}:
        for make in FAMILIES[backend].values():
            function, arguments = make(np.random.default_rng(0), backend)
            jbs.explain(function, *arguments, target=backend)

    backends = pathlib.Path(launch.__file__).parents[1]
    plans = "".join(path.read_text() for folder in ("gpu", "cuda") for path in (backends / folder).rglob("*.py"))
    assert set(re.findall(r'"(jbs_\w+)"', plans)) | {"jbs_quantize", "jbs_dequantize"} <= launched
    matmuls = {re.match(r"jbs_(matmul|\w+_dot)_[^_]+|", name)[0] for name in launched}
    for operation in ("matmul", "ragged_dot"):
        assert {f"jbs_{operation}_{kind}" for kind in ("bf16", "fp8", "sm80", "sm100", "sm120")} <= matmuls
    assert {"jbs_segmented_dot_fp8", "jbs_segmented_dot_sm80"} <= matmuls
