"""Defines `Checkpoint`, which reads a checkpoint's tensors on demand and writes changed copies of it."""

import functools
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import jax

from jax_blockscale.array.quantized import Operand
from jax_blockscale.checkpoints import shards
from jax_blockscale.checkpoints.contents import contents, weight_files
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files import companions
from jax_blockscale.checkpoints.files.folder import CONFIG, folder_of, names_in, read_json
from jax_blockscale.checkpoints.files.hub import Source
from jax_blockscale.checkpoints.layouts import activations, layers
from jax_blockscale.checkpoints.layouts.conventions import Description, Model
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.checkpoints.load import put
from jax_blockscale.checkpoints.save import entry_of, folder_path, write


class Checkpoint(Mapping[str, Operand]):
    """A `Checkpoint` is a mapping like `load`'s result, but it reads a tensor only when that is asked for.

    The arguments are those of `load`. From the hub it fetches the model's other files at once, such as its config and
    tokenizer, and the weights when they are first needed.

    >>> import tempfile, numpy as np, jax_blockscale as jbs
    >>> with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as packed:
    ...     jbs.save(plain, {"up.weight": np.ones((8, 64), np.float32), "up.bias": np.ones(8, np.float32)})
    ...     checkpoint = Checkpoint(plain)
    ...     checkpoint.save(packed, {"up.weight": jbs.quantize(checkpoint["up.weight"], "mxfp4")})
    ...     list(Checkpoint(packed))
    ['up.bias', 'up.weight']
    """

    path: Path
    folder: Path
    __eq__, __hash__ = object.__eq__, object.__hash__  # a `Mapping`'s would read every tensor

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        progress: bool | None = None,
    ) -> None:
        path, self._fetch_weights = Source(source, revision, subfolder).locate(companions.is_companion, progress)
        self.path, self.folder = path.absolute(), folder_of(path).absolute()

    @functools.cached_property
    def _entries(self) -> dict[str, Entry]:
        self._fetch_weights()
        return contents(self.path)

    def __getitem__(self, name: str) -> Operand:
        entry = self._entries[name]
        with about(name):
            return jax.block_until_ready(jax.tree.map(put, entry.read()))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Checkpoint({os.fspath(self.path)!r})"

    def save(
        self,
        folder: str | os.PathLike[str],
        tensors: Mapping[str, Operand],
        *,
        files: Mapping[str, bytes] | None = None,
        max_shard_size: int | str | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> None:
        """Writes a copy of the checkpoint and of its other files, with `tensors` in the place of those so named.

        It writes as `jax-blockscale quantize` does, a tensor at a time, and never over the checkpoint itself. It
        replaces another checkpoint only with `overwrite`. An adapter is not copied, since `tensors` may include it.
        `files` has the contents of more files to write in the folder, by their names.
        """
        destination, entries = folder_path(folder), {}
        limit = None if max_shard_size is None else shards.size_in_bytes(max_shard_size)
        if unknown := [name for name in tensors if name not in self]:
            raise ValueError(f"the checkpoint has no {unknown[0]} to replace")
        if odd := [name for name in files or () if not companions.is_plain_name(name)]:
            raise ValueError(f"files cannot have {odd[0]!r}, which is a path, or a name of the weights or the config")
        check_is_elsewhere(self.path, destination)
        if not overwrite and _has_weights(destination):
            raise FileExistsError(f"{destination} holds a checkpoint; give another folder, or overwrite=True")
        for name, value in tensors.items():
            with about(name):
                entries[name] = entry_of(value)[0]
        model = Model(with_replaced(self._entries, entries), read_json(self.folder / CONFIG))
        quantized = [name for name, entry in entries.items() if entry.is_quantized]
        written = write_copy(self.path, destination, model, quantized, limit, progress, with_adapter=False, files=files)
        if written.is_private:
            message = "only jax_blockscale can read %s: no scheme of other tools holds all its tensors"
            logging.getLogger("jax_blockscale").warning(message, destination)


def check_is_elsewhere(source: Path, destination: Path) -> None:
    """Refuses a destination that holds the source. The source may be made of links to the files there."""
    weights, _ = weight_files(source)
    if destination.resolve() in {folder_of(source).resolve(), *(each.resolve().parent for each in weights)}:
        raise ValueError(f"{destination} holds the source; give another folder")


def with_replaced(entries: Mapping[str, Entry], replacements: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries with some replaced, less the scales of activations that were calibrated for those."""
    return {
        name: replacements.get(name, entry)
        for name, entry in entries.items()
        if name in replacements or not any(weight in replacements for weight in activations.weight_of(name))
    }


def write_copy(
    source: Path,
    destination: Path,
    model: Model,
    quantized: Collection[str],
    max_shard_size: int | None,
    progress: bool | None = None,
    with_adapter: bool = True,
    files: Mapping[str, bytes] | None = None,
) -> Description:
    """Writes `model` beside the companions of `source`. `quantized` names the tensors that are newly quantized."""
    found = companions.find(source, weight_files(source)[0], destination)
    found = {name: file for name, file in found.items() if with_adapter or not name.startswith("adapter_")}
    found, replaces = found | dict(files or {}), _has_weights(destination)
    if replaces and (stale := companions.deciding(destination) - found.keys()):
        raise FileExistsError(
            f"{min(stale)} in {destination} is of the checkpoint there, and would change how the new one reads text; "
            "remove it, or give another folder"
        )
    kinds = layers.kinds({name: entry.type.shape for name, entry in model.entries.items()}, model.config)
    description = write(
        destination,
        model.entries,
        config=model.config,
        companions=found,
        # No other tool would look for an embedding, a norm or a router in a quantized form.
        is_private=any(kinds.get(name) in (layers.Kind.TABLE, layers.Kind.ROUTER) for name in quantized),
        max_shard_size=max_shard_size,
        progress=progress,
    )
    if replaces and companions.KEY_STATISTICS not in found:
        (destination / companions.KEY_STATISTICS).unlink(missing_ok=True)  # it was fitted to the replaced weights
    return description


def _has_weights(folder: Path) -> bool:
    return any(not name.startswith("adapter_") for name in names_in(folder, "*.safetensors"))
