"""Sets up JAX, the back ends and their simulators for every test, and skips the tests whose hardware is missing."""

import gc
import importlib.metadata
import inspect
import os
import pathlib
import sys

from support.marks import on

# Before JAX starts: several CPU devices for meshes, and a GPU that parallel workers can share.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if os.environ.get("JBS_TEST_QUICK_XLA"):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
    # The oldest XLA still has its earlier code generator, which compiles in under half the time.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    del os.environ["JBS_TEST_QUICK_XLA"]  # workers and subprocesses inherit the flags

import jax
import numpy as np
import pytest

from jax_blockscale.backends import native, registry
from jax_blockscale.backends.cuda import backend as cuda_backend
from jax_blockscale.backends.cuda.device import local_gpu
from simulators.gfx950 import gfx950_simulator
from simulators.host.backend import Host
from simulators.sm120 import sm120_simulator
from support import meshes
from support.gpu import amd_tools, cards
from support.marks import GPU_BACKENDS

jax.config.update("jax_numpy_rank_promotion", "raise")

collect_ignore = ["interop"]  # it needs PyTorch, which `make interop` installs
BACKEND_FIXTURES = ("implementation", "epilogue_backend", "generated_backend", "kernel_backend")


def pytest_addoption(parser):
    parser.addoption("--as-rtx-3090", action="store_true", help="run that card's plans and source on a newer GPU")
    parser.addoption("--backend", action="append", help="of tests that run on each back end, take only these cases")
    parser.addoption("--installed", action="store_true", help="refuse to test the package in the checkout")


def pytest_configure(config):
    if config.getoption("--installed") and pathlib.Path(native.__file__).is_relative_to(config.rootpath):
        raise pytest.UsageError(f"--installed, but the tests would import {native.__file__}")
    if config.getoption("--as-rtx-3090"):
        if local_gpu() is None:
            raise pytest.UsageError("--as-rtx-3090 needs a GPU")
        cards.pass_for_rtx_3090(local_gpu())


def pytest_runtest_setup(item):
    """Skips a test whose markers ask for hardware or tools that are missing."""
    if item.get_closest_marker("gpu"):
        gpu = cuda_backend.local_gpu()
        backend = registry.BACKENDS["sm90" if item.get_closest_marker("hopper") else "sm80"]
        if reason := "needs an NVIDIA GPU" if gpu is None else backend.gpu_unsupported_reason(gpu):
            pytest.skip(reason)
    if item.get_closest_marker("nvrtc") and sys.platform != "linux":
        pytest.skip("needs NVRTC, which the test extra installs on Linux only")
    if item.get_closest_marker("gfx950") and not amd_tools.PREFIX:
        pytest.skip("needs the compilers that `make gfx950` installs")


def backend_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return next((parameters[name] for name in BACKEND_FIXTURES if name in parameters), None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Applies `--backend`, and gives each back end's cases of a test the tier that its markers ask for."""
    if chosen := config.getoption("--backend"):
        config.hook.pytest_deselected(items=[item for item in items if backend_of(item) not in (None, *chosen)])
        items[:] = [item for item in items if backend_of(item) in (None, *chosen)]
    for item in items:
        backend = backend_of(item)
        if any(backend in marker.args for marker in item.iter_markers("slow_on")):
            item.add_marker(pytest.mark.slow)
        if backend == "gfx950" and not item.get_closest_marker("gfx950_sample"):
            item.add_marker(pytest.mark.thorough)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would also go through all that has been imported."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_pyfunc_call(pyfuncitem):
    """Runs such a test on the other ISAs first. In one process they share what it compiles."""
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    backends = (pyfuncitem.funcargs.get(name) for name in ("implementation", "kernel_backend"))
    if not (pyfuncitem.get_closest_marker("every_isa") and "cpu" in backends):
        return
    active = native.cpu_isa()
    for isa in set(native.CPU_ISAS) - {active}:
        native.set_cpu_isa(isa)
        try:
            pyfuncitem.obj(**arguments)
        except Exception as error:
            error.add_note(f"on the CPU ISA {isa}")
            raise
        finally:
            native.set_cpu_isa(active)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """One for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_BLOCKSCALE_CACHE_DIR", str(shared / "kernels"))
        yield


@pytest.fixture(autouse=True)
def simulate_sm120(request, monkeypatch):
    """Puts the simulator in place of the block-scaled MMA, for an `sm120` test on a card that lacks it."""
    if request.node.get_closest_marker("sm120"):
        gpu = local_gpu()
        if registry.BACKENDS["sm120"].gpu_unsupported_reason(gpu):
            sm120_simulator.simulate(monkeypatch, "sm_{}{}".format(*gpu.capability))


@pytest.fixture(autouse=True)
def simulate_gfx950(request, monkeypatch):
    if (marker := request.node.get_closest_marker("gfx950")) and marker.kwargs.get("simulated", True):
        gfx950_simulator.simulate(monkeypatch)
        request.getfixturevalue("on_cpu")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["reference", "cpu", *GPU_BACKENDS, on("gfx950")])
def implementation(request):
    """Each back end, with its device as the default."""
    with jax.default_device(jax.devices("cpu")[0] if request.param in ("cpu", "gfx950") else jax.devices()[0]):
        yield request.param


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["auto", "explicit"])
def mesh(request):
    return meshes.make(request.param)


def _as_default(name, monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, Host.name, Host())
    with jax.default_device(jax.devices("cpu")[0] if name in ("cpu", "host", "gfx950") else jax.devices()[0]):
        yield name


@pytest.fixture(params=["reference", "cpu", "host", *GPU_BACKENDS, on("gfx950")])
def epilogue_backend(request, monkeypatch):
    """As `implementation`, and the host build of the GPU's generated code."""
    yield from _as_default(request.param, monkeypatch)


@pytest.fixture(params=["host", *GPU_BACKENDS, on("gfx950")])
def generated_backend(request, monkeypatch):
    """The back ends that run generated C++."""
    yield from _as_default(request.param, monkeypatch)


@pytest.fixture
def kernel_backend(request, monkeypatch):
    """The back end that a test's parameters name."""
    yield from _as_default(request.param, monkeypatch)
