"""Reads and writes safetensors files, which hold a length, a JSON header, and then the tensors' bytes with no gaps.

The safetensors package is not used. It cannot give FP8 tensors to NumPy, does not say which tensor a truncated file
cuts, and writes only what is all in memory at once.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import ml_dtypes
import numpy as np

from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.stored import File, Stored, check_adjacent

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "UI" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
METADATA = "__metadata__"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Header(NamedTuple):
    tensors: list[Stored]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    with about(path), path.open("rb") as opened:
        file = File.of(path, os.fstat(opened.fileno()))
        fields, start = _parse(opened, file.size), opened.tell()
        metadata = fields.pop(METADATA, None) or {}
        if not isinstance(metadata, dict):
            raise ValueError(f"{METADATA} is not a JSON object")
        tensors = [_locate(name, field, file, start) for name, field in fields.items()]
        tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
        if (end := check_adjacent(tensors, start)) != file.size:
            raise ValueError(f"{file.size - end} bytes follow the last tensor")
    return Header(tensors, metadata)


def copy_header(file: BinaryIO, path: Path) -> None:
    """Copies a file's header into a file of the same size, whose tensors are a hole that takes no space."""
    prefix = file.read(_LENGTH_BYTES)
    path.write_bytes(prefix + file.read(min(int.from_bytes(prefix, "little"), _MAX_HEADER_BYTES)))
    os.truncate(path, file.seek(0, os.SEEK_END))


def _parse(file: BinaryIO, size: int) -> dict[str, Any]:
    prefix = file.read(_LENGTH_BYTES)
    if prefix == b"version ":
        raise ValueError("this is a Git LFS pointer, not the weights; fetch them with git lfs pull")
    length = int.from_bytes(prefix, "little")
    if length > min(size - _LENGTH_BYTES, _MAX_HEADER_BYTES):
        raise ValueError(f"its header claims {length} bytes, of a file of {size}: it is truncated, or not safetensors")
    with about("its header is damaged"):
        fields = json.loads(file.read(length), object_pairs_hook=_without_repeats)
    if not isinstance(fields, dict):
        raise ValueError("its header is not a JSON object")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name} is listed twice")
        fields[name] = value
    return fields


def _locate(name: str, field: Any, file: File, start: int) -> Stored:
    match field:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if dtype not in DTYPES:
                raise ValueError(f"{name} has the unsupported dtype {dtype}")
            tensor = Stored(name, file, start + begin, DTYPES[dtype], tuple(shape))
            if tensor.nbytes != end - begin:
                raise ValueError(f"{name} is {dtype} {shape}, which takes {tensor.nbytes} bytes, but has {end - begin}")
            return tensor
    raise ValueError(f"{name} needs a dtype, a shape and two offsets, but the header has {field}")


class Writer:
    """A `Writer` takes tensors in any order, and writes the header last.

    `metadata` may change by then, but not grow.
    """

    def __init__(self, file: BinaryIO, types: Mapping[str, jax.ShapeDtypeStruct], metadata: dict[str, str]) -> None:
        self._file, end = file, 0
        self._fields: dict[str, Any] = {}
        # The widest dtypes go first, so that each tensor is aligned for readers that map the file.
        for name, type in sorted(types.items(), key=lambda item: -item[1].dtype.itemsize):
            begin, end = end, end + math.prod(type.shape) * type.dtype.itemsize
            self._fields[name] = {"dtype": DTYPE_NAMES[type.dtype], "shape": type.shape, "data_offsets": (begin, end)}
        length = len(self._header(metadata))
        self._length = length + -length % 8

    def write(self, name: str, array: np.ndarray) -> None:
        begin, end = self._fields[name]["data_offsets"]
        assert array.nbytes == end - begin
        self._file.seek(_LENGTH_BYTES + self._length + begin)
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def finish(self, metadata: dict[str, str]) -> None:
        header = self._header(metadata).ljust(self._length)
        assert len(header) == self._length
        self._file.seek(0)
        self._file.write(self._length.to_bytes(_LENGTH_BYTES, "little") + header)

    def _header(self, metadata: dict[str, str]) -> bytes:
        return json.dumps({METADATA: metadata, **self._fields}, separators=(",", ":"), ensure_ascii=False).encode()
