"""Builds Qwen3-MoE, which has Qwen 3's attention, and experts in most blocks."""

from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.attention import Attention
from jax_blockscale.models.layers.experts import Experts, MixtureOfExperts, SoftmaxRouter
from jax_blockscale.models.layers.mlp import activation_of, dense_mlp
from jax_blockscale.models.layers.norm import RMSNorm
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.layers.table import Table
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights


def build(settings: Settings, weights: Weights) -> Decoder:
    settings = settings.with_defaults(
        num_key_value_heads=4, sliding_window=4096, max_position_embeddings=32768, rms_norm_eps=1e-6
    )
    rope, has_bias = Rope.of(settings, settings.head_dim), settings.flag("attention_bias")
    window = settings.optional_integer("sliding_window") if settings.flag("use_sliding_window") else None
    count = settings.integer("num_local_experts" if "num_local_experts" in settings.values else "num_experts")
    period, dense = settings.integer("decoder_sparse_step", 1), settings.integers("mlp_only_layers")

    def mixture(weights: Weights) -> MixtureOfExperts:
        sizes = settings.hidden_size, settings.integer("moe_intermediate_size")
        experts = Experts(weights, count, *sizes, activation_of(settings))
        top_k = settings.integer("num_experts_per_tok", 8, most=count)
        table = Table(weights, "gate", count, settings.hidden_size)
        return MixtureOfExperts(SoftmaxRouter(table, top_k, normalizes=settings.flag("norm_topk_prob")), experts)

    def block(index: int, weights: Weights) -> Block:
        attention = Attention(settings, weights, rope, window, has_bias=has_bias, head_norm=RMSNorm)
        is_dense = index in dense or (index + 1) % period
        mlp = dense_mlp(settings, weights) if is_dense else mixture(weights.under("mlp"))
        return Block(settings, weights, attention, mlp)

    return Decoder(settings, weights, block)
