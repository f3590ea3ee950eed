"""Pairs the elements in other tools' safetensors files with their scales."""

import re

import numpy as np

from jax_blockscale.checkpoints import entries
from jax_blockscale.checkpoints.entries import Entry, TensorScale
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.schemes import Scheme
from jax_blockscale.checkpoints.stored import Stored
from jax_blockscale.formats import SPECS, Format

_BLOCKS = re.compile(r"(?P<key>.+)(?P<separator>[_.])blocks", re.DOTALL)
_WEIGHT = re.compile(r"(?P<prefix>(.*\.)?)weight(_packed)?", re.DOTALL)
_SCALE = re.compile(r"(.*[._])?weight_(scale|scale_2|scale_inv|global_scale)", re.DOTALL)
# What changes a layer's result, but has no place in a `QuantizedArray`.
_UNAPPLIED = (
    "pre_quant_scale",
    "svdquant_lora_a",
    "svdquant_lora_b",
    "input_rotation",
    "weight_zero_point",
    "weight_g_idx",
)


def pair(tensors: dict[str, Stored], scheme: Scheme) -> dict[str, Entry]:
    with about(next((name for name, tensor in tensors.items() if _may_be_codes(tensor)), "the checkpoint")):
        scheme.check_method()
    rest, paired = dict(tensors), {}  # each weight takes its tensors out of the rest
    for name, tensor in tensors.items():
        if name not in rest or _SCALE.fullmatch(name):
            continue
        with about(name):
            if found := _blocks(tensor, rest, scheme) or _weight(tensor, rest, scheme):
                key, entry = found
                del rest[name]
                if key in paired or key in rest:
                    raise ValueError(f"another tensor is also called {key}")
                paired[key] = entry
    for name, tensor in rest.items():
        if _is_scale(tensor, scheme):
            raise ValueError(f"{name} is a scale, but the checkpoint has no quantized weight that takes it")
    return paired | {name: entries.plain(tensor) for name, tensor in rest.items()}


def _may_be_codes(tensor: Stored) -> bool:
    return len(tensor.shape) >= 2 and (tensor.dtype.itemsize == 1 or tensor.dtype.kind in "iu")


def _is_scale(tensor: Stored, scheme: Scheme) -> bool:
    is_block_scale = bool(scheme.method) and tensor.name.endswith(("_scales", ".scales", ".scale"))
    return bool(_SCALE.fullmatch(tensor.name)) or (is_block_scale and tensor.dtype.itemsize == 1)


def _blocks(data: Stored, rest: dict[str, Stored], scheme: Scheme) -> tuple[str, Entry] | None:
    """gpt-oss's experts, which the original release stores with no config."""
    if not (match := _BLOCKS.fullmatch(data.name)) or data.dtype != np.uint8:
        return None
    scales_name = f"{match['key']}{match['separator']}scales"
    if len(data.shape) < 3 or data.shape[-1] != 16:
        if scales_name not in rest:
            return None
        raise ValueError(f"its shape is {data.shape}, but mxfp4 blocks are [..., rows, blocks, 16]")
    if scales_name not in rest:
        raise ValueError(f"its scales, {scales_name}, are missing")
    *rows, blocks, _ = data.shape
    type = entries.quantized_type(Format.MXFP4, (*rows, blocks * 32), scheme.dtype)
    return match["key"], entries.from_stored(type, data.with_last_two_merged(), rest.pop(scales_name))


def _weight(data: Stored, rest: dict[str, Stored], scheme: Scheme) -> tuple[str, Entry] | None:
    """A module's `weight`, or a parameter of another name, as stacked experts are."""
    match, is_packed = _WEIGHT.fullmatch(data.name), data.name.endswith("weight_packed")
    if not is_packed and (data.dtype.itemsize > 1 or data.dtype == np.bool_ or len(data.shape) < 2):
        return None
    prefix = match["prefix"] if match else f"{data.name}_"
    key = f"{prefix}weight" if match else data.name
    names = dict.fromkeys((f"{prefix}weight_scale", f"{key}_scale_inv", f"{prefix}scale"))
    present = [rest.pop(name) for name in names if name in rest]
    is_stack = len(data.shape) > 2 and data.name.endswith("_proj")
    if not present and not is_packed and not (scheme.method and (match or is_stack)):
        return None

    format = scheme.format(prefix[:-1], data, present[0] if present else None)
    if not present:
        raise ValueError(f"its scales are missing: there is no {' or '.join(names)}")
    if len(present) > 1:
        raise ValueError(f"it has two sets of scales, {present[0].name} and {present[1].name}")
    for suffix in _UNAPPLIED:
        if prefix + suffix in rest:
            raise ValueError(f"{prefix}{suffix} changes this layer's result, and is not applied here")
    (scales,), spec = present, SPECS[format]
    if len(data.shape) < 2 or data.shape[-1] * 8 % spec.element.bits:
        raise ValueError(f"its shape {data.shape} is not that of rows of whole {format} elements")
    if scheme.method == "modelopt" and len(data.shape) == 3:
        data, scales = data.transposed(), scales.transposed() if spec.block and len(scales.shape) == 3 else scales

    *rows, nbytes = data.shape
    type = entries.quantized_type(format, (*rows, nbytes * 8 // spec.element.bits), scheme.dtype)
    tensor_scale = _tensor_scale(prefix, rest, tuple(rows)) if format is Format.NVFP4 else None
    return key, entries.from_stored(type, data, scales, tensor_scale)


def _tensor_scale(prefix: str, rest: dict[str, Stored], rows_shape: tuple[int, ...]) -> TensorScale:
    multiplier, divisor = f"{prefix}weight_scale_2", f"{prefix}weight_global_scale"
    for name in (multiplier, divisor):
        if name in rest:
            return TensorScale.stored(rest.pop(name), rows_shape, is_divisor=name == divisor)
    raise ValueError(f"its tensor scale is missing: there is no {multiplier} or {divisor}")
