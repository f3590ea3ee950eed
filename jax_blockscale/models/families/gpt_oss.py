"""Builds gpt-oss, which has experts, attention sinks, and a sliding window in every other layer."""

import dataclasses

import jax

import jax_blockscale as jbs
from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.attention import Attention
from jax_blockscale.models.layers.experts import Experts, Layout, MixtureOfExperts, SoftmaxRouter
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.layers.table import Table
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


@dataclasses.dataclass(frozen=True)
class Activation:
    """An `Activation` is gpt-oss's clipped SwiGLU. Unlike a closure it equals its like, so blocks share a program."""

    alpha: float
    limit: float

    def __call__(self, y: jax.Array) -> jax.Array:
        return jbs.swiglu(y, alpha=self.alpha, limit=self.limit, offset=1.0)


def build(settings: Settings, weights: Weights) -> Decoder:
    settings = settings.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
    )
    if settings.get("rope_parameters") is None:
        settings = dataclasses.replace(settings, values={**settings.values, "rope_parameters": _YARN})
    settings.require(hidden_act="silu")
    rope, has_bias = Rope.of(settings, settings.head_dim), settings.flag("attention_bias", True)
    windows = settings.windows([index % 2 == 0 for index in settings.layers])
    count = settings.integer("num_experts" if "num_experts" in settings.values else "num_local_experts")
    top_k = settings.integer("num_experts_per_tok", 4, most=count)
    sizes = settings.hidden_size, settings.integer("intermediate_size")
    activation = Activation(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7.0))

    def block(index: int, weights: Weights) -> Block:
        attention = Attention(settings, weights, rope, windows[index], has_bias=has_bias, has_sinks=True)
        mlp = weights.under("mlp")
        experts = Experts(mlp, count, *sizes, activation, Layout.GPT_OSS)
        router = SoftmaxRouter(
            Table(mlp, "router", count, settings.hidden_size), top_k, mlp.param("router.bias", count)
        )
        return Block(settings, weights, attention, MixtureOfExperts(router, experts))

    return Decoder(settings, weights, block)
