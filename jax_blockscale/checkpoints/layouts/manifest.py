"""Writes and reads the manifest: what `save` records in a file's metadata, so that the file describes itself."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.safetensors_file import Header
from jax_blockscale.checkpoints.files.stored import Stored, by_name, take
from jax_blockscale.checkpoints.layouts import entries, pack_quantized
from jax_blockscale.checkpoints.layouts.entries import Entry, TensorScale
from jax_blockscale.formats import SPECS, Format

VERSION = 2  # version 2 added views; a file without any is written as version 1, which every release reads
UNREAD = "7fc00000"  # holds a multiplier's place in a header until its tensor has been read
_VERSION_KEY, _RECORDS_KEY, _ALIASES_KEY = (f"jax_blockscale.{key}" for key in ("version", "quantized", "aliases"))
_DTYPES = {dtype.name: dtype for dtype in checks.FLOAT_DTYPES}


class Record(NamedTuple):
    """A `Record` says how one quantized array is stored.

    Files hold its fields by name. A release refuses a field or a format that it does not know, so only a change that it
    would misread needs a new version.
    """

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
    is_per_tensor: bool = False  # `scales` is one value for all rows; its shape shows that, so files leave this out
    view: list[list[list[int]]] | None = None  # the array as a `View` of matrices of `shape`, unless `axis` says all
    has_order: bool = False
    has_float16_scales: bool = False  # the dtype of `scales` shows that, so files leave this out

    @property
    def stem(self) -> str | None:
        """Returns how the names of an integer array's tensors begin, or None for another format."""
        return self.data.removesuffix("_packed") if SPECS[Format(self.format)].is_integer else None

    def array_type(self) -> QuantizedArray:
        shape, format = self.shape, Format(self.format)
        if self.axis not in (-1, -2)[: len(shape)]:
            raise ValueError(f"axis {self.axis} is not one of the last two of {shape}")
        if SPECS[format].block_rows > 1 and len(shape) < 2:
            raise ValueError(f"{format} needs two axes, but the shape is {shape}")
        if self.has_order and not SPECS[format].is_integer:
            raise ValueError(f"it has an order, but {format} is not an integer format")
        scale_dtype = np.float16 if self.has_float16_scales else None
        type = entries.quantized_type(format, shape, _DTYPES[self.dtype], self.axis, scale_dtype)
        if self.view is not None:
            if self.axis != -1:
                raise ValueError(f"it has both a view and the axis {self.axis}")
            type = storage.from_fields(type.to_packed(), {**self._asdict(), "length": shape[-1]})
        return entries.reordered(type) if self.has_order else type

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shape and dtype of each of its tensors in the file."""
        if self.stem is not None:
            return pack_quantized.types(self.stem, self.array_type())
        spec, (*rows, nbytes) = SPECS[Format(self.format)], entries.data_shape(self.array_type())
        data = (*rows, nbytes // 16, 16) if self.has_block_axis else (*rows, nbytes)
        scales = (1,) if self.is_per_tensor else spec.scales_shape(self.shape)
        types = {
            self.data: jax.ShapeDtypeStruct(data, spec.element.dtype if spec.element.bits == 8 else np.uint8),
            self.scales: jax.ShapeDtypeStruct(scales, np.uint8 if spec.is_mx else spec.scale.value),
        }
        if self.tensor_scale is not None:
            types[self.tensor_scale] = jax.ShapeDtypeStruct(rows if self.multiplier is None else (1,), np.float32)
        return types


class Alias(NamedTuple):
    """An `Alias` says how a plain tensor of one value is stored: as float32 `[1]`, under another tool's name for it."""

    data: str
    shape: tuple[int, ...]
    dtype: str
    multiplier: str | None = None  # the multiplier's bits, if the file holds its reciprocal

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {self.data: jax.ShapeDtypeStruct((1,), np.float32)}


Kind = TypeVar("Kind", Record, Alias)


def inverted(multiplier: Any) -> tuple[np.ndarray, str]:
    """Returns the divisor that stands for a multiplier in a file, and the multiplier's bits."""
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        return 1 / np.array([multiplier], np.float32), f"{np.float32(multiplier).view(np.uint32):08x}"


