"""Builds Qwen 2, whose queries, keys and values have biases, and Qwen 3, whose queries and keys have norms."""

from typing import Any

from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.attention import Attention
from jax_blockscale.models.layers.mlp import dense_mlp
from jax_blockscale.models.layers.norm import RMSNorm
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights


def build_qwen2(settings: Settings, weights: Weights) -> Decoder:
    return _build(settings, weights, has_bias=True, has_out_bias=False)


def build_qwen3(settings: Settings, weights: Weights) -> Decoder:
    has_bias = settings.flag("attention_bias")
    return _build(settings.with_defaults(head_dim=128), weights, has_bias=has_bias, head_norm=RMSNorm)


def _build(settings: Settings, weights: Weights, **attention_options: Any) -> Decoder:
    settings = settings.with_defaults(
        num_key_value_heads=32, sliding_window=4096, max_position_embeddings=32768, rms_norm_eps=1e-6
    )
    rope = Rope.of(settings, settings.head_dim)
    has_window = settings.flag("use_sliding_window") and settings.get("sliding_window") is not None
    first_sliding = settings.integer("max_window_layers", 28, least=0)
    windows = settings.windows([has_window and index >= first_sliding for index in settings.layers])
    if any(windows) and not has_window:
        settings.refuse("use_sliding_window", "its layer_types have sliding_attention")

    def block(index: int, weights: Weights) -> Block:
        attention = Attention(settings, weights, rope, windows[index], **attention_options)
        return Block(settings, weights, attention, dense_mlp(settings, weights))

    return Decoder(settings, weights, block)
