"""What `save` records in a file's metadata, so that the file describes itself."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_blockscale import checks
from jax_blockscale.checkpoints import entries
from jax_blockscale.checkpoints.entries import Entry, TensorScale
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.safetensors_file import Header
from jax_blockscale.checkpoints.stored import Stored, by_name
from jax_blockscale.formats import Format

VERSION = 1
_VERSION_KEY, _RECORDS_KEY = "jax_blockscale.version", "jax_blockscale.quantized"


@dataclasses.dataclass
class Record:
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


def as_bits(multiplier: Any) -> str:
    return f"{np.float32(multiplier).view(np.uint32):08x}"


def metadata(records: Mapping[str, Record]) -> dict[str, str]:
    fields = {
        name: {key: value for key, value in vars(record).items() if value is not None}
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
        records = {name: Record(**fields) for name, fields in json.loads(header.metadata[_RECORDS_KEY]).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its metadata {_RECORDS_KEY} is damaged: {error}") from error
    rest, found = by_name(header.tensors), {}
    for name, record in records.items():
        with about(name):
            found[name] = _entry(record, rest)
    if both := found.keys() & rest.keys():
        raise ValueError(f"{min(both)} is both a quantized and a plain tensor")
    return found | {name: entries.plain(tensor) for name, tensor in rest.items()}


def _entry(record: Record, rest: dict[str, Stored]) -> Entry:
    def take(name: str | None) -> Stored:
        if name not in rest:
            raise ValueError(f"{name or 'its tensor scale'} is missing")
        return rest.pop(name)

    shape = tuple(checks.integer(size, "each size") for size in record.shape)
    if record.axis not in (-1, -2)[: len(shape)]:
        raise ValueError(f"axis {record.axis} is not one of the last two of {shape}")
    type = entries.quantized_type(Format(record.format), shape, checks.float_dtype(record.dtype, "dtype"), record.axis)
    data, tensor_scale = take(record.data), None
    if len(data.shape) > len(shape):  # gpt-oss gives each block's bytes an axis
        data = data.reshaped((*data.shape[:-2], data.shape[-2] * data.shape[-1]))
    if type.format is Format.NVFP4:
        tensor_scale = TensorScale.stored(take(record.tensor_scale), shape[:-1])
        if record.multiplier is not None:
            tensor_scale = TensorScale.constant(np.frombuffer(bytes.fromhex(record.multiplier), ">f4").item())
    return entries.from_stored(type, data, take(record.scales), tensor_scale)