def metadata(described: Mapping[str, Record | Alias]) -> dict[str, str]:
    """Returns the manifest as safetensors metadata."""

    def listed(kind: type) -> str:
        fields = {
            name: {key: value for key, value in each._asdict().items() if value not in (None, False)}
            for name, each in described.items()
            if isinstance(each, kind)
        }
        for each in fields.values():
            for key in "is_per_tensor", "has_float16_scales":
                each.pop(key, None)
        return json.dumps(fields, separators=(",", ":"))

    version = 2 if any(isinstance(each, Record) and each.view is not None for each in described.values()) else 1
    # transformers refuses a file whose metadata does not name a framework that it knows.
    return {"format": "pt", _VERSION_KEY: str(version), _RECORDS_KEY: listed(Record), _ALIASES_KEY: listed(Alias)}


def describes(header: Header) -> bool:
    """Says whether a file has a manifest."""
    return _VERSION_KEY in header.metadata


def read_entries(header: Header, elsewhere: Collection[str]) -> dict[str, Entry]:
    """Lists a file's tensors, but for those that an index takes from `elsewhere`."""
    if (version := header.metadata[_VERSION_KEY]) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"it has format version {version}, but this jax_blockscale reads only up to {VERSION}; upgrade it"
        )
    records = _parsed(Record, _RECORDS_KEY, header.metadata.get(_RECORDS_KEY))
    aliases = _parsed(Alias, _ALIASES_KEY, header.metadata.get(_ALIASES_KEY, "{}"))
    rest, found = by_name(header.tensors), {}
    for name, each in (records | aliases).items():
        if each.data not in elsewhere:
            with about(name):
                found[name] = _quantized(each, rest) if isinstance(each, Record) else _aliased(each, rest)
    if both := found.keys() & rest.keys():
        raise ValueError(f"{min(both)} is both a quantized and a plain tensor")
    return found | {name: entries.plain(tensor) for name, tensor in rest.items()}


def _parsed(kind: type[Kind], key: str, text: Any) -> dict[str, Kind]:
    try:
        return {name: _checked(name, kind(**fields)) for name, fields in json.loads(text).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"its metadata {key} is damaged: {error}") from error


def _checked(name: str, each: Kind) -> Kind:
    match each:
        case Record(str(), [*_], int(), str(), str(), str(), str() | None, str() | None, bool()) | Alias(
            str(), [*_], str(), str() | None
        ) if (
            each.dtype in _DTYPES
            and all(type(size) is int and size >= 0 for size in each.shape)
            and (each.multiplier is None or re.fullmatch("[0-9a-f]{8}", each.multiplier))
        ):
            return each._replace(shape=tuple(each.shape))
    raise ValueError(f"{name} has a field of the wrong kind: {each}")


def _quantized(record: Record, rest: dict[str, Stored]) -> Entry:
    if record.stem is not None:
        is_float16 = record.scales in rest and rest[record.scales].dtype == np.float16
        type = record._replace(has_float16_scales=is_float16).array_type()
        return pack_quantized.saved_entry(record.stem, type, rest)
    type, data, tensor_scale = record.array_type(), take(rest, record.data), None
    if record.has_block_axis:
        data = data.with_last_two_merged()
    if type.format is Format.NVFP4:
        if record.tensor_scale is None:
            raise ValueError("its tensor scale is missing")
        tensor_scale = _multiplier(take(rest, record.tensor_scale), storage.shape(type)[:-1], record.multiplier)
    return entries.from_stored(type, data, take(rest, record.scales), tensor_scale)


def _aliased(alias: Alias, rest: dict[str, Stored]) -> Entry:
    if math.prod(alias.shape) != 1:
        raise ValueError(f"its shape {alias.shape} is not that of one value")
    value, dtype = _multiplier(take(rest, alias.data), (), alias.multiplier), _DTYPES[alias.dtype]
    return Entry(jax.ShapeDtypeStruct(alias.shape, dtype), lambda: np.asarray(value.read(), dtype).reshape(alias.shape))


def _multiplier(tensor: Stored, rows_shape: tuple[int, ...], bits: str | None) -> TensorScale:
    """Returns the multiplier that a tensor holds, or whose reciprocal it holds if `bits` is given.

    The file's value takes precedence: `bits` only undoes the rounding of a reciprocal that nobody has edited.
    """
    in_file = TensorScale.stored(tensor, rows_shape, is_divisor=bits is not None)
    if bits is None:
        return in_file
    exact = np.frombuffer(bytes.fromhex(bits), ">f4").astype(np.float32).reshape(())

    def read() -> np.ndarray:
        return exact if tensor.read().tobytes() == inverted(exact)[0].tobytes() else in_file.read()

    return in_file._replace(read=read)
