"""Surveys the folder of a save, for the files that it replaces and those that it must leave alone."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jax_blockscale.checkpoints.contents import contents
from jax_blockscale.checkpoints.files.folder import INDEX, INDEXES, WEIGHTS, names_in, read_index
from jax_blockscale.checkpoints.files.safetensors_file import Header, read_header
from jax_blockscale.checkpoints.layouts import manifest

_LAYOUT_KEYS = ("quantization_config", "_quantization_metadata")  # other tools' metadata about the old weights


class Destination(NamedTuple):
    """A `Destination` is what a folder holds before a save."""

    replaced: list[str]  # the index first, and then the files of weights
    metadata: dict[str, str]  # the replaced weights' metadata, which the new files inherit
    is_quantized: bool  # whether the replaced weights are quantized
    neighbour: str | None  # another tool's quantized file, which needs the folder's configs

    @classmethod
    def of(cls, folder: Path, names: Collection[str]) -> "Destination":
        """Surveys a folder that is to hold the tensors `names`, and refuses one with another checkpoint's shards."""
        headers = {name: _header(folder / name) for name in names_in(folder, "*.safetensors")}
        indexes = names_in(folder, INDEXES)
        indexed = set(read_index(folder / INDEX).values()) if INDEX in indexes else set()
        shards = [name for name in headers if ("-of-" in name or name in indexed) and name != WEIGHTS]
        foreign = [name for name in shards if not (name.startswith("model-") and manifest.describes(headers[name]))]
        if foreign and indexed.issuperset(foreign) and all(name in names for name in contents(folder / INDEX)):
            foreign = []  # every tensor in them is being saved again
        if foreign := foreign + [name for name in indexes if name != INDEX]:
            raise FileExistsError(
                f"{folder} holds {foreign[0]}, of a sharded checkpoint; remove that or use another folder"
            )

        weights = [name for name in (WEIGHTS, *shards) if name in headers]
        metadata = headers[weights[0]].metadata if weights else {}
        quantized = [name for name, header in headers.items() if any(each.may_be_codes for each in header.tensors)]
        return cls(
            [*indexes, *weights],
            {key: value for key, value in metadata.items() if key not in _LAYOUT_KEYS and isinstance(value, str)},
            any(name in quantized for name in weights),
            next((name for name in quantized if name not in weights and not manifest.describes(headers[name])), None),
        )


def _header(path: Path) -> Header:
    try:
        return read_header(path)
    except (OSError, ValueError):  # a damaged file is no reason not to save
        return Header([], {})
