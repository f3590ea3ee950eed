"""What `save` records in a file's metadata, so that the file describes itself."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints import entries
from jax_blockscale.checkpoints.entries import Entry, TensorScale
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.safetensors_file import Header
from jax_blockscale.checkpoints.stored import Stored, by_name
from jax_blockscale.formats import SPECS, Format, Scale

VERSION = 1
_VERSION_KEY, _RECORDS_KEY = "jax_blockscale.version", "jax_blockscale.quantized"
_DTYPES = {dtype.name: dtype for dtype in checks.FLOAT_DTYPES}


class Record(NamedTuple):
    """Of one quantized array. Stored files hold these fields by name: changing one needs a new version."""

    format: str
    shape: tuple[int, ...]  # with the blocked axis last
    axis: int
    dtype: str
    data: str  # this and the next two are names of tensors
    scales: str
    tensor_scale: str | None = None
    # The bits of the multiplier in hexadecimal, where `tensor_scale` holds its reciprocal, which is rounded.
    multiplier: str | None = None
    has_block_axis: bool = False  # `data` is [..., rows, blocks, bytes], as gpt-oss has it

    def array_type(self) -> QuantizedArray:
        shape, format = self.shape, Format(self.format)
        if self.axis not in (-1, -2)[: len(shape)]:
            raise ValueError(f"axis {self.axis} is not one of the last two of {shape}")
        if SPECS[format].block_rows > 1 and len(shape) < 2:
            raise ValueError(f"{format} needs two axes, but the shape is {shape}")
        return entries.quantized_type(format, shape, _DTYPES[self.dtype], self.axis)

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of its tensors in the file."""
        spec, (*rows, nbytes) = SPECS[Format(self.format)], entries.data_shape(self.array_type())
        data = (*rows, nbytes // 16, 16) if self.has_block_axis else (*rows, nbytes)
        scales_dtype = np.uint8 if spec.scale is Scale.E8M0 else spec.scale.value
        types = {
            self.data: jax.ShapeDtypeStruct(data, spec.element.dtype if spec.element.bits == 8 else np.uint8),
            self.scales: jax.ShapeDtypeStruct(spec.scales_shape(self.shape), scales_dtype),
        }
        if self.tensor_scale is not None:
            types[self.tensor_scale] = jax.ShapeDtypeStruct(rows if self.multiplier is None else (1,), np.float32)
        return types


def as_bits(multiplier: Any) -> str:
    return f"{np.float32(multiplier).view(np.uint32):08x}"


def metadata(records: Mapping[str, Record]) -> dict[str, str]:
    fields = {
        name: {key: value for key, value in record._asdict().items() if value not in (None, False)}
        for name, record in records.items()
    }
    # transformers refuses a file whose metadata does not name a framework that it knows.
    return {"format": "pt", _VERSION_KEY: str(VERSION), _RECORDS_KEY: json.dumps(fields, separators=(",", ":"))}


def describes(header: Header) -> bool:
    return _VERSION_KEY in header.metadata


def read_entries(header: Header) -> dict[str, Entry]:
    if (version := header.metadata[_VERSION_KEY]) != str(VERSION):
        raise ValueError(
            f"it has format version {version}, but this jax_blockscale reads only up to {VERSION}; upgrade it"
        )
    try:
        listed = json.loads(header.metadata[_RECORDS_KEY])
        records = {name: _checked(name, Record(**fields)) for name, fields in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its metadata {_RECORDS_KEY} is damaged: {error}") from error
    rest, found = by_name(header.tensors), {}
    for name, record in records.items():
        with about(name):
            found[name] = _entry(record, rest)
    if both := found.keys() & rest.keys():
        raise ValueError(f"{min(both)} is both a quantized and a plain tensor")
    return found | {name: entries.plain(tensor) for name, tensor in rest.items()}


def _checked(name: str, record: Record) -> Record:
    match record:
        case Record(str(), [*shape], int(), str(dtype), str(), str(), str() | None, str() | None as bits, bool()) if (
            dtype in _DTYPES
            and all(type(size) is int and size >= 0 for size in shape)
            and (bits is None or re.fullmatch("[0-9a-f]{8}", bits))
        ):
            return record._replace(shape=tuple(shape))
    raise ValueError(f"{name} has a field of the wrong kind: {record}")


def _entry(record: Record, rest: dict[str, Stored]) -> Entry:
    def take(name: str | None) -> Stored:
        if name not in rest:
            raise ValueError(f"{name or 'its tensor scale'} is missing")
        return rest.pop(name)

    type, data, tensor_scale = record.array_type(), take(record.data), None
    if record.has_block_axis:
        data = data.with_last_two_merged()
    if type.format is Format.NVFP4:
        tensor_scale = TensorScale.stored(take(record.tensor_scale), type._stored_shape[:-1])
        if record.multiplier is not None:
            tensor_scale = TensorScale.constant(np.frombuffer(bytes.fromhex(record.multiplier), ">f4").item())
    return entries.from_stored(type, data, take(record.scales), tensor_scale)
