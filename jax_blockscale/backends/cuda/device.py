"""What planning needs to know about the GPU."""

import dataclasses
import functools

import jax

_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may have

    def shared_bytes_among(self, blocks: int) -> int:
        """The most that each may have, if so many are to share an SM."""
        return (self.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES


@functools.cache
def local_gpu() -> Gpu | None:
    """This process's first CUDA device; its others are taken to be alike."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Gpu(device.device_kind, (major, minor), device.core_count, device.shared_memory_per_block_optin)
