"""Pairs the elements in other tools' safetensors files with their scales."""

import collections
import re

import numpy as np

from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.stored import Stored
from jax_blockscale.checkpoints.layouts import entries, layers, pack_quantized, qweight, readings
from jax_blockscale.checkpoints.layouts.entries import UINT8, Entry, TensorScale
from jax_blockscale.checkpoints.layouts.readings import Known, Reading
from jax_blockscale.checkpoints.layouts.schemes import Scheme
from jax_blockscale.formats import SPECS, Format

_BLOCKS = re.compile(r"(?P<key>.+)(?P<separator>[_.])blocks", re.DOTALL)
_WEIGHT = re.compile(r"(?P<prefix>(.*\.)?)weight(_packed)?", re.DOTALL)
_WEIGHT_SCALE = re.compile(r"(.*[._])?(weight_(scale|scale_2|scale_inv|global_scale)|q?scale_weight)", re.DOTALL)
# These match the last part of a name under which any tool may keep a weight's codes, its scales, or other scales.
_ANY_CODES = re.compile(r"weight|kernel|data|^w(_q)?$", re.IGNORECASE)
_ANY_SCALE = re.compile(r"scal(e|ing)|absmax|^scb$", re.IGNORECASE)
_OTHER_SCALE = re.compile(r"input|output|act(_|iv|$)|cache|^[qkv]_scale$", re.IGNORECASE)
# These tensors change a layer's result, so a weight whose format has no place for them is refused.
_UNAPPLIED = (
    "pre_quant_scale",
    "svdquant_lora_a",
    "svdquant_lora_b",
    "input_rotation",
    "weight_zero_point",
    "weight_g_idx",
)


def pair(tensors: dict[str, Stored], scheme: Scheme) -> dict[str, Entry]:
    """Returns an entry for each quantized weight with its scales, and a plain entry for every other tensor."""
    codes = [tensor for tensor in tensors.values() if tensor.may_be_codes and not _WEIGHT_SCALE.fullmatch(tensor.name)]
    with about(codes[0].name if codes else "the checkpoint"):
        scheme.check_method()
    rest, paired = dict(tensors), {}  # each weight takes its tensors out of the rest
    for tensor in codes:
        if tensor.name not in rest:
            continue
        with about(tensor.name):
            found = _gpt_oss(tensor, rest, scheme) or _integers(tensor, rest, scheme)
            if found := found or _weight(tensor, rest, tensors, scheme):
                key, entry = found
                rest.pop(tensor.name, None)
                if key in paired or key in rest:
                    raise ValueError(f"another tensor is also called {key}")
                paired[key] = entry
    _check_unpaired(rest, scheme)
    return paired | {name: entries.plain(tensor) for name, tensor in rest.items()}


def _check_unpaired(rest: dict[str, Stored], scheme: Scheme) -> None:
    """Refuses codes beside what looks like their scale, under any tool's names, and scales without their codes."""
    scales = collections.defaultdict(list)
    for name in rest:
        module, _, leaf = name.rpartition(".")
        if _ANY_SCALE.search(leaf) and not _OTHER_SCALE.search(leaf):
            scales[module].append(name)
    for name, tensor in rest.items():
        module, _, leaf = name.rpartition(".")
        if tensor.may_be_codes and not _ANY_SCALE.search(leaf):
            beside = (each for each in scales[module] if _ANY_CODES.search(leaf) or each.startswith(name))
            if scale := next(beside, None) or next(iter(scales[name]), None):
                raise ValueError(f"{name}: {scale} looks like its scale, but the two are in an unknown scheme")
    for name, tensor in rest.items():
        is_block_scale = (
            scheme.method and name.endswith(("_scales", ".scales", ".scale")) and tensor.dtype.itemsize == 1
        )
        is_group_scale = scheme.method in qweight.METHODS and name.endswith(".scales")
        if is_block_scale or is_group_scale or _WEIGHT_SCALE.fullmatch(name):
            raise ValueError(f"{name} is a scale, but the checkpoint has no quantized weight that takes it")


def _gpt_oss(data: Stored, rest: dict[str, Stored], scheme: Scheme) -> tuple[str, Entry] | None:
    """Pairs gpt-oss's experts, which the original release stores with no config."""
    if not (match := _BLOCKS.fullmatch(data.name)) or data.dtype != UINT8:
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


def _integers(data: Stored, rest: dict[str, Stored], scheme: Scheme) -> tuple[str, Entry] | None:
    """Pairs integers that are packed in words: compressed-tensors', AWQ's or GPTQ's."""
    leaf = data.name.rpartition(".")[2]
    prefix = data.name.removesuffix(leaf)
    if leaf == "weight_packed" and data.dtype == np.int32:
        entry = pack_quantized.entry(f"{prefix}weight", rest, scheme)
    elif leaf == "qweight" and (scheme.method in qweight.METHODS or f"{prefix}qzeros" in rest):
        entry = qweight.entry(prefix, rest, scheme)
    else:
        return None
    _check_all_applied(prefix, rest)
    return f"{prefix}weight", entry


