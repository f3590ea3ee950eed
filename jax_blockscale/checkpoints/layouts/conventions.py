"""Chooses the names, dtypes and config under which other tools expect each format.

A convention is one tool's way of storing weights: gpt-oss's, DeepSeek's block FP8, or compressed-tensors'. If none of
them holds all the quantized tensors, the checkpoint is private, and only this package reads it.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_blockscale.array import storage
from jax_blockscale.checkpoints.layouts import activations, layers, targets
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.checkpoints.layouts.manifest import UNREAD, Alias, Record
from jax_blockscale.formats import SPECS, Format, Scale

Config = dict[str, Any]

PRIVATE = "jax_blockscale"
COMPRESSED_FORMATS = {
    Format.NVFP4: "nvfp4-pack-quantized",
    Format.MXFP4: "mxfp4-pack-quantized",
    Format.MXFP6_E2M3: "mxfp6-pack-quantized",
    Format.MXFP8_E4M3: "mxfp8-quantized",
    **dict.fromkeys((Format.FP8_1X128, Format.FP8_128X128, Format.FP8_ROW), "float-quantized"),
    **{format: "pack-quantized" for format, spec in SPECS.items() if spec.is_integer},
}
# These keys of a replaced `quantization_config` described only the tensors that were replaced.
_OUTDATED = (
    *("ignored_layers", "modules_to_convert", "scale_fmt", "expert_dtype", "store_dtype", "moe_quant_algo"),
    *("quant_algo", "quantized_layers", "group_size", "global_compression_ratio"),
    *("transform_config", "sparsity_config"),
)


class Model(NamedTuple):
    """A `Model` is the tensors that are to be stored, and the config that they go with."""

    entries: Mapping[str, Entry]
    config: Config

    @property
    def quantized(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if entry.is_quantized}

    def modules(self) -> tuple[set[str], set[str]]:
        """Names the modules that have only plain matrices, and those that have a quantized one."""
        plain, quantized = layers.tied_heads(self.config), set()
        for name, entry in self.entries.items():
            module, _, leaf = name.rpartition(".")
            if entry.is_quantized:
                quantized.add(module)
            elif (entry.type.ndim == 2 and leaf == "weight") or (entry.type.ndim == 3 and "expert" in module):
                plain.add(module)
            elif entry.type.ndim == 3 and "moe." in name:  # transformers gathers such stacks into one module
                plain.add(f"{module.rpartition('.')[0]}.experts")
        # A config that skips a module skips its children too, so no parent of a quantized module may count as plain.
        holders = {module[: dot.start()] for module in quantized for dot in re.finditer(r"\.|$", module)}
        return plain - holders - {""}, quantized

    def earlier(self, method: str) -> Config:
        """Returns what still holds of the config's own `quantization_config`, if that has the same method."""
        old = self.config.get("quantization_config")
        if not isinstance(old, dict) or old.get("quant_method") != method:
            return {}
        return {key: value for key, value in old.items() if key not in _OUTDATED or not value}


class Description(NamedTuple):
    """A `Description` has the `quantization_config`, and says how to store quantized tensors and activation scales."""

    records: dict[str, Record]
    aliases: dict[str, Alias]
    scheme: Config | None

    @property
    def is_private(self) -> bool:
        return self.scheme is not None and self.scheme["quant_method"] == PRIVATE


class Convention(NamedTuple):
    """A `Convention` is one tool's way of storing quantized weights."""

    record: Callable[[str, Model], Record | None]  # returns None if there is no place for the tensor
    describe: Callable[[dict[str, Record], Model], Description]


def describe(model: Model, *, is_private: bool = False) -> Description:
    """Describes a model by the first convention that holds every quantized tensor, since a config can name only one."""
    quantized = model.quantized
    if not quantized:
        return Description({}, {}, None)
    for convention in () if is_private else _CONVENTIONS:
        records = {name: record for name in quantized if (record := convention.record(name, model))}
        if len(records) == len(quantized):
            return convention.describe(records, model)
    return Description({name: _first_that_fits(name, model) for name in quantized}, {}, {"quant_method": PRIVATE})


