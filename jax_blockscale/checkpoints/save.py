"""Implements `save`, and the `write` that it shares with `Checkpoint` and the `quantize` command."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints import shards
from jax_blockscale.checkpoints.destination import Destination
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.folder import (
    CONFIG,
    MODELOPT_CONFIG,
    WEIGHTS,
    is_index,
    json_bytes,
    names_in,
    read_json,
)
from jax_blockscale.checkpoints.files.safetensors_file import DTYPE_NAMES
from jax_blockscale.checkpoints.files.staging import staged
from jax_blockscale.checkpoints.layouts import conventions, layers, schemes
from jax_blockscale.checkpoints.layouts.conventions import Config, Description, Model
from jax_blockscale.checkpoints.layouts.entries import Entry, packed_type
from jax_blockscale.formats import Format
from jax_blockscale.ops.quantize.prepare import unprepare
from jax_blockscale.progress import progress_bar


def save(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, jax.Array | np.ndarray | QuantizedArray],
    *,
    max_shard_size: int | str | None = None,
    progress: bool | None = None,
) -> None:
    """Writes `folder/model.safetensors`, from which `load` gives back exactly these tensors, unprepared.

    Weights that a Hugging Face convention has a place for are written under it, and its `quantization_config` is set
    in `folder/config.json`, whose other keys are kept. The old files stay as they are until the new ones are whole.

    Args:
        folder: made if need be. It must not hold the shards of another checkpoint.
        tensors: a flat mapping from names. For other tools, a weight is `[N, K]` and named `<module>.weight`.
        max_shard_size: bytes, or a size such as "5GB". Tensors beyond it go into further files, with an index.
        progress: whether to show a bar on stderr; by default, if that is a terminal.

    >>> import tempfile, jax_blockscale as jbs
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"up.weight": jbs.quantize(np.ones((8, 64), np.float32), "nvfp4")})
    ...     sorted(os.listdir(folder))
    ['config.json', 'model.safetensors']
    """
    path = folder_path(folder)
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
    limit = None if max_shard_size is None else shards.size_in_bytes(max_shard_size)
    entries, scales = {}, {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in tensors must be strings, not {name!r}")
        with about(name):
            entries[name], scales[name] = entry_of(value)
    if not write(path, entries, max_shard_size=limit, progress=progress).is_private:
        _warn_of_unshared({name: scales[name] for name, q in tensors.items() if getattr(q, "format", "") == "nvfp4"})


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {type(folder).__name__}")
    return Path(folder).expanduser()


def write(
    folder: Path,
    entries: Mapping[str, Entry],
    *,
    config: Config | None = None,
    companions: Mapping[str, Path | bytes] | None = None,
    is_private: bool = False,
    max_shard_size: int | None = None,
    progress: bool | None = None,
) -> Description:
    """Writes a checkpoint with `config`, or else the folder's own, and copies `companions` in beside it."""
    if folder.suffix in (".safetensors", ".gguf") or folder.is_file():
        raise NotADirectoryError(f"{folder} names a file; give the folder in which to write {WEIGHTS}")
    with staged(folder) as stage:
        found, own_config = Destination.of(folder, entries.keys()), read_json(folder / CONFIG)
        model = Model(entries, own_config if config is None else config)
        description = conventions.describe(model, is_private=is_private)
        new_config, others = _with_scheme(model.config, description.scheme), dict(companions or {})
        other_configs = _other_configs(folder)
        has_scheme = other_configs or own_config != _with_scheme(own_config, None)
        if found.neighbour and not found.is_quantized and has_scheme:
            if description.scheme or config is not None:
                raise FileExistsError(f"the config in {folder} describes {found.neighbour}; use another folder")
        elif new_config != own_config:
            others[CONFIG] = json_bytes(new_config)

        described = description.records | description.aliases
        planned = shards.plan(entries, described, max_shard_size or math.inf)
        like = next((folder / name for name in found.replaced if not is_index(name)), None)
        with progress_bar("Writing", sum(entry.nbytes for entry in entries.values()), progress) as advance:
            for name, shard in planned.items():
                with stage.draft(name, like) as file:
                    shards.write(file, shard, entries, described, found.metadata, advance)
        for name, source in others.items():
            stage.copy(name, source)

        # The weights go first: they describe themselves, so `load` reads them correctly beside the old config.
        shards.publish(stage, planned, found.replaced)
        for name in others:
            stage.publish(name)
        for name in () if found.neighbour else other_configs:
            (folder / name).unlink(missing_ok=True)  # it described the weights that were replaced
    return description


def entry_of(value: Any) -> tuple[Entry, int | None]:
    """Returns a value's entry and, if all its rows have one scale, the bits of that scale."""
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
        return Entry(jax.ShapeDtypeStruct(value.shape, value.dtype), lambda: _on_host(value)), None

    packed = packed_type(value)
    by_row = _scale_of_each_row(value) if value.format in (Format.NVFP4, Format.FP8_ROW) else None
    values = None if by_row is None else np.unique(_on_host(by_row).view(np.uint32))
    scale = int(values[0]) if values is not None and len(values) == 1 else None
    return Entry(packed, lambda: jax.tree.map(_on_host, unprepare(value)), scale is not None), scale


@jax.jit
def _scale_of_each_row(q: QuantizedArray) -> jax.Array:
    """Returns the per-row scales. It is jitted so that XLA drops the repacking of a prepared array's elements."""
    _, scales, tensor_scale = q.to_packed()
    return scales if tensor_scale is None else tensor_scale


def _on_host(array: Any) -> np.ndarray:
    """Returns an array's values in host memory.

    It goes through a copy, since a `jax.Array` caches its host value for life, and those would add up to the whole
    model.
    """
    return np.asarray(array.copy() if isinstance(array, jax.Array) else array)


def _warn_of_unshared(tensor_scales: Mapping[str, int | None]) -> None:
    """Warns if NVFP4 matrices that servers fuse have different tensor scales.

    `save` keeps every byte, so it cannot give them one tensor scale as the `quantize` command does.
    """
    firsts: dict[str, str] = {}
    for name, scale in tensor_scales.items():
        if scale != tensor_scales[first := firsts.setdefault(layers.fused_group(name), name)]:
            logging.getLogger("jax_blockscale").warning(
                "%s and %s have different tensor scales, so servers that fuse them will misread or refuse this "
                "checkpoint; to serve it, quantize them with one tensor_scale, as `jax-blockscale quantize` does",
                first,
                name,
            )
            return


def _other_configs(folder: Path) -> list[str]:
    """Names the files besides config.json in which another tool says how the folder's weights are quantized."""
    return [*names_in(folder, MODELOPT_CONFIG), *schemes.integer_configs(folder)]


def _with_scheme(config: Config, scheme: Config | None) -> Config:
    """Returns `config` with `scheme` as its only `quantization_config`, or with none."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _with_scheme(config["text_config"], None)
    return config if scheme is None else config | {"quantization_config": scheme}
