"""Reads from another tool's config what the dtypes and shapes of its tensors cannot tell."""

import dataclasses
import fnmatch
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_blockscale import checks
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.folder import CONFIG, INTEGER_CONFIGS, MISTRAL_CONFIG, MODELOPT_CONFIG, read_json

Settings = dict[str, Any]


class Block(NamedTuple):
    """A `Block` describes the elements that share one scale."""

    element: str
    rows: int = 1
    columns: int | None = None  # None for a whole row, or for more: a whole matrix or stack

    @classmethod
    def of_integers(cls, bits: int, is_symmetric: bool, group_size: int) -> "Block":
        """Returns the block of a group of integers. A size below 1 stands for a whole row."""
        if not 0 < bits <= 32:
            raise TypeError(f"an integer cannot have {bits} bits")
        return cls(f"{'' if is_symmetric else 'u'}int{bits}", 1, group_size if group_size > 0 else None)

    @property
    def is_integer(self) -> bool:
        return bool(re.fullmatch(r"u?int[1-9]\d?", self.element))

    @property
    def has_zero_points(self) -> bool:
        return self.element.startswith("uint")

    @property
    def bits(self) -> int:
        return int(digits[0]) if (digits := re.search(r"[1-9]\d*", self.element)) else 8

    def __str__(self) -> str:
        extent = "row" if self.columns is None else f"{self.rows} x {self.columns}"
        return f"{self.element} elements with one scale for each {extent}"


_NVFP4, _MXFP4, _MXFP8 = Block("fp4", 1, 16), Block("fp4", 1, 32), Block("fp8", 1, 32)
_FP8_ROW, _FP8_SQUARE = Block("fp8"), Block("fp8", 128, 128)
# A file may hold these blocks even if no config declares them.
USUAL_BLOCKS = (
    *(_NVFP4, _MXFP4, Block("fp6_e2m3", 1, 32), Block("fp6_e3m2", 1, 32), _MXFP8, Block("fp8", 32, 32)),
    *(_FP8_ROW, Block("fp8", 1, 128), _FP8_SQUARE),
)
_COMPRESSED_ELEMENTS = {4: "fp4", 6: "fp6_e2m3", 8: "fp8"}
_MODELOPT_ALGORITHMS = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "nvfp4_svd"), _NVFP4),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "w4a8_nvfp4_fp8"), _MXFP4),
    **dict.fromkeys(("fp8", "w8a16_fp8", "fp8_per_channel_per_token"), _FP8_ROW),
    **dict.fromkeys(("fp8_block_scales", "fp8_pb_wo"), _FP8_SQUARE),
    "mxfp8": _MXFP8,
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A `Scheme` is a checkpoint's `quantization_config`, wherever it was put, and what its model's config adds."""

    method: str  # empty if no config says that anything is quantized
    settings: Settings
    dtype: np.dtype  # the model's dtype
    model_type: str
    metadata: Mapping[str, Any]  # the safetensors file's metadata

    @classmethod
    def of(cls, folder: Path, metadata: Mapping[str, Any]) -> "Scheme":
        config = read_json(folder / CONFIG)
        mistral = {} if config else read_json(folder / MISTRAL_CONFIG)
        config = _section(config, "text_config") | {key: value for key, value in config.items() if value is not None}
        settings = (
            _section(config, "quantization_config")
            or _section(mistral, "quantization_config")
            or _section(mistral, "quantization")
            or _embedded(metadata, "quantization_config")
        )
        method = _word(settings, "quant_method").replace("_", "-")
        modelopt = _section(read_json(folder / MODELOPT_CONFIG), "quantization")
        if method.startswith("modelopt") or (not method and (modelopt or "quant_algo" in settings)):
            method, settings = "modelopt", modelopt | _section(settings, "quantization") | settings
        elif method in ("", "awq", "gptq") and (beside := next(iter(integer_configs(folder).values()), None)):
            method, settings = method or beside["quant_method"], beside | settings
        elif settings and not method:
            signs = {"config_groups": "compressed-tensors", "qformat_weight": "mistral"}
            method = next((name for key, name in signs.items() if key in settings), "(missing)")
        named = (_word(config, "dtype") or _word(config, "torch_dtype")).removeprefix("torch.")
        dtype = next((dtype for dtype in checks.FLOAT_DTYPES if dtype.name == named), checks.FLOAT_DTYPES[0])
        return cls(method, settings, dtype, _word(config, "model_type"), metadata)

    def check_method(self) -> None:
        """Refuses a method that is not known, since it may have rotated or permuted its weights."""
        if self.method and self.method not in _READERS:
            raise ValueError(f"quant_method {self.method} is an unknown scheme; these are read: {', '.join(_READERS)}")

    def blocks(self, module: str) -> list[Block]:
        """Returns the blocks that the config declares, of which a module's tensors will show one."""
        try:
            return _READERS[self.method](self.settings, module) if self.method else []
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"the {self.method} quantization_config is malformed: {error}") from error

    @property
    def has_gptq_v2_zero_points(self) -> bool:
        """Says whether GPTQ's zero points are stored as they are, and not less one."""
        return _layouts(self.settings) == {"gptq_v2"}

    @property
    def is_by_gptqmodel(self) -> bool:
        return "gptqmodel" in _word(_section(self.settings, "meta"), "quantizer")

    @property
    def reorders_every_weight(self) -> bool:
        """Says whether every weight in groups needs a `g_idx`. Call it only once `blocks` has checked the config."""
        if self.method == "compressed-tensors":
            groups = (_section(group, "weights") for group in _section(self.settings, "config_groups").values())
            return all(_word(weights, "actorder") in ("true", "group", "dynamic") for weights in groups if weights)
        has_exceptions = self.settings.get("static_groups") or self.settings.get("dynamic")
        return self.method == "gptq" and _flag(self.settings, "desc_act", False) and not has_exceptions

    @property
    def has_exported_header(self) -> bool:
        """Says whether the file is ModelOpt's export for ComfyUI, which does not record if it swizzled the scales."""
        return self.method == "modelopt" and "quantization_config" in self.metadata

    @functools.cached_property  # the header lists every layer, and every layer asks
    def has_comfy_header(self) -> bool:
        return "layers" in _embedded(self.metadata, "_quantization_metadata")


