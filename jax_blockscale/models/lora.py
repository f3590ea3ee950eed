"""Adds low-rank adapters (LoRA) to a model's linear layers, merges them, and stores them in PEFT's layout."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.decoder import Decoder
from jax_blockscale.models.layers.linear import Adapter, Linear
from jax_blockscale.models.saving import on_host
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import values_of

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(?P<module>.*)\.lora_(?P<factor>[AB])\.weight")
# These keys are applied, or matter only to training, or have their whole effect in which tensors the file has.
_KNOWN_KEYS = {
    *("peft_type", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("task_type", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}


class Target(NamedTuple):
    """A `Target` is one of a checkpoint's linear layers: a name within a `Linear`, which may join several."""

    layer: Linear
    name: str

    @property
    def inputs(self) -> int:
        return int(self.layer.kernel.get_value().shape[0])

    @property
    def outputs(self) -> int:
        return self.layer.columns.widths[self.layer.names.index(self.name)]

    @property
    def adapter(self) -> Adapter | None:
        return self.layer.adapters.get(self.name)


def targets_of(decoder: Decoder) -> dict[str, Target]:
    """Returns the layers that can take an adapter, by their names in transformers."""
    return {
        _renamed(root + name): Target(layer, name)
        for root, part in decoder.parts()
        for _, layer in nnx.iter_modules(part)
        if isinstance(layer, Linear)
        for name in layer.names
    }


def adapters_of(decoder: Decoder) -> dict[str, Adapter]:
    return {module: target.adapter for module, target in targets_of(decoder).items() if target.adapter is not None}


def add(decoder: Decoder, rank: int, alpha: float, names: Collection[str] | None, seed: int) -> None:
    """Adds adapters that change nothing yet. As in PEFT, a name stands for the modules whose names end in it."""
    if adapters_of(decoder):
        raise ValueError("the model has adapters already; merge them first")
    targets = targets_of(decoder)
    if names is not None:
        matches = {name: [module for module in targets if f".{module}".endswith(f".{name}")] for name in names}
        if not all(matches.values()) or not matches:
            known = ", ".join(sorted({module.rpartition(".")[2] for module in targets}))
            raise ValueError(f"each of targets={list(names)!r} must name linear layers of the blocks: {known}")
        targets = {module: targets[module] for modules in matches.values() for module in modules}

    def adapter(target: Target, key: jax.Array) -> Adapter:
        bound = target.inputs**-0.5
        a = jax.random.uniform(key, (target.inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((rank, target.outputs), jnp.float32)
        return Adapter(decoder.placement.put(a), decoder.placement.put(b), alpha)

    keys = zip(sorted(targets), jax.random.split(jax.random.key(seed), len(targets)), strict=True)
    _attach(decoder, {module: adapter(targets[module], key) for module, key in keys})


def merge(decoder: Decoder) -> None:
    """Adds the adapters to their weights, which become plain: rounding to 4 bits again would lose most of an update."""
    _require_adapters(decoder)
    for layer, _ in targets_of(decoder).values():
        if layer.adapters:
            layer.kernel, layer.adapters = nnx.Param(layer.plain_kernel()), nnx.data({})


def save(decoder: Decoder, folder: Path, base_model: str | None) -> None:
    adapters = _require_adapters(decoder)
    first = next(iter(adapters.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {module: each.rank for module, each in adapters.items() if each.rank != first.rank},
        "alpha_pattern": {module: each.alpha for module, each in adapters.items() if each.alpha != first.alpha},
        "target_modules": list(adapters),
    }
    tensors = {
        f"base_model.model.{module}.lora_{factor}.weight": on_host(variable).T
        for module, adapter in adapters.items()
        for factor, variable in (("A", adapter.a), ("B", adapter.b))
    }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as drafts:  # so that a failure leaves the old files whole
        jbs.save(drafts, tensors, progress=False)
        Path(drafts, _CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        os.replace(Path(drafts, "model.safetensors"), folder / _WEIGHTS)
        os.replace(Path(drafts, _CONFIG), folder / _CONFIG)


def load(decoder: Decoder, checkpoint: jbs.Checkpoint) -> None:
    """Replaces the model's adapters, once all of the new ones have been checked."""
    folder = checkpoint.folder
    if not (folder / _CONFIG).exists():
        raise FileNotFoundError(f"{folder} has no {_CONFIG}")
    len(checkpoint)  # this fetches the weights from the hub
    settings, targets = _checked_config(folder), targets_of(decoder)
    factors: dict[str, dict[str, jax.Array]] = {}
    for name, tensor in jbs.load(folder / _WEIGHTS, progress=False).items():
        if "vision_tower" in name:
            continue
        if not (match := _TENSOR.fullmatch(name)) or (module := _renamed(match["module"])) not in targets:
            raise ValueError(
                f"the adapter has {name}, but only the blocks' linear layers take one, and no routed expert"
            )
        factors.setdefault(module, {})[match["factor"]] = values_of(tensor)
    if not factors:
        raise ValueError(f"{folder / _WEIGHTS} has no adapter for this model's text layers")

    def adapter(module: str, own: Mapping[str, jax.Array]) -> Adapter:
        rank = _by_pattern(settings, "rank_pattern", "r", module)
        expected = {"A": (rank, targets[module].inputs), "B": (targets[module].outputs, rank)}
        if (found := {factor: own[factor].shape for factor in sorted(own)}) != expected:
            raise ValueError(f"the adapter of {module} has the shapes {found}, but the model needs {expected}")
        alpha = _by_pattern(settings, "alpha_pattern", "lora_alpha", module)
        alpha *= rank**0.5 if settings.flag("use_rslora") else 1
        return Adapter(decoder.placement.put(own["A"].T), decoder.placement.put(own["B"].T), alpha)

    _attach(decoder, {module: adapter(module, own) for module, own in factors.items()})


def _attach(decoder: Decoder, adapters: Mapping[str, Adapter]) -> None:
    for module, (layer, name) in targets_of(decoder).items():
        others = {own: adapter for own, adapter in layer.adapters.items() if own != name}
        layer.adapters = nnx.data(others | ({name: adapters[module]} if module in adapters else {}))


def _checked_config(folder: Path) -> Settings:
    settings = Settings.read(folder / _CONFIG).with_defaults(r=8, lora_alpha=8)
    settings.choice("peft_type", ["LORA"])
    settings.require(bias="none")
    # The other ways to initialize also change the model's own weights.
    settings.choice("init_lora_weights", [True, False, "gaussian", "eva", "orthogonal"], True)
    for key in sorted(settings.values.keys() - _KNOWN_KEYS):
        if settings.get(key):
            settings.refuse(key, "plain LoRA does not apply that")
    return settings


def _by_pattern(settings: Settings, patterns_key: str, key: str, module: str) -> float:
    """Returns a module's rank or alpha: that of the first pattern that its name ends in, or the common one."""
    patterns = settings.section(patterns_key)
    try:
        own = next((each for each in patterns.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except re.error as error:
        settings.refuse(patterns_key, f"its keys must be regular expressions: {error}")
    return settings.number(key) if own is None else patterns.number(own)


def _require_adapters(decoder: Decoder) -> dict[str, Adapter]:
    if not (adapters := adapters_of(decoder)):
        raise ValueError("the model has no adapters; call add_lora or load_lora")
    return adapters


def _renamed(module: str) -> str:
    """Returns the name that transformers gives a module of a multimodal checkpoint when it loads that."""
    return re.sub(r"^language_model\.model\.", "model.language_model.", module)
