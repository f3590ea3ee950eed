"""Finds a checkpoint's companions: the files that go with its weights, such as its tokenizer, code and licence."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from jax_blockscale.checkpoints.files.folder import (
    CONFIG,
    INDEX,
    MISTRAL_CONFIG,
    WEIGHTS,
    folder_of,
    is_index,
    json_bytes,
    names_in,
    read_json,
)

KEY_STATISTICS = "key_conditioning.npz"

# These are not copied: the weights for other runtimes or in other precisions, a trainer's state, and tools' own files.
_LEFT_BEHIND = re.compile(
    r"((pytorch_|diffusion_pytorch_|tf_|flax_|rust_)?model|consolidated)([.-][^/]*)?\.(safetensors|bin|pth?|h5|msgpack|ot)"
    r"(\.index[^/]*)?|[^/]*\.(gguf|onnx|onnx_data|tflite)|optimizer\.(pt|bin)|((hf_)?quant_|quantize_)?config\.json"
    r"|(original|onnx|openvino|coreml|metal|checkpoint-\d+)(/.*)?|(.*/)?(\.[^/]*|__pycache__)(/.*)?",
    re.DOTALL,
)
# Only these are copied from beside a lone file of weights, since the rest of its folder may be anything of the user's.
_KNOWN_COMPANIONS = re.compile(
    r"tokenizer.*|(special_tokens_map|added_tokens|tekken|generation_config|.*processor_config)\.json|vocab\..*"
    r"|merges\.txt|.*piece.*\.model|.*\.tiktoken|chat_template\..*|(LICEN[CS]E|NOTICE).*"
    r"|(configuration|modeling|tokenization|(image_)?processing)_.*\.py"
)
# These decide how a model reads and ends a text, so one model's must not stay beside another's weights.
_DECIDING = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|generation_config)\.json|chat_template\..*"
)


def deciding(folder: Path) -> set[str]:
    return set(filter(_DECIDING.fullmatch, names_in(folder, "*")))


def is_companion(name: str) -> bool:
    """Says whether a file is to be copied with new weights, by its path in the model's folder."""
    return not _LEFT_BEHIND.fullmatch(name)


def is_plain_name(name: str) -> bool:
    """Says whether a companion may have this name, which must not lead out of its folder."""
    return bool(re.fullmatch(r"\w[\w.-]*(?<!\.safetensors)", name)) and is_companion(name) and not is_index(name)


def find(source: Path, weights: Collection[Path], destination: Path) -> dict[str, Path | bytes]:
    """Returns the companions of a checkpoint whose tensors lie in `weights`, by their paths in its folder."""
    folder = folder_of(source)
    is_whole_model = source.is_dir() or (source.name in (WEIGHTS, INDEX) and (folder / CONFIG).exists())
    if is_whole_model:
        names = _walk(folder, destination)
    else:
        names = list(filter(_KNOWN_COMPANIONS.fullmatch, names_in(folder, "*")))
    found: dict[str, Path | bytes] = {
        name: folder / name
        for name in names
        if is_companion(name) and not is_index(name) and folder / name not in weights and (folder / name).is_file()
    }
    if MISTRAL_CONFIG in found and not (folder / CONFIG).exists():
        config = read_json(folder / MISTRAL_CONFIG)
        if outdated := config.keys() & {"quantization", "quantization_config"}:
            kept = {key: value for key, value in config.items() if key not in outdated}
            found[MISTRAL_CONFIG] = json_bytes(kept)
    return found


def _walk(folder: Path, destination: Path) -> list[str]:
    names = []
    for root, folders, leaves in os.walk(folder):
        place = Path(root).relative_to(folder)
        folders[:] = [
            name
            for name in folders
            if is_companion((place / name).as_posix()) and Path(root, name).resolve() != destination.resolve()
        ]
        names += [(place / name).as_posix() for name in leaves]
    return sorted(names)
