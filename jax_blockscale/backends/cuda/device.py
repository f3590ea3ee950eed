"""What planning needs to know about the GPU."""

import dataclasses
import functools

import jax


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


@functools.cache
def local_gpu() -> Gpu | None:
    """This process's first CUDA device; its others are taken to be alike."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Gpu(device.device_kind, (major, minor), device.core_count, device.shared_memory_per_block_optin)