def has_public_scheme(model: Model) -> bool:
    """Says whether one of other tools' conventions has a place for every quantized tensor."""
    return any(all(convention.record(name, model) for name in model.quantized) for convention in _CONVENTIONS)


def is_public(name: str, model: Model) -> bool:
    """Says whether some other tool's convention has a place for the quantized tensor `name`."""
    return any(convention.record(name, model) for convention in _CONVENTIONS)


def _first_that_fits(name: str, model: Model) -> Record:
    """Returns a tensor's record in a private checkpoint: by any convention that holds it, or else by our own names."""
    fitting, entry = (record for each in _CONVENTIONS if (record := each.record(name, model))), model.entries[name]
    tensor_scale = f"{name}_tensor_scale" if entry.type.format is Format.NVFP4 else None
    suffixes = ("packed", "scale") if SPECS[entry.type.format].is_integer else ("data", "scales")
    return next(fitting, _record(entry, *(f"{name}_{suffix}" for suffix in suffixes), tensor_scale))


def _record(entry: Entry, *names: Any) -> Record:
    q, fields = entry.type, storage.fields(storage.without_order(entry.type))
    record = Record(q.format.value, storage.shape(q), fields.get("axis", -1), q.dtype.name, *names)
    is_float16 = storage.spec(q).scale is Scale.FLOAT16
    return record._replace(view=fields.get("view"), has_order=q.order is not None, has_float16_scales=is_float16)


def _is_linear(name: str, entry: Entry) -> bool:
    return name.endswith(".weight") and entry.type.ndim == 2 and _is_as_stored(entry)


def _is_stack(entry: Entry) -> bool:
    return entry.type.ndim == 3 and _is_as_stored(entry)


def _is_as_stored(entry: Entry) -> bool:
    """Says whether an array is its stored matrices. Other tools would take any view of those for the matrices."""
    return entry.type.axis == -1 and not storage.has_view(entry.type)


def _has_whole_blocks(entry: Entry) -> bool:
    length = entry.type.shape[-1]
    return SPECS[entry.type.format].capacity(length) == length


def _gpt_oss(name: str, model: Model) -> Record | None:
    entry = model.entries[name]
    fits = entry.type.format is Format.MXFP4 and _is_stack(entry) and _has_whole_blocks(entry)
    if not fits or layers.model_type(model.config) not in ("", "gpt_oss"):
        return None
    return _record(entry, f"{name}_blocks", f"{name}_scales")._replace(has_block_axis=True)


def _describe_gpt_oss(records: dict[str, Record], model: Model) -> Description:
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": targets.not_converting(*model.modules())}
    return Description(records, {}, model.earlier("mxfp4") | scheme)


def _block_fp8(name: str, model: Model) -> Record | None:
    entry = model.entries[name]
    is_outputs_first = not layers.stores_inputs_first(layers.model_type(model.config))
    is_experts = (
        _is_stack(entry) and is_outputs_first and name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
    )
    fits = entry.type.format is Format.FP8_128X128 and (_is_linear(name, entry) or is_experts)
    return _record(entry, name, f"{name}_scale_inv") if fits else None


def _describe_block_fp8(records: dict[str, Record], model: Model) -> Description:
    plain, quantized = model.modules()
    is_static = any(activations.input_scale(name, model.entries) for name in records)
    scheme = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": targets.not_converting(plain, quantized),
    }
    return Description(records, {}, model.earlier("fp8") | scheme)


def _compressed_tensors(name: str, model: Model) -> Record | None:
    entry = model.entries[name]
    format = entry.type.format
    if format not in COMPRESSED_FORMATS or not _is_linear(name, entry):
        return None
    if format is not Format.FP8_128X128 and not _has_whole_blocks(entry):
        return None
    if SPECS[format].is_integer:
        return _record(entry, f"{name}_packed", f"{name}_scale")
    names = name if SPECS[format].element.bits == 8 else f"{name}_packed", f"{name}_scale"
    if format is Format.NVFP4:
        return _record(entry, *names, f"{name}_global_scale", UNREAD) if entry.has_one_scale else None
    # vLLM takes experts with calibrated inputs only if their weights have one scale each.
    is_calibrated = activations.input_scale(name, model.entries) is not None
    return _record(entry, *names)._replace(is_per_tensor=entry.has_one_scale and is_calibrated)


