"""Loads Llama, Mistral and Qwen, which are dense models with a gated feed-forward layer."""

import pathlib
from typing import Any

import jax
from config import Config
from decoder import Decoder
from flax import nnx
from weights import Weights

import jax_blockscale as jbs

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class MLP(nnx.Module):
    """An `MLP` runs as two matmuls, whose epilogues are the activation and the residual."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.gate_up = weights.linear("gate_proj", "up_proj", interleaved=True, out_dtype=weights.dtype)
        self.down = weights.linear("down_proj")

    def __call__(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        return self.down(self.gate_up(x, epilogue=jbs.swiglu), epilogue=lambda y: residual + y)


def load(source: str | pathlib.Path, **options: Any) -> Decoder:
    """Loads a model from a folder or a hub id. `options` are those of `Weights`, such as a `format` to quantize to."""
    return Decoder(Config.read(source, MODEL_TYPES), Weights(jbs.load(source), **options), MLP)
