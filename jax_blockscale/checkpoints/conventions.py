"""The names, dtypes and configs under which other tools expect each format."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_blockscale.checkpoints.entries import Entry
from jax_blockscale.checkpoints.manifest import Record, as_bits
from jax_blockscale.formats import SPECS, Format, Scale

Config = dict[str, Any]

COMPRESSED_FORMATS = {
    Format.NVFP4: "nvfp4-pack-quantized",
    Format.MXFP4: "mxfp4-pack-quantized",
    Format.MXFP6_E2M3: "mxfp6-pack-quantized",
    Format.MXFP8_E4M3: "mxfp8-quantized",
    **dict.fromkeys((Format.FP8_1X128, Format.FP8_128X128, Format.FP8_ROW), "float-quantized"),
}


class Convention(NamedTuple):
    record: Callable[[str, Entry], Record | None]  # None if it has no place for such a tensor
    # From the format of each quantized module, and the other modules that have a matrix.
    config: Callable[[dict[str, Format], list[str]], Config]


def describe(entries: Mapping[str, Entry]) -> tuple[dict[str, Record], Config | None]:
    """How to store each quantized tensor, and the `quantization_config`, which can name only one convention."""
    quantized = {name: entry for name, entry in entries.items() if entry.is_quantized}
    if not quantized:
        return {}, None
    formats = {name.removesuffix(".weight"): entry.type.format for name, entry in quantized.items()}
    matrices = [name for name, entry in entries.items() if name.endswith(".weight") and entry.type.ndim == 2]
    # A head that is tied to the embedding is a layer with no tensor.
    plain = sorted({"lm_head", *(name.removesuffix(".weight") for name in matrices)} - formats.keys())
    for convention in _CONVENTIONS:
        records = {name: record for name, entry in quantized.items() if (record := convention.record(name, entry))}
        if len(records) == len(quantized):
            return records, convention.config(formats, plain)
    return {name: _first_that_fits(name, entry) for name, entry in quantized.items()}, {
        "quant_method": "jax_blockscale"
    }


def _first_that_fits(name: str, entry: Entry) -> Record:
    fitting = (record for convention in _CONVENTIONS if (record := convention.record(name, entry)))
    tensor_scale = f"{name}_tensor_scale" if entry.type.format is Format.NVFP4 else None
    return next(fitting, _record(entry, f"{name}_data", f"{name}_scales", tensor_scale))


def _record(entry: Entry, *names: Any) -> Record:
    q = entry.type
    return Record(q.format.value, q._stored_shape, q.axis, q.dtype.name, *names)


def _is_linear(name: str, entry: Entry) -> bool:
    return name.endswith(".weight") and entry.type.ndim == 2 and entry.type.axis == -1


def _has_whole_blocks(entry: Entry) -> bool:
    length = entry.type.shape[-1]
    return SPECS[entry.type.format].capacity(length) == length


def _gpt_oss(name: str, entry: Entry) -> Record | None:
    q = entry.type
    fits = q.format is Format.MXFP4 and q.ndim == 3 and q.axis == -1 and _has_whole_blocks(entry)
    return _record(entry, f"{name}_blocks", f"{name}_scales")._replace(has_block_axis=True) if fits else None


def _gpt_oss_config(formats: dict[str, Format], plain: list[str]) -> Config:
    return {"quant_method": "mxfp4", "modules_to_not_convert": plain}


def _block_fp8(name: str, entry: Entry) -> Record | None:
    fits = entry.type.format is Format.FP8_128X128 and _is_linear(name, entry)
    return _record(entry, name, f"{name}_scale_inv") if fits else None


def _block_fp8_config(formats: dict[str, Format], plain: list[str]) -> Config:
    scheme = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"quant_method": "fp8", **scheme, "modules_to_not_convert": plain}


def _compressed_tensors(name: str, entry: Entry) -> Record | None:
    format = entry.type.format
    if format not in COMPRESSED_FORMATS or not _is_linear(name, entry):
        return None
    if format is not Format.FP8_128X128 and not _has_whole_blocks(entry):
        return None
    names = name if SPECS[format].element.bits == 8 else f"{name}_packed", f"{name}_scale"
    if format is not Format.NVFP4:
        return _record(entry, *names)
    # The multiplier is filled in once the tensor has been read.
    return _record(entry, *names, f"{name}_global_scale", as_bits(np.nan)) if entry.has_one_tensor_scale else None


def _compressed_tensors_config(formats: dict[str, Format], plain: list[str]) -> Config:
    groups = [
        {
            "format": COMPRESSED_FORMATS[format],
            "targets": [module for module, own in formats.items() if own is format],
            "weights": _compressed_weights(format),
            "input_activations": None,
        }
        for format in sorted(set(formats.values()))
    ]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": plain,
    }


def _compressed_weights(format: Format) -> Config:
    spec = SPECS[format]
    weights = {"type": "float", "num_bits": spec.element.bits, "symmetric": True, "dynamic": False}
    if spec.block is None:
        return weights | {"strategy": "channel"}
    if spec.block_rows > 1:
        return weights | {"strategy": "block", "block_structure": [spec.block_rows, spec.block]}
    weights |= {"strategy": "group", "group_size": spec.block}
    if spec.scale is Scale.E4M3:
        return weights | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    return weights | ({"scale_dtype": "torch.uint8"} if spec.scale is Scale.E8M0 else {})


_CONVENTIONS = (
    Convention(_gpt_oss, _gpt_oss_config),
    Convention(_block_fp8, _block_fp8_config),
    Convention(_compressed_tensors, _compressed_tensors_config),
)