def _describe_compressed_tensors(records: dict[str, Record], model: Model) -> Description:
    earlier, aliases = model.earlier("compressed-tensors"), {}
    schemes: dict[str, Config] = {}
    for name, record in records.items():
        module, format = name.removesuffix(".weight"), Format(record.format)
        weights = _compressed_weights(record)
        inputs = _dynamic_inputs(weights, earlier)
        if scale := activations.input_scale(name, model.entries):
            inputs = activations.declaration(format)
            if alias := activations.alias(scale, model.entries[scale], format):
                aliases[scale] = alias
        elif format is Format.FP8_ROW and layers.experts_of(module):  # vLLM needs FP8 inputs for such experts
            inputs = activations.DYNAMIC_FP8
        schemes[module] = {"format": COMPRESSED_FORMATS[format], "weights": weights, "input_activations": inputs}

    plain, quantized = model.modules()
    formats, cache = {scheme["format"] for scheme in schemes.values()}, activations.cache_declaration(model.entries)
    scheme = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": _config_groups(schemes, plain),
        "ignore": targets.ignoring(plain, quantized),
        "kv_cache_scheme": cache and (earlier.get("kv_cache_scheme") or cache),
    }
    return Description(records, aliases, earlier | scheme)


def _config_groups(schemes: dict[str, Config], plain: set[str]) -> dict[str, Config]:
    """Groups modules by their schemes. The most common one targets the class, which no renaming can break."""
    members: dict[str, list[str]] = {}
    for module, scheme in schemes.items():
        members.setdefault(json.dumps(scheme), []).append(module)
    ordered = sorted(members.values(), key=lambda modules: -sum(not layers.experts_of(each) for each in modules))
    groups = {}
    for number, modules in enumerate(ordered):
        named = [module for module in modules if number or layers.kind_by_name(module)]
        own = targets.targeting(named, (plain | schemes.keys()) - set(modules))
        groups[f"group_{number}"] = {"targets": own if number else ["Linear", *own], **schemes[modules[0]]}
    return groups


def _dynamic_inputs(weights: Config, earlier: Config) -> Config | None:
    """Returns how the earlier config quantized the inputs of such weights at run time, which no tensor shows."""
    groups = earlier.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": dict(old), "input_activations": {"dynamic": True} as inputs} if all(
                old.get(key) == weights.get(key) for key in ("type", "num_bits", "group_size", "block_structure")
            ):
                return dict(inputs)
    return None


def _compressed_weights(record: Record) -> Config:
    spec = SPECS[Format(record.format)]
    weights = {"type": "float", "num_bits": spec.element.bits, "symmetric": True, "dynamic": False}
    if spec.block is None:
        return weights | {"strategy": "tensor" if record.is_per_tensor else "channel"}
    if spec.block_rows > 1:
        return weights | {"strategy": "block", "block_structure": [spec.block_rows, spec.block]}
    weights |= {"strategy": "group", "group_size": spec.block}
    if spec.is_integer:
        # A reader that does not apply `weight_g_idx` refuses this `actorder`, where it would misread the file.
        actorder = {"actorder": "group"} if record.has_order else {}
        return weights | {"type": "int", "symmetric": not spec.has_zero_points} | actorder
    if spec.has_tensor_scale:
        return weights | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    return weights | ({"scale_dtype": "torch.uint8"} if spec.is_mx else {})


_CONVENTIONS = (
    Convention(_gpt_oss, _describe_gpt_oss),
    Convention(_block_fp8, _describe_block_fp8),
    Convention(_compressed_tensors, _describe_compressed_tensors),
)
