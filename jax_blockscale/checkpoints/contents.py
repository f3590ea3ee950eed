"""Lists a checkpoint's tensors from its headers and configs, and checks them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.folder import (
    CONFIGS,
    INDEX,
    WEIGHTS,
    choose,
    folder_of,
    is_index,
    names_in,
    read_index,
)
from jax_blockscale.checkpoints.files.safetensors_file import Header, read_header
from jax_blockscale.checkpoints.files.stored import File, by_name, changed
from jax_blockscale.checkpoints.layouts import gguf_blocks, manifest, pairing
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.checkpoints.layouts.schemes import Scheme


def contents(path: Path) -> dict[str, Entry]:
    """Lists the tensors of a file, an index or a folder in order of name, with layer 10 after layer 9."""
    folder = folder_of(path)
    # A concurrent save must not go unnoticed. Each read of a tensor checks its own file, but the files below decide
    # which files belong together and what they mean, so they are checked here.
    deciding = [folder / name for name in (*CONFIGS, *((WEIGHTS, INDEX) if path == folder else ()))]
    before = [_snapshot(each) for each in deciding]
    found = _entries_in_files(*weight_files(path), folder)
    for each, was in zip(deciding, before, strict=True):
        if _snapshot(each) != was:
            raise changed(each)
    return {
        name: found[name]
        for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    }


def weight_files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """Returns the files that hold a checkpoint's tensors and, if it has an index, the file of each tensor."""
    paths = [path / name for name in choose(names_in(path, "*"), path)] if path.is_dir() else [path]
    if not is_index(paths[0].name):
        return paths, {}
    index = {tensor: paths[0].parent / file for tensor, file in read_index(paths[0]).items()}
    for file, tensor in {file: tensor for tensor, file in index.items()}.items():
        if not os.path.isfile(file):  # `Path.is_file` raises for a name that is too long
            raise FileNotFoundError(f"the index puts {tensor} in {file}, which does not exist")
    return sorted(set(index.values())), index


def _snapshot(path: Path) -> File | None:
    """Returns a file's present identity, or None if there is no such file."""
    return File.of(path, path.stat()) if path.exists() else None


def _entries_in_files(paths: list[Path], index: Mapping[str, Path], folder: Path) -> dict[str, Entry]:
    """Lists the tensors in these files. A tensor that `index` places in another file is skipped."""
    if _is_gguf(paths[0]):
        return gguf_blocks.read_entries(paths)
    headers = {path: read_header(path) for path in paths}
    counted = {
        path: Header([tensor for tensor in tensors if index.get(tensor.name, path) == path], metadata)
        for path, (tensors, metadata) in headers.items()
    }
    tensors = by_name(tensor for header in counted.values() for tensor in header.tensors)
    if missing := index.keys() - tensors.keys():
        raise ValueError(f"the index puts {min(missing)} in {index[min(missing)]}, which does not hold it")

    found: dict[str, Entry] = {}
    for path, header in counted.items():
        if manifest.describes(header):
            elsewhere = {tensor.name for tensor in headers[path].tensors if index.get(tensor.name, path) != path}
            with about(path):
                _merge(found, manifest.read_entries(header, elsewhere))
    if foreign := [header for header in counted.values() if not manifest.describes(header)]:
        unpaired = by_name(tensor for header in foreign for tensor in header.tensors)
        _merge(found, pairing.pair(unpaired, Scheme.of(folder, foreign[0].metadata)))
    return found


def _merge(found: dict[str, Entry], more: dict[str, Entry]) -> None:
    if both := found.keys() & more.keys():
        raise ValueError(f"{min(both)} is stored twice")
    found |= more


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix == ".gguf"
