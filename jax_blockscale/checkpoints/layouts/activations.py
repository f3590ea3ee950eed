"""Handles the calibrated scales of activations and of the KV cache, which a config must declare if a file has them."""

import re
from collections.abc import Mapping
from typing import Any

from jax_blockscale import checks
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.checkpoints.layouts.manifest import UNREAD, Alias
from jax_blockscale.formats import Format

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
DYNAMIC_FP8 = _FP8 | {"strategy": "token", "dynamic": True}
_STATIC_FP8 = _FP8 | {"strategy": "tensor", "dynamic": False}
_NVFP4 = _FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": "local"}
_DIVISOR = "input_global_scale"
# compressed-tensors' own name comes first. The others are Mistral's, transformers', ComfyUI's and Quark's.
_FP8_MULTIPLIERS = ("input_scale", "qscale_act", "activation_scale", "scale_input")
_MULTIPLIERS = (*_FP8_MULTIPLIERS, "input_scale_2")
# Beside a weight of another format, such a scale is left over from before it was quantized again.
_NAMES = {
    Format.NVFP4: (_DIVISOR, "input_scale", "input_scale_2"),
    **dict.fromkeys((Format.MXFP4, Format.FP8_ROW, Format.FP8_1X128, Format.FP8_128X128), _FP8_MULTIPLIERS),
}
_KEY_SCALE = re.compile(r"(attn|attention|k_proj)\.k_scale\Z")
_FORMAT_SPECIFIC = re.compile(
    rf"{'|'.join(_MULTIPLIERS)}|(in|out)put_((global_)?scale(_2|_ub)?|zero_point)|weight_shape"
)


def input_scale(weight: str, entries: Mapping[str, Entry]) -> str | None:
    """Names the one calibrated scale of a quantized weight's inputs, if it has one."""
    names = (f"{weight.removesuffix('.weight')}.{leaf}" for leaf in _NAMES.get(entries[weight].type.format, ()))
    return next((name for name in names if name in entries and _is_one_float(entries[name])), None)


def declaration(format: Format) -> dict[str, Any]:
    """Returns compressed-tensors' `input_activations` for a module in `format` that has a calibrated scale."""
    return _NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"} if format is Format.NVFP4 else _STATIC_FP8


def alias(name: str, entry: Entry, format: Format) -> Alias | None:
    """Says how to store an input's scale as compressed-tensors expects it, or returns None if it is so already."""
    module, _, leaf = name.rpartition(".")
    stored = f"{module}.{_DIVISOR if format is Format.NVFP4 else _MULTIPLIERS[0]}"
    if (name, entry.type.shape) == (stored, (1,)):
        return None
    is_inverted = format is Format.NVFP4 and leaf != _DIVISOR
    return Alias(stored, entry.type.shape, entry.type.dtype.name, UNREAD if is_inverted else None)


def cache_declaration(entries: Mapping[str, Entry]) -> dict[str, Any] | None:
    """Returns compressed-tensors' `kv_cache_scheme`, if the checkpoint has scales for the cache."""
    scales = [entry for name, entry in entries.items() if _KEY_SCALE.search(name)]
    if not scales:
        return None
    return _STATIC_FP8 if all(map(_is_one_float, scales)) else _STATIC_FP8 | {"strategy": "attn_head"}


def weight_of(name: str) -> list[str]:
    """Names the weights that a tensor may belong to, if it has a meaning only beside a weight in a given format."""
    module, _, leaf = name.rpartition(".")
    if _FORMAT_SPECIFIC.fullmatch(leaf):
        return [f"{module}.weight"]
    return [name.removesuffix(f"_{each}") for each in _MULTIPLIERS if name.endswith(f"_{each}")]  # stacked experts


def _is_one_float(entry: Entry) -> bool:
    return not entry.is_quantized and entry.type.size == 1 and entry.type.dtype in checks.FLOAT_DTYPES