def _check_all_applied(prefix: str, rest: dict[str, Stored]) -> None:
    for suffix in _UNAPPLIED:
        if prefix + suffix in rest:
            raise ValueError(f"{prefix}{suffix} changes this layer's result, and is not applied here")


def _weight(
    data: Stored, rest: dict[str, Stored], tensors: dict[str, Stored], scheme: Scheme
) -> tuple[str, Entry] | None:
    """Pairs a module's `weight`, or a parameter of another name, as stacked experts are."""
    match, is_packed = _WEIGHT.fullmatch(data.name), data.name.endswith("weight_packed")
    if not is_packed and (data.dtype.itemsize > 1 or len(data.shape) < 2):
        return None
    prefix = match["prefix"] if match else f"{data.name}_"
    key = f"{prefix}weight" if match else data.name
    names = [
        f"{key}_scale_inv",
        *(prefix + name for name in ("weight_scale", "scale", "qscale_weight", "scale_weight")),
    ]
    present = [rest.pop(name) for name in names if name in rest]
    is_stack = len(data.shape) == 3 and not match
    if not present and not is_packed and not (scheme.method and (match or (is_stack and key.endswith("_proj")))):
        return None

    blocks = scheme.blocks(prefix[:-1])
    if not present:
        raise ValueError(f"its scales are missing: there is no {' or '.join(names[:2])}")
    if len(present) > 1:
        raise ValueError(f"it has two sets of scales, {present[0].name} and {present[1].name}")
    _check_all_applied(prefix, rest)
    if len(data.shape) < 2:
        raise ValueError(f"its shape {data.shape} is not that of a matrix")

    # ComfyUI's marker says how the bytes are laid out, which no longer holds once they have been read.
    is_comfy = (rest.pop(f"{prefix}comfy_quant", None) or scheme.has_comfy_header) and not scheme.has_exported_header
    known = Known(
        blocks,
        _is_inputs_first(data, tensors, scheme) if is_stack else False,
        True if is_comfy else _is_swizzled(scheme),
        has_power_of_two_scales=str(scheme.settings.get("scale_fmt")).lower() == "ue8m0",
    )
    reading = readings.choose(data, present[0], known)
    tensor_scale = _tensor_scale(prefix, rest, reading.shape[:-1]) if reading.format is Format.NVFP4 else None
    swaps_nibbles = bool(is_comfy or scheme.settings.get("swap_weight_nibbles"))
    return key, _entry(reading, known, scheme.dtype, tensor_scale, swaps_nibbles)


def _is_inputs_first(stack: Stored, tensors: dict[str, Stored], scheme: Scheme) -> bool | None:
    """Says whether a stack of experts is stored as [E, K, N], or returns None if nothing shows it."""
    pair = [tensors.get(name) for name in layers.stacks_beside(stack.name)]
    shapes = (each.shape for each in pair if each and each.dtype.kind not in "iu")  # packing would hide the sizes
    if (shown := layers.are_inputs_first(*shapes)) is not None:
        return shown
    # These two tools write stacks under such names only for Llama 4 and gpt-oss.
    is_possible = not scheme.model_type or layers.stores_inputs_first(scheme.model_type)
    return True if scheme.method in ("modelopt", "fbgemm-fp8") and is_possible else None


def _is_swizzled(scheme: Scheme) -> bool | None:
    """Says whether the scales are swizzled, as SGLang's configs record, or returns None if that is unknown."""
    layout = scheme.settings.get("checkpoint_weight_scale_layout")
    return None if layout is None and scheme.has_exported_header else layout == "swizzled"


def _entry(
    reading: Reading, known: Known, dtype: np.dtype, tensor_scale: TensorScale | None, swaps_nibbles: bool
) -> Entry:
    assert reading.format is not None
    spec = SPECS[reading.format]
    # ModelOpt runs MX blocks along a stack's last axis even where that is N.
    is_along_n = known.is_inputs_first and not reading.data.is_transposed and spec.is_mx
    type = entries.quantized_type(reading.format, reading.shape, dtype, axis=-2 if is_along_n else -1)

    def read() -> tuple[np.ndarray, np.ndarray]:
        data = reading.data.read().view(UINT8)
        return data << 4 | data >> 4 if swaps_nibbles and spec.element.bits == 4 else data, reading.read_scales()

    entry = entries.quantized(type, read, tensor_scale)
    return entry._replace(has_one_scale=reading.scales.size == 1) if spec.block is None else entry


def _tensor_scale(prefix: str, rest: dict[str, Stored], rows_shape: tuple[int, ...]) -> TensorScale:
    multiplier, divisor = f"{prefix}weight_scale_2", f"{prefix}weight_global_scale"
    for name in (multiplier, divisor):
        if name in rest:
            return TensorScale.stored(rest.pop(name), rows_shape, is_divisor=name == divisor)
    raise ValueError(f"its tensor scale is missing: there is no {multiplier} or {divisor}")
