"""This module lists the back ends, and chooses the one that runs."""

import functools
import warnings

import jax

from jax_blockscale.backends.cpu.backend import Cpu
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.backends.cuda.sm100.backend import Sm100
from jax_blockscale.backends.cuda.sm120.backend import Sm120
from jax_blockscale.backends.interface import Backend
from jax_blockscale.backends.rocm.backend import Gfx950

REFERENCE = "reference"
# The back ends are in order of preference.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Cpu(), Sm90(), Sm100(), Sm120(), Sm80(), Gfx950())
}
NATIVE_PLATFORMS = ("cpu", "cuda", "rocm")  # platforms where falling back to the reference deserves a warning


def check_known(name: object, argument: str) -> None:
    if name not in (None, REFERENCE, *BACKENDS):
        raise ValueError(f"{argument}={name!r} must be None or one of {', '.join((REFERENCE, *BACKENDS))}")


def platform_of(target: str | None) -> str:
    """Returns the platform of the back end that `target` names, or else that of JAX's default device."""
    if target in BACKENDS:
        return BACKENDS[target].platform
    device = jax.config.jax_default_device
    platform = device if isinstance(device, str) else getattr(device, "platform", None) or jax.default_backend()
    if platform != "gpu":
        return platform
    return "rocm" if "rocm" in jax.devices("gpu")[0].client.platform_version else "cuda"


def choose(named: str | None, platform: str, target: str | None) -> tuple[Backend | None, str | None]:
    """Returns the back end that runs, or None for the reference, and the reason if that is a fallback.

    `named` is the caller's `implementation`, which raises an error if it cannot run. `target` names a back end whose
    hardware is assumed to be present.
    """
    if (named or target) == REFERENCE:
        return None, None
    if named is not None:
        backend = BACKENDS[named]
        if backend.platform != platform:
            raise ValueError(f"implementation={named!r} runs on {backend.platform}, but the platform is {platform}")
        if reason := backend.unavailable(assume_hardware=target == named):
            raise ValueError(f"implementation={named!r} cannot run here: {reason}")
        return backend, None
    if target is not None:
        return choose(target, platform, target)

    reasons = []
    for backend in BACKENDS.values():
        if backend.platform == platform and backend.is_verified:
            if not (reason := backend.unavailable(assume_hardware=False)):
                return backend, None
            reasons.append(reason)
    if reasons:
        return None, reasons[-1]  # the reason of the back end that needs the least
    return None, f"there are no {platform} kernels" if platform in NATIVE_PLATFORMS else None


@functools.cache
def warn_of_fallback(reason: str) -> None:
    """Warns that the reference is running, once for each reason."""
    warnings.warn(
        f"jax_blockscale is running its plain-JAX reference, which expands any quantized weight in memory: {reason}. "
        'Pass implementation="reference" to accept that.',
        RuntimeWarning,
        stacklevel=2,
    )
