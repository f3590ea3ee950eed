"""This module describes the GPU that kernels are planned for."""

import dataclasses
import functools

import jax

_RESERVED_BYTES = 1024  # the shared memory that the driver takes for each CTA


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A `Gpu` holds what planning needs to know about a card."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one CTA may have

    def shared_bytes_among(self, blocks: int) -> int:
        """Returns the most shared memory that each CTA may have, if `blocks` of them are to share an SM."""
        return (self.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES

    def clusters_at_once(self, size: int) -> int:
        """Returns how many clusters of `size` CTAs run at one time, with a CTA on each SM.

        A cluster lies within one GPC. GPCs hold up to 18 SMs, in pairs, and differ from card to card.
        """
        if size <= 2:
            return self.multiprocessors // size
        return max(1, self.multiprocessors // 18) * (16 // size)


@functools.cache
def local_gpu() -> Gpu | None:
    """Returns this process's first CUDA device, or None if it has none. Its others are taken to be alike."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Gpu(device.device_kind, (major, minor), device.core_count, device.shared_memory_per_block_optin)