def integer_configs(folder: Path) -> dict[str, Settings]:
    """Returns, by their names, the files in which AWQ or GPTQ describe a folder's weights, with `quant_method` set."""
    found = {}
    for name in INTEGER_CONFIGS:
        settings = read_json(folder / name)
        implied = "awq" if "w_bit" in settings else "gptq" if "bits" in settings else ""
        if (method := _word(settings, "quant_method", implied)) in ("awq", "gptq"):
            found[name] = settings | {"quant_method": method}
    return found


def _embedded(metadata: Mapping[str, Any], key: str) -> Settings:
    with about(f"the file's {key} is not valid JSON"):
        return _section({key: json.loads(str(metadata.get(key, "null")))}, key)


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} in the config must be a JSON object, not {section!r}")
    return section


def _word(settings: Settings, key: str, default: str = "") -> str:
    return str(settings.get(key) or default).strip().lower()


def _flag(settings: Settings, key: str, default: bool) -> bool:
    word = str(default if settings.get(key) is None else settings[key]).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError(f"{key} in the config must be true or false, not {settings[key]!r}")
    return word in ("true", "1")


def _integer(value: Any) -> int:
    """Reads a whole number, which tools that rewrite JSON may have turned into 16.0 or "16"."""
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", str(value).strip())):
        raise TypeError(f"{value!r} is not a whole number")
    return int(match[1])


def _block(element: str, sizes: Any) -> Block:
    if not isinstance(sizes, list | tuple) or len(sizes) != 2 or min(map(_integer, sizes)) < 1:
        raise TypeError(f"a block has two positive sizes, not {sizes!r}")
    return Block(element, *map(_integer, sizes))


def _fp8(settings: Settings, module: str) -> list[Block]:
    """Returns the block of an `fp8` config.

    Experts may have another format, under keys that differ from model to model. Their tensors show it.
    """
    sizes = settings.get("weight_block_size", (128, 128))
    return [_block("fp8", sizes) if sizes else _FP8_ROW]


def _layouts(settings: Settings) -> set[str]:
    """Returns what a config of AWQ or GPTQ calls its layout, under each of the keys that tools have used."""
    named = {_word(settings, key) for key in ("checkpoint_format", "format", "version")} - {""}
    return named | {"marlin"} if _flag(settings, "is_marlin_format", False) else named


def _check_layout(settings: Settings, method: str, known: tuple[str, ...]) -> None:
    if len(layouts := _layouts(settings)) > 1 or layouts.difference(known):
        found = " and ".join(sorted(layouts))
        raise ValueError(f"the config gives {method}'s layout as {found}, but only {' or '.join(known)} is read")
    if settings.get("rotation"):
        raise ValueError("the config's rotation needs the activations to be rotated too, which is not done here")


def _awq(settings: Settings, module: str) -> list[Block]:
    """Returns the blocks of an AWQ config. Its `gemm` layout stores zero points whatever `zero_point` says."""
    _check_layout(settings, "AWQ", ("gemm",))
    if _word(settings, "backend") == "llm-awq":
        raise ValueError("the config gives AWQ's layout as llm-awq, but only gemm is read")
    defaults = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)}
    return [
        Block.of_integers(_integer(own["bits"]), False, _integer(own["group_size"]))
        for own in _variants(defaults | settings)
    ]


def _gptq(settings: Settings, module: str) -> list[Block]:
    """Returns the blocks of a GPTQ config. If it has no `sym`, 4 bits keep their zero points, which is always right."""
    _check_layout(settings, "GPTQ", ("gptq", "gptq_v2"))
    return [
        Block.of_integers(bits := _integer(own["bits"]), _flag(own, "sym", bits != 4), _integer(own["group_size"]))
        for own in _variants({"group_size": -1} | settings)
    ]


