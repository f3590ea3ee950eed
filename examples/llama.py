"""A Llama-style language model in plain JAX, with this package's linear layers and attention."""

from __future__ import annotations

import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.flax import load_file

import jax_blockscale as jbs

Layer = dict[str, Any]  # a checkpoint's names to norm weights and [N, K] matrices, plain or quantized


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float
    norm_epsilon: float
    end_tokens: tuple[int, ...]
    input_format: str | None = None  # of the activations of the layers' matrices
    cache_format: str | None = None
    prompt_compute: str | None = None  # of the attention within a prompt, which then does not read the cache

    @classmethod
    def read(cls, path: pathlib.Path) -> Config:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        expected = {"model_type": "llama", "hidden_act": "silu", "rope_type": "default", "type": "default"}
        expected_off = {"attention_bias": False, "mlp_bias": False, "quantization_config": None}
        for name, value in (expected | expected_off).items():
            if (found := (config | rope).get(name, value)) != value:
                raise ValueError(f"{path} has {name}={found!r}; this example needs {value!r}")
        heads = config["num_attention_heads"]
        return cls(
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads", heads),
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            rope_theta=(config | rope).get("rope_theta", 10000.0),
            norm_epsilon=config["rms_norm_eps"],
            end_tokens=tuple(np.ravel(config.get("eos_token_id") or []).tolist()),
        )


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    embedding: jax.Array
    layers: list[Layer]
    norm: jax.Array
    head: jax.Array

    @classmethod
    def load(cls, folder: pathlib.Path) -> Model:
        config = Config.read(folder / "config.json")
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise ValueError(f"{folder} has no .safetensors file")
        tensors = {name: value.astype(jnp.bfloat16) for file in files for name, value in load_file(file).items()}

        def layer(prefix: str) -> Layer:
            return {name.split(".")[-2]: value for name, value in tensors.items() if name.startswith(prefix)}

        embedding = tensors["model.embed_tokens.weight"]
        layers = [layer(f"model.layers.{index}.") for index in range(config.layers)]
        # On a CPU, XLA would widen a bfloat16 head again for every token.
        head = tensors.get("lm_head.weight", embedding).astype(jnp.float32)
        return cls(config, embedding, layers, tensors["model.norm.weight"], head)

    def quantized(
        self,
        format: str,
        progress: Callable[[Sequence[Layer]], Iterable[Layer]] = iter,
        input_format: str | None = None,
    ) -> Model:
        """Quantizes the layers' matrices. The embedding and the head stay as they are."""

        def convert(weight: jax.Array) -> Any:
            return jbs.prepare(jbs.quantize(weight, format), input_format=input_format) if weight.ndim == 2 else weight

        layers = [jax.tree.map(convert, layer) for layer in progress(self.layers)]
        return dataclasses.replace(self.configured(input_format=input_format), layers=layers)

    def configured(self, **changes: Any) -> Model:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **changes))

    @property
    def linear_bytes(self) -> int:
        return sum(weight.nbytes for layer in self.layers for weight in layer.values() if weight.ndim == 2)

    def empty_cache(self, capacity: int) -> jbs.KVCache:
        return jbs.KVCache.create(1, capacity, self.config.kv_heads, self.config.head_size, self.config.cache_format)

    def logits(self, tokens: np.ndarray, caches: list[jbs.KVCache]) -> jax.Array:
        """For a prompt, or for the one token that follows those in `caches`, which it updates."""
        hidden = self.embedding[tokens].astype(jnp.float32)
        for index, layer in enumerate(self.layers):
            hidden, caches[index] = decoder_layer(self.config, layer, hidden, caches[index])
        return _head(self.config, self.norm, self.head, hidden)

    def generate(self, prompt: Sequence[int], limit: int) -> Iterator[int]:
        """The likeliest next token, up to `limit` times."""
        caches = [self.empty_cache(len(prompt) + limit) for _ in self.layers]
        tokens = np.array(prompt)
        for _ in range(limit):
            token = int(self.logits(tokens, caches)[-1].argmax())
            if token in self.config.end_tokens:
                return
            yield token
            tokens = np.array([token])

    def perplexity(self, sequences: Iterable[np.ndarray]) -> float:
        losses = []
        for tokens in sequences:
            logits = self.logits(tokens, [self.empty_cache(len(tokens)) for _ in self.layers])
            losses.append(np.asarray(_losses(logits, tokens)))
        return float(np.exp(np.concatenate(losses).mean()))


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def decoder_layer(config: Config, layer: Layer, hidden: jax.Array, cache: jbs.KVCache) -> tuple[jax.Array, jbs.KVCache]:
    linear = functools.partial(_linear, input_format=config.input_format)
    x, positions = _rms_norm(config, hidden, layer["input_layernorm"]), cache.lengths + jnp.arange(len(hidden))
    query, key, value = (linear(x, layer[f"{name}_proj"]).reshape(len(x), -1, config.head_size) for name in "qkv")
    query, key = _rotate(config, query, positions), _rotate(config, key, positions)
    cache = cache.append(key[None], value[None])
    if config.prompt_compute and len(x) > 1:
        attended = jbs.dot_product_attention(query, key, value, is_causal=True, compute=config.prompt_compute)
    else:
        attended = cache.attend(query[None])
    hidden += linear(attended.reshape(len(x), -1), layer["o_proj"])

    x = _rms_norm(config, hidden, layer["post_attention_layernorm"])
    gated = jax.nn.silu(linear(x, layer["gate_proj"])) * linear(x, layer["up_proj"])
    return hidden + linear(gated, layer["down_proj"]), cache


def _linear(x: jax.Array, weight: Any, input_format: str | None = None) -> jax.Array:
    return jbs.matmul(x.astype(jnp.bfloat16), weight.T, input_format=input_format, out_dtype=jnp.float32)


def _rms_norm(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.norm_epsilon) * weight[None]


def _rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    frequencies = config.rope_theta ** -(jnp.arange(0, config.head_size, 2) / config.head_size)
    angles = jnp.outer(positions, frequencies)[:, None]
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@functools.partial(jax.jit, static_argnames="config")
def _head(config: Config, norm: jax.Array, head: jax.Array, hidden: jax.Array) -> jax.Array:
    return _linear(_rms_norm(config, hidden, norm), head)


@jax.jit
def _losses(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), tokens[1:, None], axis=-1)[:, 0]
