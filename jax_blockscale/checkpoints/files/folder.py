"""Decides which files of a folder make up its checkpoint, and reads its JSON files."""

import fnmatch
import json
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_blockscale.checkpoints.errors import about

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
INDEXES = "*.safetensors.index*.json"
CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MISTRAL_CONFIG = "params.json"
INTEGER_CONFIGS = ("quantize_config.json", "quant_config.json")  # GPTQ's, and AutoAWQ's early one
CONFIGS = (CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG, *INTEGER_CONFIGS)
# transformers and then diffusers look for a checkpoint in this order.
_PREFERRED = (WEIGHTS, INDEX, "diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors")
_SHARD_NUMBER = re.compile(r"-\d{1,9}-of-(?P<count>\d{1,9})(?=\.)")
_VARIANT = re.compile(r"\.((b?fp?|int)\d\w*|(non[_-])?ema)(?=\.safetensors$)")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if there is no such file."""
    return _json_object(path) if path.exists() else {}


def _json_object(path: Path) -> dict[str, Any]:
    with about(f"{path} is not valid JSON"):
        contents = json.loads(path.read_bytes())
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(contents).__name__}")
    return contents


def json_bytes(contents: dict[str, Any]) -> bytes:
    return f"{json.dumps(contents, indent=2)}\n".encode()


def folder_of(source: Path) -> Path:
    """Returns the folder that holds a checkpoint's configs, given that folder or one of its files."""
    return source if source.is_dir() else source.parent


def names_in(folder: Path, pattern: str) -> list[str]:
    """Lists the matching files, except hidden ones: macOS puts a `._` file beside each one that it copies."""
    return sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))


def is_inside(name: str) -> bool:
    """Says whether a relative path stays in its folder.

    Links are not resolved, since the hub's cache is made of links that lead out.
    """
    path = PureWindowsPath(name)  # which knows both kinds of separator and of root
    return not path.anchor and ".." not in path.parts


def is_index(name: str) -> bool:
    return fnmatch.fnmatchcase(name, INDEXES)


def read_index(path: Path) -> dict[str, str]:
    """Returns the name of the file that holds each tensor."""
    index = _json_object(path).get("weight_map")  # a concurrent save may have removed it, which must be an OSError
    if not isinstance(index, dict) or not index:
        raise ValueError(f"{path} has no weight_map from tensors to files")
    for tensor, file in index.items():
        if not isinstance(file, str) or not is_inside(file):
            raise ValueError(f"{path} puts {tensor} in {file!r}, which is outside its folder")
    return index


def choose(names: Collection[str], place: object) -> list[str]:
    """Picks the checkpoint among the files of a folder or a repository: one index, or else the files of weights."""
    if preferred := [name for name in _PREFERRED if name in names]:
        return preferred[:1]
    if indexes := fnmatch.filter(names, "*.safetensors.index.json"):
        if len(indexes) > 1:
            raise ValueError(f"{place} has several indexes, {', '.join(indexes)}; give the path of one")
        return indexes

    checkpoints = _by_checkpoint(fnmatch.filter(names, "*.safetensors"))
    if checkpoints:
        checkpoints = {name: checkpoints[name] for name in _without_variants(checkpoints, place)}
    elif len(checkpoints := _by_checkpoint(fnmatch.filter(names, "*.gguf"))) > 1:
        raise ValueError(f"{place} holds several GGUF checkpoints, {', '.join(checkpoints)}; give the path of one")
    if not checkpoints:
        raise FileNotFoundError(f"{place} holds no .safetensors or .gguf file")
    for shards in checkpoints.values():
        if (number := _SHARD_NUMBER.search(shards[0])) and len(shards) < (count := int(number["count"])):
            raise FileNotFoundError(f"{place} holds only {len(shards)} of the {count} files like {shards[0]}")
    return [name for shards in checkpoints.values() for name in shards]


def _by_checkpoint(names: list[str]) -> dict[str, list[str]]:
    """Groups files by their names without shard numbers."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        groups.setdefault(_SHARD_NUMBER.sub("", name), []).append(name)
    return groups


def _without_variants(names: Collection[str], place: object) -> list[str]:
    """Leaves out `x.fp16.safetensors` beside `x.safetensors`. A variant counts only where it is the only one."""
    variants: dict[str, list[str]] = {}
    for name in names:
        variants.setdefault(_VARIANT.sub("", name), []).append(name)
    for base, own in variants.items():
        if base not in own and len(own) > 1:
            raise ValueError(f"{place} holds several variants, {', '.join(own)}; give the path of one, or of its index")
    return [base if base in own else own[0] for base, own in variants.items()]
