"""Builds DeepSeek-V3, which has latent attention, and after its first blocks both routed and shared experts."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.experts import Experts, MixtureOfExperts
from jax_blockscale.models.layers.latent_attention import LatentAttention
from jax_blockscale.models.layers.mlp import MLP, activation_of, dense_mlp
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.layers.table import Table
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights


class Router(nnx.Module):
    """A `Router` picks the best groups of experts, and then the best experts in those, in float32.

    A bias, which balanced the experts' loads in training, counts for the choice but not for the weights.
    """

    def __init__(self, settings: Settings, weights: Weights, experts: int) -> None:
        self.table = Table(weights, "gate", experts, settings.hidden_size, jnp.float32)
        self.bias = weights.param("gate.e_score_correction_bias", experts)
        self.groups = settings.integer("n_group", 8, most=experts // 2)
        if experts % self.groups:
            settings.refuse("n_group", f"that does not divide the {experts} experts")
        self.top_groups = settings.integer("topk_group", 4, most=self.groups)
        self.top_k = settings.integer("num_experts_per_tok", 8, most=experts // self.groups * self.top_groups)
        self.normalizes, self.gain = settings.flag("norm_topk_prob"), settings.number("routed_scaling_factor", 2.5)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(self.table.scores(x))
        biased = scores + jax.lax.broadcast_to_rank(self.bias[...], scores.ndim)
        by_group = biased.reshape(*x.shape[:-1], self.groups, -1)
        _, groups = jax.lax.top_k(jax.lax.top_k(by_group, 2)[0].sum(axis=-1), self.top_groups)
        is_open = jax.nn.one_hot(groups, self.groups, dtype=bool).any(axis=-2)
        _, ids = jax.lax.top_k(jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(scores.shape), self.top_k)
        weights = jnp.take_along_axis(scores, ids, axis=-1)
        if self.normalizes:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return ids, weights * self.gain


def build(settings: Settings, weights: Weights) -> Decoder:
    settings = settings.with_defaults(
        q_lora_rank=1536, norm_topk_prob=True, rope_interleave=True, max_position_embeddings=4096, rms_norm_eps=1e-6
    )
    settings.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    rope, activation = Rope.of(settings, settings.integer("qk_rope_head_dim")), activation_of(settings)
    first_sparse = settings.integer("first_k_dense_replace", 3, least=0)

    def mixture(weights: Weights) -> MixtureOfExperts:
        width, hidden = settings.hidden_size, settings.integer("moe_intermediate_size")
        count, shared = settings.integer("n_routed_experts"), settings.integer("n_shared_experts", 1)
        return MixtureOfExperts(
            Router(settings, weights, count),
            Experts(weights, count, width, hidden, activation),
            MLP(weights.under("shared_experts"), width, shared * hidden, activation),
        )

    def block(index: int, weights: Weights) -> Block:
        attention = LatentAttention(settings, weights, rope)
        mlp = dense_mlp(settings, weights) if index < first_sparse else mixture(weights.under("mlp"))
        return Block(settings, weights, attention, mlp)

    return Decoder(settings, weights, block)
