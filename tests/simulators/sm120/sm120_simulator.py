"""Runs `sm120` on a GPU that lacks its block-scaled MMA. This folder's headers take the place of its own."""

import functools

import jax

from jax_blockscale.backends import registry
from jax_blockscale.backends.cuda import compiler
from support.gpu import header_edits
from support.paths import SIMULATORS

_FLAG = "JBS_SIMULATED"


def with_simulators(headers):
    """Returns `headers` with the simulator's added. Only source that has been through `simulated` sees those."""
    simulators = {
        path.relative_to(SIMULATORS).as_posix().encode(): path.read_bytes() for path in SIMULATORS.glob("sm120/*.cuh")
    }
    either = b"#ifdef %s\n%s\n#else\n%s\n#endif\n"
    return headers | {
        path: either % (_FLAG.encode(), text, headers.get(path, b"")) for path, text in simulators.items()
    }


def simulated(source):
    return f"#define {_FLAG}\n{source}"


def simulate(monkeypatch, architecture):
    """Makes `sm120` compile the simulator for `architecture`. The plans stay those of the back end's own card."""
    backend, cubin, headers = registry.BACKENDS["sm120"], compiler.cubin, with_simulators(compiler._headers())

    def for_real_gpu(source, wanted):
        return cubin(simulated(source), architecture) if wanted == backend.architecture else cubin(source, wanted)

    for_real_gpu.cache_clear = cubin.cache_clear
    monkeypatch.setattr(compiler, "cubin", for_real_gpu)
    monkeypatch.setattr(compiler, "_headers", lambda: headers)
    monkeypatch.setattr(backend, "unavailable", functools.partial(_present, backend), raising=False)


def _present(backend, assume_hardware):
    return type(backend).unavailable(backend, assume_hardware=True)


def with_fault(monkeypatch, edit, function):
    """Returns what `function` gives when a header has that `Edit`."""
    headers = header_edits.edited_for_nvrtc([edit])
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_headers", lambda: headers)
        try:
            _forget_kernels()
            return jax.block_until_ready(function())
        finally:
            _forget_kernels()


def _forget_kernels():
    compiler.cubin.cache_clear()
    jax.clear_caches()
