"""Builds the text model of Gemma 3, which has norms after its layers too, and another RoPE where it has a window."""

import functools

import jax
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.models.decoder import Block, Decoder
from jax_blockscale.models.layers.attention import Attention, Step
from jax_blockscale.models.layers.linear import identity
from jax_blockscale.models.layers.mlp import MLP, activation_of, dense_mlp
from jax_blockscale.models.layers.norm import RMSNorm
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

_NORM = functools.partial(RMSNorm, offset=1.0)
# The configs of the multimodal models leave out most keys.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}


class SandwichBlock(Block):
    """A `SandwichBlock` normalizes each layer's result as well as its input."""

    def __init__(self, settings: Settings, weights: Weights, attention: Attention, mlp: MLP) -> None:
        super().__init__(settings, weights, attention, mlp, _NORM, mlp_norm_name="pre_feedforward_layernorm")
        sizes = settings.hidden_size, settings.number("rms_norm_eps")
        self.post_attention_norm = _NORM(weights, "post_attention_layernorm", *sizes)
        self.post_mlp_norm = _NORM(weights, "post_feedforward_layernorm", *sizes)

    def __call__(self, x: jax.Array, step: Step, cache: jbs.KVCache | None) -> tuple[jax.Array, jbs.KVCache | None]:
        attended, cache = self.attention(self.attention_norm(x), step, cache, identity)
        x += self.post_attention_norm(attended)
        return x + self.post_mlp_norm(self.mlp(self.mlp_norm(x), identity)), cache


def build(settings: Settings, weights: Weights, prefix: str = "model.") -> Decoder:
    settings = settings.with_defaults(**_DEFAULTS)
    # transformers ignores a cap on the attention logits, and other tools apply it, so neither result would be right.
    settings.require(attn_logit_softcapping=None, use_bidirectional_attention=False)
    period = settings.integer("sliding_window_pattern", 6)
    windows = settings.windows([(index + 1) % period != 0 for index in settings.layers])
    full_rope, sliding_rope = _ropes(settings)
    scale, has_bias = settings.number("query_pre_attn_scalar") ** -0.5, settings.flag("attention_bias")
    activation = activation_of(settings, "hidden_activation", "gelu_pytorch_tanh")

    def block(index: int, weights: Weights) -> Block:
        rope = sliding_rope if windows[index] else full_rope
        attention = Attention(settings, weights, rope, windows[index], scale=scale, has_bias=has_bias, head_norm=_NORM)
        return SandwichBlock(settings, weights, attention, dense_mlp(settings, weights, activation=activation))

    return Decoder(
        settings,
        weights,
        block,
        norm=_NORM,
        prefix=prefix,
        embedding_scale=float(np.array(settings.hidden_size**0.5, weights.dtype)),  # it was trained with it rounded
        soft_cap=settings.optional_number("final_logit_softcapping"),
    )


def build_from_multimodal(settings: Settings, weights: Weights) -> Decoder:
    is_renamed = "model.language_model.norm.weight" in weights
    text = settings.section("text_config").with_defaults(tie_word_embeddings=settings.flag("tie_word_embeddings", True))
    text.require(final_logit_softcapping=None)  # which transformers ignores in a multimodal model
    return build(text, weights, "model.language_model." if is_renamed else "language_model.model.")


def _ropes(settings: Settings) -> tuple[Rope, Rope]:
    """Returns the RoPE of the layers that see all keys, which `rope_scaling` stretches, and that of the others."""
    by_kind = settings.section("rope_parameters")
    for key in sorted(by_kind.values.keys() - {"full_attention", "sliding_attention"}):
        by_kind.refuse(key, "Gemma 3 has them under full_attention and sliding_attention")
    full = settings.section("rope_scaling").with_defaults(**by_kind.section("full_attention").values)
    sliding = by_kind.section("sliding_attention").with_defaults(rope_theta=settings.number("rope_local_base_freq"))
    return Rope.of(settings, settings.head_dim, full), Rope.of(settings, settings.head_dim, sliding)
