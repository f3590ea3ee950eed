"""Describes where a tensor's bytes lie in a file, and reads them."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAX_RANK = 32
_MAX_EMPTY_EXTENT = 2**48  # a file's size does not bound an empty tensor's other axes, whose strides must not overflow


class File(NamedTuple):
    """A `File` identifies a file at one moment. It compares unequal once the file has been replaced or written to."""

    path: Path
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> File:
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)


def changed(path: Path) -> OSError:
    return OSError(f"{path} changed while its checkpoint was being read; read it again once it has been saved")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A `Stored` is one tensor in a file. Transposing or reshaping it reads nothing."""

    name: str
    file: File  # the file as it was when its header was read
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    is_transposed: bool = False  # the file has the last two axes of `shape` the other way round

    def __post_init__(self) -> None:
        if len(self.shape) > _MAX_RANK:
            raise ValueError(f"{self.name} has {len(self.shape)} axes; up to {_MAX_RANK} are read")
        if 0 in self.shape and math.prod(filter(None, self.shape)) > _MAX_EMPTY_EXTENT:
            raise ValueError(f"{self.name} is empty, but its other axes are too long: {self.shape}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def may_be_codes(self) -> bool:
        """Says whether the tensor may hold quantized elements: a byte each or less, or several packed in an integer."""
        is_packed = self.dtype.kind in "iu" and "weight" in self.name.rpartition(".")[2]
        return self.dtype != np.bool_ and (self.dtype.itemsize == 1 or is_packed)

    def transposed(self) -> Stored:
        return dataclasses.replace(self, shape=swap_last_two(self.shape), is_transposed=not self.is_transposed)

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        assert math.prod(shape) == self.size
        return dataclasses.replace(self, shape=shape)

    def with_last_two_merged(self) -> Stored:
        return self.reshaped((*self.shape[:-2], math.prod(self.shape[-2:])))

    def read(self) -> np.ndarray:
        """Copies the tensor into memory. With a memory map, a CPU array would alias the file and stay tied to it."""
        with self.file.path.open("rb") as opened:
            flat = np.fromfile(opened, np.uint8, self.nbytes, offset=self.offset)
            if File.of(self.file.path, os.fstat(opened.fileno())) != self.file:
                raise changed(self.file.path)
        if self.is_transposed:
            return flat.view(self.dtype).reshape(swap_last_two(self.shape)).mT
        return flat.view(self.dtype).reshape(self.shape)


def swap_last_two(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def by_name(tensors: Iterable[Stored]) -> dict[str, Stored]:
    named: dict[str, Stored] = {}
    for tensor in tensors:
        if (first := named.setdefault(tensor.name, tensor)) is not tensor:
            places = f"in {first.file.path.name} and in {tensor.file.path.name}"
            raise ValueError(f"{tensor.name} is stored twice, {places}")
    return named


def take(rest: dict[str, Stored], name: str) -> Stored:
    """Removes a tensor from those that no entry has yet claimed, and returns it."""
    if name not in rest:
        raise ValueError(f"{name} is missing")
    return rest.pop(name)


def check_adjacent(tensors: Iterable[Stored], start: int, alignment: int = 1) -> int:
    """Checks that the tensors lie end to end in their file, but for padding. Returns where the last one ends."""
    end = start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if (missing := tensor.offset + tensor.nbytes - tensor.file.size) > 0:
            raise ValueError(f"{tensor.name} ends {missing} bytes past the end of the file, which is truncated")
        if tensor.offset != end:
            fault = "overlaps" if tensor.offset < end else "leaves a gap after"
            raise ValueError(f"{tensor.name} {fault} what precedes it")
        end += tensor.nbytes + -tensor.nbytes % alignment
    return end
