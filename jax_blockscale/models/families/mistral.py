"""Builds Mistral, which is Llama with a sliding window."""

from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.attention import Attention
from jax_blockscale.models.layers.mlp import dense_mlp
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights


def build(settings: Settings, weights: Weights) -> Decoder:
    settings = settings.with_defaults(
        num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072, rms_norm_eps=1e-6
    )
    rope = Rope.of(settings, settings.head_dim)
    windows = settings.windows([settings.get("sliding_window") is not None for _ in settings.layers])

    def block(index: int, weights: Weights) -> Block:
        attention = Attention(settings, weights, rope, windows[index])
        return Block(settings, weights, attention, dense_mlp(settings, weights))

    return Decoder(settings, weights, block)
