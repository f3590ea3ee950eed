"""Holds real models' configurations, and makes random checkpoints that fit them."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.workloads.random_arrays import normal

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "rope_theta": 150000.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "rms_norm_eps": 1e-5,
}
GPT_OSS_20B = GPT_OSS_120B | {
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
}


def random_checkpoint(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns random tensors for a model, with the names and shapes that `load` would give."""
    hidden_size, intermediate, vocabulary = (
        settings["hidden_size"],
        settings["intermediate_size"],
        settings["vocab_size"],
    )
    queries, keys = (settings[f"num_{kind}_heads"] * settings["head_dim"] for kind in ("attention", "key_value"))
    matrices = {"self_attn.q_proj": (queries, hidden_size), "self_attn.o_proj": (hidden_size, queries)}
    matrices |= {f"self_attn.{name}_proj": (keys, hidden_size) for name in "kv"}
    if experts := settings.get("num_local_experts"):
        matrices["mlp.router"] = (experts, hidden_size)
    else:
        matrices |= {
            "mlp.gate_proj": (intermediate, hidden_size),
            "mlp.up_proj": (intermediate, hidden_size),
            "mlp.down_proj": (hidden_size, intermediate),
        }

    seeds, ones = itertools.count(), functools.partial(jnp.ones, dtype=jnp.bfloat16)
    tensors = {
        "model.embed_tokens.weight": _random_weight(next(seeds), (vocabulary, hidden_size), 1.0),
        "model.norm.weight": ones(hidden_size),
        "lm_head.weight": _random_weight(next(seeds), (vocabulary, hidden_size), hidden_size**-0.5),
    }
    for index in range(settings["num_hidden_layers"]):
        layer = {
            f"{name}.weight": _random_weight(next(seeds), shape, shape[1] ** -0.5) for name, shape in matrices.items()
        }
        layer |= {f"{name}_layernorm.weight": ones(hidden_size) for name in ("input", "post_attention")}
        if experts:
            layer |= {f"{name}.bias": _random_weight(next(seeds), shape[:1], 0.01) for name, shape in matrices.items()}
            layer["self_attn.sinks"] = ones(settings["num_attention_heads"])
            for name, shape in (
                ("gate_up", (experts, 2 * intermediate, hidden_size)),
                ("down", (experts, hidden_size, intermediate)),
            ):
                layer[f"mlp.experts.{name}_proj"] = _mxfp4(next(seeds), shape)
                layer[f"mlp.experts.{name}_proj_bias"] = _random_weight(next(seeds), shape[:2], 0.01)
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


@functools.partial(jax.jit, static_argnames="shape")
def _random_weight(seed: int, shape: tuple[int, ...], deviation: float) -> jax.Array:
    return (deviation * normal(seed, shape, jnp.float32)).astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="shape")
def _mxfp4(seed: int, shape: tuple[int, int, int]) -> jbs.QuantizedArray:
    """Returns a random stack of MXFP4 experts. It draws one at a time, so that the stack is never held unquantized."""

    def expert(index: jax.Array) -> jbs.QuantizedArray:
        return jbs.quantize(_random_weight(seed * shape[0] + index, shape[1:], shape[2] ** -0.5), "mxfp4")

    return jax.lax.map(expert, jnp.arange(shape[0]))