def _variants(settings: Settings) -> list[Settings]:
    """Returns the settings, and each of GPTQModel's `dynamic` changes to them. A module's tensors show which it has."""
    return [settings, *(settings | changes for changes in _section(settings, "dynamic").values() if changes)]


def _mistral(settings: Settings, module: str) -> list[Block]:
    if _word(settings, "qformat_weight") != "fp8_e4m3":
        raise ValueError(f"Mistral's qformat_weight {settings['qformat_weight']} is an unknown scheme")
    if _word(settings, "qscheme_weight") != "block":
        return [_FP8_ROW]
    return [_block("fp8", [settings.get("block_size_out", 128), settings.get("block_size_in", 128)])]


def _modelopt(settings: Settings, module: str) -> list[Block]:
    if _word(settings, "quant_algo") == "mixed_precision":
        layers, parts = _section(settings, "quantized_layers"), module.split(".")
        owners = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        settings = next((layers[owner] for owner in owners if owner in layers), {})
    if not (algorithm := _word(settings, "quant_algo")):
        return []
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise ValueError(f"ModelOpt's quant_algo {settings['quant_algo']} is an unknown scheme")
    block, size = _MODELOPT_ALGORITHMS[algorithm], settings.get("group_size")
    if not size or block.columns is None:
        return [block]
    return [_block(block.element, [size if block.rows > 1 else 1, size]), block]


def _compressed_tensors(settings: Settings, module: str) -> list[Block]:
    """Returns the blocks of every group in a compressed-tensors config, first those that name `module` exactly.

    No group is ruled out: several groups' `targets` may match one module, and by names that the file does not use.
    """
    if _section(settings, "transform_config"):
        raise ValueError("the config's transform_config rotates the weights, and no such transform is applied here")
    if _word(_section(settings, "sparsity_config"), "format", "dense") != "dense":
        raise ValueError("the config's sparsity_config stores the weights sparsely, which is not read here")
    ranked = sorted(
        _section(settings, "config_groups").values(), key=lambda group: module not in group.get("targets", ())
    )
    groups = (_section(group, "weights") for group in ranked)
    implied = [Block("fp6_e2m3", 1, 32)] if _word(settings, "format").startswith("mxfp6") else []
    return [_compressed_block(weights) for weights in groups if weights] or implied


def _compressed_block(weights: Settings) -> Block:
    kind, bits = _word(weights, "type", "int"), _integer(weights.get("num_bits", 8))
    is_symmetric, size = _flag(weights, "symmetric", True), _integer(weights.get("group_size") or 0)
    if kind == "int" and _word(weights, "strategy") != "block":
        return Block.of_integers(bits, is_symmetric, size)
    if not is_symmetric:
        raise ValueError(f"asymmetric {kind}{bits} weights are an unknown scheme")
    element = _COMPRESSED_ELEMENTS.get(bits, f"fp{bits}") if kind == "float" else f"{kind}{bits}"
    if _word(weights, "strategy") == "block":
        return _block(element, weights.get("block_structure"))
    return _block(element, [1, size]) if size > 0 else Block(element)


def _quark(settings: Settings, module: str) -> list[Block]:
    by_name = [
        own for name, own in _section(settings, "layer_quant_config").items() if fnmatch.fnmatchcase(module, name)
    ]
    general = _section(settings, "layer_type_quant_config").get("Linear") or _section(settings, "global_quant_config")
    stages = (by_name[0] if by_name else general).get("weight")
    # A later stage may quantize the scales, as for NVFP4, or the elements again.
    listed: list[Any] = stages if isinstance(stages, list) and stages else [stages]
    weight, *later = listed
    if not isinstance(weight, dict) or not all(stage.get("is_scale_quant", True) for stage in later):
        raise ValueError(f"Quark weights quantized as {stages} are an unknown scheme")
    kind = _word(weight, "qscheme", "per_group").removeprefix("per_")
    axis, axes = weight.get("ch_axis"), {"group": (-1, 1), "channel": (-2, 0)}.get(kind)
    if axes and axis is not None and _integer(axis) not in axes:
        raise ValueError(f"Quark's per_{kind} scales along ch_axis {axis} are an unknown scheme")
    element = _word(weight, "dtype").removesuffix("_e4m3").removesuffix("_e5m2")
    sizes = {"group": [1, weight.get("group_size")], "block": weight.get("block_size")}
    return [_block(element, sizes[kind]) if kind in sizes else Block(element)]


_READERS: dict[str, Callable[[Settings, str], list[Block]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm-fp8": lambda settings, module: [_FP8_ROW],
    "fp8": _fp8,
    "gptq": _gptq,
    "jax-blockscale": lambda settings, module: [],  # beside another tool's file; ours describe themselves
    "mistral": _mistral,
    "modelopt": _modelopt,
    "mxfp4": lambda settings, module: [_MXFP4],
    "mxfp8": lambda settings, module: [_MXFP8],
    "quark": _quark,
}
