"""GGUF files, whose blocks hold their own scales."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_blockscale.checkpoints import entries
from jax_blockscale.checkpoints.entries import UINT8, Entry, TensorScale
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.extras import require
from jax_blockscale.checkpoints.stored import Stored, by_name, check_adjacent
from jax_blockscale.formats import E4M3_NAN, SPECS, Format

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_PLAIN = ("F16", "F32", "F64", "I8", "I16", "I32", "I64")
# The format, and how many of its blocks make one of GGUF's: their scales, then their elements.
_QUANTIZED = {"MXFP4": (Format.MXFP4, 1), "NVFP4": (Format.NVFP4, 4)}


def read_entries(paths: Sequence[Path]) -> dict[str, Entry]:
    listed = [pair for path in paths for pair in _list(path, len(paths))]
    rest = by_name(tensor for tensor, _ in listed)
    found = {tensor.name: _quantized(tensor, kind, rest) for tensor, kind in listed if kind in _QUANTIZED}
    return found | {name: entries.plain(tensor) for name, tensor in rest.items() if name not in found}


def _list(path: Path, files: int) -> list[tuple[Stored, str]]:
    reader = _open(path)
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian, which is not read here")
    if (split := reader.get_field("split.count")) and not (
        isinstance(parts := split.contents(), int) and parts <= files
    ):
        raise ValueError(f"{path} is one of {parts} parts; give the folder that holds them all")
    listed = []
    for tensor in reader.tensors:
        kind, dtype, shape = tensor.tensor_type.name, tensor.data.dtype, tensor.data.shape
        if kind == "BF16":
            dtype, shape = _BFLOAT16, (*shape[:-1], shape[-1] // 2)
        elif kind not in (*_PLAIN, *_QUANTIZED):
            raise ValueError(f"{path}: {tensor.name} is {kind}, an unknown scheme; only MXFP4 and NVFP4 are read")
        with about(path):
            listed.append((Stored(tensor.name, path, tensor.data_offset, dtype, tuple(map(int, shape))), kind))
    with about(path):
        check_adjacent([tensor for tensor, _ in listed], int(reader.data_offset), int(reader.alignment))
    return listed


def _open(path: Path) -> Any:
    gguf = require("gguf", "reading a GGUF file")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """The stock one reads nothing past the end without complaint, and its errors name no tensor."""

        def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **options: Any) -> np.ndarray:
            if (missing := int(offset) + np.dtype(dtype).itemsize * int(count) - self.data.size) > 0:
                raise ValueError(f"it ends {missing} bytes past the end of the file, which is truncated")
            return super()._get(offset, dtype, count, *args, **options)

        def _get_field_parts(self, offset: int, kind: int) -> tuple[int, list[Any], list[int], list[Any]]:
            """No array is needed here. The stock one takes hundreds of bytes for each element that one claims."""
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, kind)
            inner, count = self._get(offset, np.uint32).item(), self._get(offset + 4, np.uint64).item()
            end = offset + 12
            if scalar := self.gguf_scalar_to_np.get(inner):
                end += self._get(end, scalar, count).nbytes
            else:
                for _ in range(count):
                    end += self._get_field_parts(end, inner)[0]
            return end - offset, [], [], []

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            tensors: list[Any] = []
            for field in fields:
                reading.append(field.name)
                super()._build_tensors(start, [field])
                tensors += self.tensors  # type: ignore[has-type]
            self.tensors = tensors

    reading = ["its header"]
    try:
        with np.errstate(over="raise"):
            return Reader(path)
    except (ArithmeticError, LookupError, RecursionError, ValueError) as error:
        raise ValueError(f"{path}: {reading[-1]}: {error}") from error


def _quantized(tensor: Stored, kind: str, rest: dict[str, Stored]) -> Entry:
    format, count = _QUANTIZED[kind]
    block = SPECS[format].block_length(0)
    *rows, nbytes = tensor.shape
    blocks = nbytes // (1 + block // 2)

    def read() -> tuple[np.ndarray, np.ndarray]:
        groups = tensor.read().reshape(-1, count * (1 + block // 2))
        scales = groups[:, :count].reshape(*rows, blocks).copy()
        if format is Format.NVFP4:
            if np.any(scales > E4M3_NAN):
                raise ValueError("a block's scale has its sign bit set, but GGUF's NVFP4 scales are unsigned")
            scales[scales == E4M3_NAN] = 0  # as GGUF decodes it
        return _in_pair_order(groups[:, count:], block).reshape(*rows, blocks * block // 2), scales

    multiplier = rest.pop(f"{tensor.name.removesuffix('.weight')}.scale", None)
    tensor_scale = None
    if format is Format.NVFP4:  # writers leave out a tensor scale of 1
        tensor_scale = TensorScale.stored(multiplier, tuple(rows)) if multiplier else TensorScale.constant(1)
    elif multiplier:
        raise ValueError(f"{multiplier.name} multiplies {tensor.name}, but mxfp4 has no tensor scale")
    with about(tensor.name):
        return entries.quantized(entries.quantized_type(format, (*rows, blocks * block), _BFLOAT16), read, tensor_scale)


def _in_pair_order(data: np.ndarray, block: int, step: int = 1 << 16) -> np.ndarray:
    """GGUF has the first half of a block in its bytes' low nibbles, and the second half in their high ones."""
    paired = np.empty(data.shape, UINT8)
    for start in range(0, len(data), step):  # in steps, to keep the temporaries small
        halves = data[start : start + step].reshape(-1, block // 2)
        codes = np.concatenate([halves & 0xF, halves >> 4], axis=-1)
        paired[start : start + step] = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(-1, data.shape[1])
    return paired
