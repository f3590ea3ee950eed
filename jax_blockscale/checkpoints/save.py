"""`save`."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints import conventions, files, manifest
from jax_blockscale.checkpoints.entries import Entry, data_shape, quantized_type
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.manifest import Record
from jax_blockscale.checkpoints.progress import progress_bar
from jax_blockscale.checkpoints.safetensors_file import DTYPE_NAMES, METADATA, Writer
from jax_blockscale.checkpoints.staging import staged
from jax_blockscale.ops.prepare import unprepare


def save(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, jax.Array | np.ndarray | QuantizedArray],
    *,
    progress: bool | None = None,
) -> None:
    """Writes `folder/model.safetensors`, from which `load` gives back exactly these tensors, unprepared.

    Weights that a Hugging Face convention has a place for are written under it, and its `quantization_config` is set
    in `folder/config.json`, whose other keys are kept. The old files stay as they are until the new ones are whole.

    Args:
        folder: made if need be. It must not hold the shards of another checkpoint.
        tensors: a flat mapping from names. For other tools, a weight is `[N, K]` and named `<module>.weight`.
        progress: whether to show a bar on stderr; by default, if that is a terminal.

    >>> import tempfile, jax_blockscale as jbs
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"up.weight": jbs.quantize(np.ones((8, 64), np.float32), "nvfp4")})
    ...     sorted(os.listdir(folder))
    ['config.json', 'model.safetensors']
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {type(folder).__name__}")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
    entries = {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in tensors must be strings, not {name!r}")
        with about(name):
            entries[name] = _entry(value)
    path = Path(folder).expanduser()
    write(path, entries, files.read_json(path / files.CONFIG), progress=progress)


def write(
    folder: Path,
    entries: Mapping[str, Entry],
    config: dict[str, Any],
    companions: Sequence[Path] = (),
    progress: bool | None = None,
) -> None:
    """Reads each entry once, and holds one at a time. `companions` are copied in beside the weights."""
    if folder.suffix in (".safetensors", ".gguf") or folder.is_file():
        raise NotADirectoryError(f"{folder} names a file; give the folder in which to write {files.WEIGHTS}")
    if shards := files.names_in(folder, files.INDEXES) + files.names_in(folder, "*-of-*.safetensors"):
        raise FileExistsError(f"{folder} holds {shards[0]}, of a sharded checkpoint; remove that or use another folder")
    records, scheme = conventions.describe(entries)
    types = _stored_types(entries, records)
    has_config = bool(config or scheme)

    # The weights go first: they describe themselves, so `load` reads them rightly beside the old config.
    names = [files.WEIGHTS, *[files.CONFIG] * has_config, *(path.name for path in companions)]
    with staged(folder, names) as drafts:
        with progress_bar("Writing", sum(entry.nbytes for entry in entries.values()), progress) as advance:
            _write_weights(drafts[files.WEIGHTS], entries, records, types, advance)
        if has_config:
            text = json.dumps(_with_scheme(config, scheme), indent=2)
            drafts[files.CONFIG].write(f"{text}\n".encode())
        for path in companions:
            with path.open("rb") as original:
                shutil.copyfileobj(original, drafts[path.name])
    (folder / files.MODELOPT_CONFIG).unlink(missing_ok=True)  # it described the weights that were replaced


def _entry(value: Any) -> Entry:
    if not isinstance(value, QuantizedArray | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"it must be an array or a QuantizedArray, not {type(value).__name__}")
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("it is being traced; call save outside jit")
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise ValueError("other processes hold part of it; gather it, and save from one process")
    if not isinstance(value, QuantizedArray):
        if value.dtype not in DTYPE_NAMES:
            raise TypeError(f"safetensors cannot hold its dtype, {value.dtype}")
        return Entry(jax.ShapeDtypeStruct(value.shape, value.dtype), lambda: _on_host(value))

    packed = quantized_type(value.format, value._stored_shape, value.dtype, value.axis)
    has_one_tensor_scale = False
    if packed.to_packed().tensor_scale is not None:
        has_one_tensor_scale = len(np.unique(_on_host(_tensor_scale(value)).view(np.uint32))) == 1
    return Entry(packed, lambda: jax.tree.map(_on_host, unprepare(value)), has_one_tensor_scale)


@jax.jit
def _tensor_scale(q: QuantizedArray) -> jax.Array | None:
    """Compiled, so that a prepared array's elements are not laid out for it."""
    return q.to_packed().tensor_scale


def _on_host(array: Any) -> np.ndarray:
    """Through a copy, since a `jax.Array` keeps its host value for life, and they would add up to the whole model."""
    return np.asarray(array.copy() if isinstance(array, jax.Array) else array)


def _stored_types(entries: Mapping[str, Entry], records: Mapping[str, Record]) -> dict[str, jax.ShapeDtypeStruct]:
    owners, types = {METADATA: "the file's metadata"}, {}
    for name, entry in entries.items():
        for stored, type in (records[name].types() if name in records else {name: entry.type}).items():
            if stored in owners:
                raise ValueError(f"{name} and {owners[stored]} would both be stored as {stored}; rename one")
            owners[stored], types[stored] = name, type
    return types


def _write_weights(
    file: BinaryIO,
    entries: Mapping[str, Entry],
    records: dict[str, Record],
    types: Mapping[str, jax.ShapeDtypeStruct],
    advance: Callable[[int], None],
) -> None:
    writer = Writer(file, types, manifest.metadata(records))
    for name, entry in entries.items():
        with about(name):
            if name in records:
                records[name] = _write_quantized(writer, records[name], entry.read())
            else:
                writer.write(name, entry.read())
        advance(entry.nbytes)
    writer.finish(manifest.metadata(records))


def _write_quantized(writer: Writer, record: Record, q: QuantizedArray) -> Record:
    data, scales, tensor_scale = (np.asarray(leaf) for leaf in q.to_packed())
    writer.write(record.data, data[..., : data_shape(q)[-1]])
    writer.write(record.scales, scales)
    if record.multiplier is not None:
        multiplier = tensor_scale.flat[0]
        with np.errstate(divide="ignore", over="ignore"):
            tensor_scale, record = 1 / multiplier, record._replace(multiplier=manifest.as_bits(multiplier))
    if record.tensor_scale is not None:
        writer.write(record.tensor_scale, tensor_scale)
    return record


def _with_scheme(config: dict[str, Any], scheme: dict[str, Any] | None) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _with_scheme(config["text_config"], None)
    return config if scheme is None else config | {"quantization_config": scheme}
