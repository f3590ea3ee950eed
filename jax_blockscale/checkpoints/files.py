"""Which files of a folder are the checkpoint."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_blockscale.checkpoints.errors import about

WEIGHTS = "model.safetensors"
INDEXES = "*.safetensors.index.json"
CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
_NUMBERED = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.\w+")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    with about(f"{path} is not valid JSON"):
        contents = json.loads(path.read_bytes())
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(contents).__name__}")
    return contents


def names_in(folder: Path, pattern: str) -> list[str]:
    """Hidden files are left out: macOS puts a `._` file beside each one that it copies."""
    return sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor; empty if the folder has no index."""
    names = names_in(folder, INDEXES)
    if not names:
        return {}
    if len(names) > 1 and f"{WEIGHTS}.index.json" not in names:
        raise ValueError(f"{folder} has several indexes, {', '.join(names)}; keep one checkpoint to a folder")
    path = folder / (names[0] if len(names) == 1 else f"{WEIGHTS}.index.json")
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise ValueError(f"{path} has no weight_map from tensors to files")
    for tensor, file in index.items():
        # By its spelling and not by where it leads: the hub's cache is made of links out of the folder.
        # A Windows path knows both kinds of separator and of root.
        if not isinstance(file, str) or PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(f"{path} puts {tensor} in {file!r}, which is outside its folder")
    return index


def choose(names: Sequence[str], place: object) -> list[str]:
    """The checkpoint among the files `names` of a folder or a repository that has no index."""
    if WEIGHTS in names:
        return [WEIGHTS]
    safetensors, gguf = ([name for name in names if name.endswith(suffix)] for suffix in (".safetensors", ".gguf"))
    if not safetensors and not gguf:
        raise FileNotFoundError(f"{place} holds no .safetensors or .gguf file")
    chosen = safetensors or gguf
    numbered = [match for name in chosen if (match := _NUMBERED.fullmatch(name))]
    if not safetensors and len(gguf) - len(numbered) + len({match["stem"] for match in numbered}) > 1:
        raise ValueError(f"{place} holds several GGUF checkpoints, {', '.join(gguf)}; give the path of one")
    for match in numbered:
        if (found := sum(other["stem"] == match["stem"] for other in numbered)) < int(match["count"]):
            raise FileNotFoundError(f"{place} holds only {found} of the {int(match['count'])} files like {match[0]}")
    return chosen
