"""Reads the header of a GGUF file, which holds counts, metadata, a table of tensors, and then the tensors' bytes.

The gguf package's reader is not used. It trusts every count in a header, so that one damaged bit can make it loop
without end. It also makes an array of each string in a vocabulary, which takes seconds. The tensors' types and sizes
still come from that package.
"""

import io
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.safetensors_file import DTYPES
from jax_blockscale.checkpoints.files.stored import File, Stored, check_adjacent
from jax_blockscale.extras import require

_PLAIN = {name: DTYPES[name] for name in ("BF16", "F16", "F32", "F64", "I8", "I16", "I32", "I64")}
# The `struct` code of each type of scalar, by its number in the file.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_NAME_BYTES, _MAX_RANK = 2**16 - 1, 4  # the format's own limits


def read_header(path: Path, file_count: int) -> list[tuple[Stored, Any]]:
    """Lists each tensor with its `GGMLQuantizationType`, or None if it is plain. A quantized one is rows of bytes."""
    gguf = require("gguf", "reading a GGUF file")
    with about(path), path.open("rb") as opened:
        file = File.of(path, os.fstat(opened.fileno()))
        with about("its header"):
            metadata, table = _Cursor(opened, file.size).header()
        if not isinstance(parts := metadata.get("split.count", 1), int) or parts > file_count:
            raise ValueError(f"it is one of {parts} parts; give the folder that holds them all")
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its general.alignment, {alignment}, is not a positive integer")
        start, listed = opened.tell() + -opened.tell() % alignment, []
        for name, shape, number, offset in table:
            with about(name):
                kind = gguf.GGMLQuantizationType(number)
                if kind.name not in _PLAIN:
                    shape = gguf.quant_shape_to_byte_shape(shape or (1,), kind)
            tensor = Stored(name, file, start + offset, _PLAIN.get(kind.name, DTYPES["U8"]), shape)
            listed.append((tensor, None if kind.name in _PLAIN else kind))
        if (end := check_adjacent([tensor for tensor, _ in listed], start, alignment)) < file.size:
            raise ValueError(f"{file.size - end} bytes follow the last tensor")
    return listed


class _Cursor:
    """A `_Cursor` reads a header front to back, and never past the end of its file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._left = file, size

    def header(self) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
        """Returns the scalar metadata, and each tensor's name, shape, type and offset."""
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is not that of a little-endian GGUF file of version 2 or 3")
        self._expect(tensor_count + key_count)
        metadata = {self._name(): self._value(*self._unpack("I")) for _ in range(key_count)}
        return metadata, [(self._name(), self._shape(), *self._unpack("IQ")) for _ in range(tensor_count)]

    def _name(self) -> str:
        (length,) = self._unpack("Q")
        if not 0 < length <= _MAX_NAME_BYTES:
            raise ValueError(f"it has a name of {length} bytes")
        return self._unpack(f"{length}s")[0].decode()

    def _shape(self) -> tuple[int, ...]:
        (rank,) = self._unpack("I")
        if rank > _MAX_RANK:
            raise ValueError(f"it has a tensor of {rank} axes")
        return self._unpack(f"{rank}Q")[::-1]

    def _value(self, kind: int) -> Any:
        """Returns a scalar. Strings and arrays are skipped."""
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        if kind == _STRING:
            return self._skip(*self._unpack("Q"))
        if kind != _ARRAY:
            raise ValueError(f"it has a value of the unknown type {kind}")
        inner, count = self._unpack("IQ")
        if inner in _SCALARS:
            return self._skip(count * struct.calcsize(f"<{_SCALARS[inner]}"))
        self._expect(count)
        for _ in range(count):
            self._value(inner)
        return None

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        nbytes = struct.calcsize(f"<{codes}")
        self._expect(nbytes)
        self._left -= nbytes
        return struct.unpack(f"<{codes}", self._file.read(nbytes))

    def _skip(self, nbytes: int) -> None:
        self._expect(nbytes)
        self._left -= nbytes
        self._file.seek(nbytes, io.SEEK_CUR)

    def _expect(self, nbytes: int) -> None:
        if nbytes > self._left:
            raise ValueError(f"it ends {nbytes - self._left} bytes past the end of the file, which is truncated")
