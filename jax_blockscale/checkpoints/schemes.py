"""Reads from another tool's config which format a weight is in."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_blockscale import checks
from jax_blockscale.checkpoints import files
from jax_blockscale.checkpoints.conventions import COMPRESSED_FORMATS
from jax_blockscale.checkpoints.stored import Stored
from jax_blockscale.formats import SPECS, Format, Scale

Settings = dict[str, Any]

# By element and by the rows and columns of a block. One scale for a whole matrix is the same scale for each row.
_FORMATS: dict[tuple[str, Any], Format] = {
    ("fp4", (1, 32)): Format.MXFP4,
    ("fp4", (1, 16)): Format.NVFP4,
    ("fp6_e2m3", (1, 32)): Format.MXFP6_E2M3,
    ("fp6_e3m2", (1, 32)): Format.MXFP6_E3M2,
    ("fp8_e4m3", (1, 32)): Format.MXFP8_E4M3,
    ("fp8_e5m2", (1, 32)): Format.MXFP8_E5M2,
    ("fp8_e4m3", (1, 128)): Format.FP8_1X128,
    ("fp8_e4m3", (128, 128)): Format.FP8_128X128,
    ("fp8_e4m3", "channel"): Format.FP8_ROW,
    ("fp8_e4m3", "tensor"): Format.FP8_ROW,
}
_COMPRESSED_ELEMENTS = {4: "fp4", 6: "fp6_e2m3", 8: "fp8_e4m3"}
# The elements and group size that a name implies, where the config does not spell them out.
_COMPRESSED_DEFAULTS = {
    name: {"num_bits": SPECS[format].element.bits, "group_size": SPECS[format].block}
    for format, name in COMPRESSED_FORMATS.items()
    if SPECS[format].scale is not Scale.FLOAT32
}
_MODELOPT_ALGORITHMS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "nvfp4_awq", "nvfp4_svd"), ("fp4", 16)),
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), ("fp8_e4m3", None)),
    "w4a8_mxfp4_fp8": ("fp4", 32),
    "mxfp8": ("fp8_e4m3", 32),
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    method: str  # empty if no config says that anything is quantized
    settings: Settings
    dtype: np.dtype  # of the model

    @classmethod
    def of(cls, folder: Path) -> "Scheme":
        config = files.read_json(folder / files.CONFIG)
        config = _section(config, "text_config") | {key: value for key, value in config.items() if value is not None}
        settings = _section(config, "quantization_config")
        method = _word(settings, "quant_method").replace("_", "-")
        modelopt = _section(files.read_json(folder / files.MODELOPT_CONFIG), "quantization")
        if method.startswith("modelopt") or (not method and (modelopt or "quant_algo" in settings)):
            method, settings = "modelopt", modelopt | _section(settings, "quantization") | settings
        elif settings and not method:
            method = "compressed-tensors" if "config_groups" in settings else "(missing)"
        if "expert_dtype" in config:
            settings = {"expert_dtype": config["expert_dtype"]} | settings
        named = (_word(config, "dtype") or _word(config, "torch_dtype")).removeprefix("torch.")
        dtype = next((dtype for dtype in checks.FLOAT_DTYPES if dtype.name == named), checks.FLOAT_DTYPES[0])
        return cls(method, settings, dtype)

    def check_method(self) -> None:
        if self.method and self.method not in _READERS:
            raise ValueError(f"quant_method {self.method} is an unknown scheme; these are read: {', '.join(_READERS)}")

    def format(self, module: str, data: Stored, scales: Stored | None) -> Format:
        if not self.method:
            raise ValueError(f"it is quantized, but no quantization_config in a {files.CONFIG} beside it says how")
        try:
            return _READERS[self.method](self.settings, module, data, scales)
        except (AttributeError, OverflowError, TypeError, re.error) as error:
            raise ValueError(f"the {self.method} quantization_config is malformed: {error}") from error


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} in the config must be a JSON object, not {section!r}")
    return section


def _word(settings: Settings, key: str, default: str = "") -> str:
    return str(settings.get(key) or default).strip().lower()


def _format(element: str, block: Any) -> Format:
    block = tuple(block) if isinstance(block, list) else block
    if (element, block) not in _FORMATS:
        raise ValueError(f"{element} elements with one scale for each {block!r} are an unknown scheme")
    return _FORMATS[element, block]


def _gpt_oss(settings: Settings, module: str, data: Stored, scales: Stored | None) -> Format:
    return Format.MXFP4


def _fp8(settings: Settings, module: str, data: Stored, scales: Stored | None) -> Format:
    if data.dtype == np.int8:  # DeepSeek-V4's experts
        return _format(_word(settings, "expert_dtype", "fp4"), (1, 32))
    # Without the key, `weight_scale` is vLLM's one scale a tensor, and other names have transformers' default.
    default = None if scales is not None and scales.name.endswith("weight_scale") else (128, 128)
    return _format(f"fp8_{_word(settings, 'fmt', 'e4m3')}", settings.get("weight_block_size", default) or "tensor")


def _modelopt(settings: Settings, module: str, data: Stored, scales: Stored | None) -> Format:
    if _word(settings, "quant_algo") == "mixed_precision":
        layers = _section(settings, "quantized_layers")
        owners = [name for name in layers if f"{module}.".startswith(f"{name}.")]
        if not owners:
            raise ValueError(f"the config's quantized_layers does not list {module}")
        settings = layers[max(owners, key=len)]
    if (algorithm := _word(settings, "quant_algo")) not in _MODELOPT_ALGORITHMS:
        raise ValueError(f"ModelOpt's quant_algo {settings.get('quant_algo')} is an unknown scheme")
    element, group = _MODELOPT_ALGORITHMS[algorithm]
    return _format(element, "channel" if group is None else (1, settings.get("group_size") or group))


def _compressed_tensors(settings: Settings, module: str, data: Stored, scales: Stored | None) -> Format:
    if _section(settings, "transform_config"):
        raise ValueError("the config's transform_config rotates the weights, and no such transform is applied here")
    if _word(_section(settings, "sparsity_config"), "format", "dense") != "dense":
        raise ValueError("the config's sparsity_config stores the weights sparsely, which is not read here")
    groups = [group for group in _section(settings, "config_groups").values() if group.get("weights")] or [{}]
    formats = {_compressed_group(group, settings) for group in _groups_of(module, groups)}
    if len(formats) != 1:
        raise ValueError(f"the targets of the config's config_groups give {module} {len(formats)} formats, not one")
    return formats.pop()


def _groups_of(module: str, groups: list[Settings]) -> list[Settings]:
    """A target is a module's name, else a pattern, else a class, which a checkpoint does not record."""
    kinds: list[Callable[[str], Any]] = [
        lambda target: target == module,
        lambda target: target.startswith("re:") and re.match(target.removeprefix("re:"), module),
        lambda target: target.isidentifier() and target[0].isupper(),
    ]
    for matches in kinds:
        if matching := [group for group in groups if any(map(matches, group.get("targets") or ()))]:
            return matching
    return groups


