"""Builds Llama, and the many models that share its config, such as SmolLM2."""

from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.attention import Attention
from jax_blockscale.models.layers.mlp import dense_mlp
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights


def build(settings: Settings, weights: Weights) -> Decoder:
    settings = settings.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-6)
    rope = Rope.of(settings, settings.head_dim)

    def block(index: int, weights: Weights) -> Block:
        attention = Attention(settings, weights, rope, has_bias=settings.flag("attention_bias"))
        return Block(settings, weights, attention, dense_mlp(settings, weights, settings.flag("mlp_bias")))

    return Decoder(settings, weights, block)
