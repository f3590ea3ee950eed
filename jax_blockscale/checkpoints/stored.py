"""Where a tensor's bytes lie in a file."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_MOST_AXES = 32
_LARGEST_EMPTY = 2**48  # a file's size does not bound an empty tensor's other axes, whose strides must not overflow


@dataclasses.dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    is_transposed: bool = False  # the file has the last two axes of `shape` the other way round

    def __post_init__(self) -> None:
        if len(self.shape) > _MOST_AXES:
            raise ValueError(f"{self.name} has {len(self.shape)} axes; up to {_MOST_AXES} are read")
        if 0 in self.shape and math.prod(filter(None, self.shape)) > _LARGEST_EMPTY:
            raise ValueError(f"{self.name} is empty, but its other axes are too long: {self.shape}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def transposed(self) -> Stored:
        return dataclasses.replace(self, shape=swap_last_two(self.shape), is_transposed=not self.is_transposed)

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        assert math.prod(shape) == self.size
        return dataclasses.replace(self, shape=shape)

    def with_last_two_merged(self) -> Stored:
        return self.reshaped((*self.shape[:-2], math.prod(self.shape[-2:])))

    def read(self) -> np.ndarray:
        """Not a memory map, which a CPU array would alias and so keep resident and tied to the file."""
        flat = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if flat.size != self.nbytes:
            raise ValueError(f"{self.path} was cut short inside {self.name} while it was being read")
        if self.is_transposed:
            return flat.view(self.dtype).reshape(swap_last_two(self.shape)).mT
        return flat.view(self.dtype).reshape(self.shape)


def swap_last_two(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def by_name(tensors: Iterable[Stored]) -> dict[str, Stored]:
    named: dict[str, Stored] = {}
    for tensor in tensors:
        if (first := named.setdefault(tensor.name, tensor)) is not tensor:
            raise ValueError(f"{tensor.name} is stored twice, in {first.path.name} and in {tensor.path.name}")
    return named


def check_adjacent(tensors: Iterable[Stored], start: int, alignment: int = 1) -> int:
    """That each begins where another ends, but for padding. Gives the end of the last."""
    end = start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            fault = "overlaps" if tensor.offset < end else "leaves a gap after"
            raise ValueError(f"{tensor.name} {fault} what precedes it")
        end += tensor.nbytes + -tensor.nbytes % alignment
    return end
