"""Lists a checkpoint's tensors from its headers and configs, and checks them."""

import os
import re
from pathlib import Path

from jax_blockscale.checkpoints import files, gguf_file, manifest, pairing
from jax_blockscale.checkpoints.entries import Entry
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.safetensors_file import read_header
from jax_blockscale.checkpoints.schemes import Scheme
from jax_blockscale.checkpoints.stored import Stored, by_name


def contents(path: Path) -> dict[str, Entry]:
    """Of a file or a folder, in order of name, with layer 10 after layer 9."""
    found = _of_folder(path) if path.is_dir() else _of_files([path], path.parent, {})
    return {
        name: found[name]
        for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    }


def _of_folder(folder: Path) -> dict[str, Entry]:
    index = files.read_index(folder)
    for file, tensor in {file: tensor for tensor, file in index.items()}.items():
        if not os.path.isfile(folder / file):  # `Path.is_file` raises for a name that is too long
            raise FileNotFoundError(f"the index puts {tensor} in {folder / file}, which does not exist")
    names = sorted(set(index.values())) or files.choose(files.names_in(folder, "*"), folder)
    return _of_files([folder / name for name in names], folder, index)


def _of_files(paths: list[Path], folder: Path, index: dict[str, str]) -> dict[str, Entry]:
    if _is_gguf(paths[0]):
        return gguf_file.read_entries(paths)
    headers = {path: read_header(path) for path in paths}
    tensors = by_name(tensor for header in headers.values() for tensor in header.tensors)
    if missing := index.keys() - tensors.keys():
        raise ValueError(f"the index puts {min(missing)} in {folder / index[min(missing)]}, which does not hold it")

    found: dict[str, Entry] = {}
    foreign: dict[str, Stored] = {}
    for path, header in headers.items():
        if manifest.describes(header):
            with about(path):
                _merge(found, manifest.read_entries(header))
        else:
            foreign |= by_name(header.tensors)
    if foreign:
        _merge(found, pairing.pair(foreign, Scheme.of(folder)))
    return found


def _merge(found: dict[str, Entry], more: dict[str, Entry]) -> None:
    if both := found.keys() & more.keys():
        raise ValueError(f"{min(both)} is stored twice")
    found |= more


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix == ".gguf"