def _compressed_group(group: Settings, settings: Settings) -> Format:
    implied = _COMPRESSED_DEFAULTS.get(_word(group, "format") or _word(settings, "format"), {})
    weights: Settings = implied | {key: value for key, value in _section(group, "weights").items() if value is not None}
    kind, bits = _word(weights, "type", "float" if implied else "int"), weights.get("num_bits", 8)
    if not weights.get("symmetric", True):
        raise ValueError(f"asymmetric {kind}{bits} weights are an unknown scheme")
    element = _COMPRESSED_ELEMENTS.get(bits, f"fp{bits}") if kind == "float" else f"{kind}{bits}"
    strategy = _word(weights, "strategy", "group" if weights.get("group_size", 0) > 0 else "tensor")
    if strategy in ("group", "tensor_group"):
        return _format(element, (1, weights.get("group_size")))
    return _format(element, weights.get("block_structure") if strategy == "block" else strategy)


def _quark(settings: Settings, module: str, data: Stored, scales: Stored | None) -> Format:
    by_name = [
        own for name, own in _section(settings, "layer_quant_config").items() if fnmatch.fnmatchcase(module, name)
    ]
    general = _section(settings, "layer_type_quant_config").get("Linear") or _section(settings, "global_quant_config")
    weight = (by_name[0] if by_name else general).get("weight")
    if not isinstance(weight, dict):
        raise ValueError(f"Quark weights quantized as {weight} are an unknown scheme")
    kind = _word(weight, "qscheme", "per_group").removeprefix("per_")
    axis, axes = weight.get("ch_axis"), {"group": (-1, 1), "channel": (-2, 0)}.get(kind)
    if axes and axis is not None and axis not in axes:
        raise ValueError(f"Quark's per_{kind} scales along ch_axis {axis} are an unknown scheme")
    if (scale := _word(weight, "scale_format", "e8m0")) not in ("e8m0", "float32"):
        raise ValueError(f"Quark's scale_format {scale} is an unknown scheme")
    blocks = {"group": (1, weight.get("group_size")), "block": weight.get("block_size")}
    return _format(_word(weight, "dtype"), blocks.get(kind, kind))


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss,
    "quark": _quark,
}
