"""Writes tensors into one safetensors file or several, and puts those in place of the old ones in one step."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO

import jax
import numpy as np

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files import folder
from jax_blockscale.checkpoints.files.safetensors_file import METADATA, Writer
from jax_blockscale.checkpoints.files.staging import Stage
from jax_blockscale.checkpoints.layouts import manifest, pack_quantized
from jax_blockscale.checkpoints.layouts.entries import Entry, data_shape, total_nbytes
from jax_blockscale.checkpoints.layouts.manifest import Alias, Record

Types = dict[str, jax.ShapeDtypeStruct]
Shard = dict[str, Types]  # for each entry, its tensors in the file

_SIZE = re.compile(r"\s*(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[KMGT])(?P<binary>I)?)?B?\s*", re.IGNORECASE)


def size_in_bytes(size: int | str) -> int:
    """Reads a size such as "5GB" or "512MiB"."""
    if isinstance(size, bool) or not isinstance(size, int | np.integer | str):
        raise TypeError(f'max_shard_size must be a number of bytes or a string such as "5GB", not {size!r}')
    if match := _SIZE.fullmatch(str(size)):
        unit = (1024 if match["binary"] else 1000) ** " KMGT".index((match["prefix"] or " ").upper())
        if nbytes := int(float(match["number"]) * unit):
            return nbytes
    raise ValueError(f'max_shard_size={size!r} is not a positive size, such as "5GB"')


def plan(entries: Mapping[str, Entry], described: Mapping[str, Record | Alias], limit: float) -> dict[str, Shard]:
    """Assigns the entries to files, in order. A weight stays with its scales, even if they exceed the limit."""
    owners, nbytes = {METADATA: "the file's metadata"}, 0
    shards: list[Shard] = [{}]
    for name, entry in entries.items():
        types = described[name].types() if name in described else {name: entry.type}
        for stored in types:
            if owners.setdefault(stored, name) is not name:
                raise ValueError(f"{name} and {owners[stored]} would both be stored as {stored}; rename one")
        if shards[-1] and nbytes + total_nbytes(types) > limit:
            shards.append({})
            nbytes = 0
        shards[-1][name] = types
        nbytes += total_nbytes(types)
    if len(shards) == 1:
        return {folder.WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}


def write(
    file: BinaryIO,
    shard: Shard,
    entries: Mapping[str, Entry],
    described: Mapping[str, Record | Alias],
    metadata: dict[str, str],
    advance: Callable[[int], None],
) -> None:
    """Writes one shard. Each of its entries is read once, and only one is in memory at a time."""
    own = {name: described[name] for name in shard if name in described}
    types = {stored: type for types in shard.values() for stored, type in types.items()}
    writer = Writer(file, types, metadata | manifest.metadata(own))
    for name in shard:
        with about(name):
            match own.get(name):
                case Record() as record:
                    own[name] = _write_quantized(writer, record, entries[name].read())
                case Alias() as alias:
                    own[name] = _write_aliased(writer, alias, entries[name].read())
                case None:
                    writer.write(name, entries[name].read())
        advance(entries[name].nbytes)
    writer.finish(metadata | manifest.metadata(own))


def publish(stage: Stage, shards: Mapping[str, Shard], replaced: Sequence[str]) -> None:
    """Swaps drafts for the `replaced` files, so that at every moment the folder resolves to one whole checkpoint.

    The order relies on how loaders look: `model.safetensors` takes precedence over an index, and an index decides
    which shards are read.
    """
    if folder.WEIGHTS in shards:
        stage.publish(folder.WEIGHTS)
        _remove(stage, replaced, keep=folder.WEIGHTS)
        return
    # While the old index names its shards, the new ones need other names.
    mark = f"model-{uuid.uuid4().hex[:8]}-" if shards.keys() & replaced else "model-"
    first_names = {name: name.replace("model-", mark) for name in shards}
    for name, first_name in first_names.items():
        stage.publish(name, first_name)
    _publish_index(stage, {first_names[name]: shard for name, shard in shards.items()})
    _remove(stage, replaced, keep=folder.INDEX)
    if mark == "model-":
        return
    with contextlib.suppress(OSError):  # without hard links the first names stay, and any loader takes them
        for name, first_name in first_names.items():
            os.link(stage.folder / first_name, stage.folder / name)
        _publish_index(stage, shards)
        _remove(stage, list(first_names.values()))


def _publish_index(stage: Stage, shards: Mapping[str, Shard]) -> None:
    listed = [(file, types) for file, shard in shards.items() for types in shard.values()]
    index = {
        "metadata": {"total_size": sum(total_nbytes(types) for _, types in listed)},
        "weight_map": {stored: file for file, types in listed for stored in types},
    }
    stage.copy(folder.INDEX, folder.json_bytes(index))
    stage.publish(folder.INDEX)


def _remove(stage: Stage, names: Sequence[str], keep: str | None = None) -> None:
    for name in names:
        if name != keep:
            stage.remove(name)


def _write_quantized(writer: Writer, record: Record, q: QuantizedArray) -> Record:
    if record.stem is not None:
        assert pack_quantized.types(record.stem, q) == record.types()  # two dtypes of scales have the same size
        for name, tensor in pack_quantized.tensors(record.stem, q):
            writer.write(name, tensor)
        return record
    data, scales, tensor_scale = (np.asarray(leaf) for leaf in q.to_packed())
    writer.write(record.data, data[..., : data_shape(q)[-1]])
    writer.write(record.scales, scales[0] if record.is_per_tensor else scales)
    if record.multiplier is not None:
        tensor_scale, bits = manifest.inverted(tensor_scale.flat[0])
        record = record._replace(multiplier=bits)
    if record.tensor_scale is not None:
        writer.write(record.tensor_scale, tensor_scale)
    return record


def _write_aliased(writer: Writer, alias: Alias, array: np.ndarray) -> Alias:
    value = array.astype(np.float32).reshape(1)
    if alias.multiplier is not None:
        value, bits = manifest.inverted(value[0])
        alias = alias._replace(multiplier=bits)
    writer.write(alias.data, value)
    return alias
