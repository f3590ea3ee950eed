"""Loads gpt-oss, which has MXFP4 experts, attention sinks, and a sliding window in every other layer."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
from config import Config
from decoder import Decoder
from flax import nnx
from weights import Weights

import jax_blockscale as jbs
from jax_blockscale.nnx import Experts

MODEL_TYPES = ("gpt_oss",)


@functools.cache  # layers share one trace only if they hold the very same function
def activation(limit: float) -> Callable[[jax.Array], jax.Array]:
    return functools.partial(jbs.swiglu, alpha=1.702, limit=limit, offset=1.0)


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        self.top_k, self.router = config.experts_per_token, weights.plain().linear("router")
        gate_up, down = weights.take("experts.gate_up_proj"), weights.take("experts.down_proj")
        is_packed = isinstance(down, jbs.QuantizedArray)  # `load` returns quantized experts as [E, N, K]
        self.experts = Experts.from_weights(
            gate_up.mT if is_packed else gate_up,
            down.mT if is_packed else down,
            weights.take("experts.gate_up_proj_bias"),
            weights.take("experts.down_proj_bias"),
            activation=activation(config.swiglu_limit),
            format=None if is_packed else weights.format,
            input_format=weights.input_format,
            dtype=weights.dtype,
        )

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the ids and the weights of each token's top experts."""
        logits, ids = jax.lax.top_k(self.router(x), self.top_k)
        return ids, jax.nn.softmax(logits)

    def __call__(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        return residual + self.experts(x, *self.route(x))


def load(source: str | pathlib.Path, **options: Any) -> Decoder:
    """Loads a model from a folder or a hub id, such as "openai/gpt-oss-20b". `options` are those of `Weights`."""
    return Decoder(Config.read(source, MODEL_TYPES), Weights(jbs.load(source), **options), MixtureOfExperts)
