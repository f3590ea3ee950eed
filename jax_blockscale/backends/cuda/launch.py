"""The Python side of the generic launcher in cc/launcher.

A kernel's parameters are its tensor maps by value, a pointer for each operand and for the result, and
one struct of int32 scalars.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence

import jax
import numpy as np

from jax_blockscale.backends import native

_MAX_RANK = 5


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A view of one buffer for the copy engine, with the 128-byte swizzle. Axes are innermost first."""

    buffer: int  # counting the operands and then the result
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    box: tuple[int, ...]

    def encode(self) -> list[int]:
        """As `TensorMapPlan` in launcher.cc."""
        unused = [0] * (_MAX_RANK - len(self.sizes))
        strides = [stride * self.element_bytes for stride in self.strides]
        fields = (*self.sizes, *unused, *strides, *unused, *self.box, *unused)
        return [self.buffer, self.element_bytes, len(self.sizes), *fields]


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    cubin: bytes
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    operand_bytes: Sequence[int]  # what the kernel will assume; the launcher refuses anything else
    result: jax.ShapeDtypeStruct
    tensor_maps: Sequence[TensorMap]
    scalars: Sequence[int]

    def __call__(self, *operands: jax.Array) -> jax.Array:
        result_bytes = math.prod(self.result.shape) * self.result.dtype.itemsize
        return jax.ffi.ffi_call(native.CUDA_LAUNCH, self.result)(
            *operands,
            name=self.name,
            cubin=self.cubin,
            digest=hashlib.sha256(self.cubin).hexdigest(),
            threads=np.int64(self.threads),
            shared_bytes=np.int64(self.shared_bytes),
            grid=np.array(self.grid, np.int64),
            buffer_bytes=np.array([*self.operand_bytes, result_bytes], np.int64),
            tensor_maps=np.array([word for view in self.tensor_maps for word in view.encode()], np.int64),
            scalars=np.array(self.scalars, np.int32),
        )
