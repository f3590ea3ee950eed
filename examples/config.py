"""Reads what the examples need from a Hugging Face `config.json`."""

import dataclasses
import json
import math
import pathlib
from typing import Any, Self

import huggingface_hub
import numpy as np


def file_of(source: str | pathlib.Path, name: str) -> pathlib.Path:
    """Returns the path of one of a model's files, given its folder or hub id. It downloads the file if need be."""
    if pathlib.Path(source).is_dir():
        return pathlib.Path(source, name)
    return pathlib.Path(huggingface_hub.hf_hub_download(str(source), name))


@dataclasses.dataclass(frozen=True)
class Rope:
    """A `Rope` holds the frequencies of a rotary position embedding (RoPE), and a gain on its result."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

    @classmethod
    def of(cls, head_size: int, settings: dict[str, Any]) -> Self:
        """Reads RoPE's settings. Scaling for long contexts slows channels that rotate few times in the original one."""
        theta, kind = settings.get("rope_theta", 10000.0), settings.get("rope_type", settings.get("type", "default"))
        pairs = np.arange(head_size // 2)
        frequencies = theta ** (-2 * pairs / head_size)
        if kind == "default":
            return cls(tuple(frequencies))
        if kind not in ("llama3", "yarn"):
            raise ValueError(f"rope_type={kind!r} is not one of 'default', 'llama3' and 'yarn'")

        factor, rotations = (
            settings["factor"],
            settings["original_max_position_embeddings"] * frequencies / (2 * math.pi),
        )
        if kind == "llama3":
            slowed, gain = (
                np.interp(rotations, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0]),
                1.0,
            )
        else:
            limits = settings.get("beta_fast", 32), settings.get("beta_slow", 1)
            first, last = (head_size / 2 * math.log(rotations[0] / limit, theta) for limit in limits)
            if settings.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            slowed = np.interp(pairs, [max(first, 0), min(last, head_size - 1)], [0, 1])
            gain = settings.get("attention_factor") or 1 + 0.1 * math.log(factor)
        return cls(tuple(frequencies * (1 - slowed + slowed / factor)), gain)


@dataclasses.dataclass(frozen=True)
class Config:
    """A `Config` holds the settings of a decoder that its weights' shapes do not show."""

    model_type: str
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees; None for all
    rope: Rope
    norm_epsilon: float
    end_tokens: tuple[int, ...]
    ties_head: bool
    experts_per_token: int
    swiglu_limit: float

    @classmethod
    def read(cls, source: str | pathlib.Path, model_types: tuple[str, ...]) -> Self:
        settings = json.loads(file_of(source, "config.json").read_text(encoding="utf-8-sig"))
        for name, known in (("model_type", model_types), ("hidden_act", ("silu", None))):
            if settings.get(name) not in known:
                raise ValueError(f"{source} has {name}={settings.get(name)!r}; this example needs {known}")
        return cls.of(settings)

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        heads = settings["num_attention_heads"]
        head_size = settings.get("head_dim") or settings["hidden_size"] // heads
        window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
        first_sliding = settings.get("max_window_layers", 0)
        slides = [layer >= first_sliding for layer in range(settings["num_hidden_layers"])]
        if "layer_types" in settings:
            slides = [kind == "sliding_attention" for kind in settings["layer_types"]]
        return cls(
            model_type=settings["model_type"],
            heads=heads,
            kv_heads=settings.get("num_key_value_heads", heads),
            head_size=head_size,
            windows=tuple(window if is_sliding else None for is_sliding in slides),
            rope=Rope.of(head_size, settings | (settings.get("rope_parameters") or settings.get("rope_scaling") or {})),
            norm_epsilon=settings["rms_norm_eps"],
            end_tokens=tuple(np.ravel([] if (ends := settings.get("eos_token_id")) is None else ends).tolist()),
            ties_head=settings.get("tie_word_embeddings", False),
            experts_per_token=settings.get("num_experts_per_tok", 0),
            swiglu_limit=settings.get("swiglu_limit", 7.0),
        )
