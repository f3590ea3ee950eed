"""Prints the perplexity of SmolLM2 in plain JAX, before and after packing its weights.

The model knows nothing of formats: `quantize_params` finds its weights, and `intercept` runs it on them.
"""

import argparse
import functools
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = pathlib.Path(__file__).parents[1] / "tests/fixtures/smollm2_tokens.npy"

Config = dict[str, Any]
Params = dict[str, Any]


def load(source: str | pathlib.Path) -> tuple[Config, Params]:
    """Returns SmolLM2's settings and its parameters, with the layers stacked."""
    tensors: Any = jbs.Checkpoint(source)
    config = json.loads((tensors.folder / "config.json").read_bytes())
    count, width, size = config["num_hidden_layers"], config["hidden_size"], _head_size(config)

    def stack(name: str) -> jax.Array:
        return jnp.stack([tensors[f"model.layers.{i}.{name}.weight"].T for i in range(count)])

    layers = {"attention_norm": stack("input_layernorm"), "mlp_norm": stack("post_attention_layernorm")}
    layers |= {name: stack(f"mlp.{name}_proj") for name in ("gate", "up", "down")}
    layers |= {name: stack(f"self_attn.{name}_proj").reshape(count, width, -1, size) for name in "qkv"}
    layers["out"] = stack("self_attn.o_proj").reshape(count, -1, size, width)
    return config, {
        "embedding": tensors["model.embed_tokens.weight"],
        "layers": layers,
        "norm": tensors["model.norm.weight"],
    }


def _head_size(config: Config) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def model(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Returns the logits for one sequence of tokens."""
    frequencies = config["rope_theta"] ** -np.linspace(0, 1, _head_size(config) // 2, endpoint=False)
    angles = jnp.outer(jnp.arange(len(tokens)), frequencies)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config["rms_norm_eps"]) * gain[None]

    def layer(x: jax.Array, w: Params) -> tuple[jax.Array, None]:
        h = norm(x, w["attention_norm"])
        q, k, v = (jnp.einsum("td,dhs->ths", h, w[name]) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += jnp.einsum("ths,hsd->td", attended, w["out"])
        h = norm(x, w["mlp_norm"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    x, _ = jax.lax.scan(layer, params["embedding"][tokens].astype(jnp.float32), params["layers"])
    return norm(x, params["norm"]) @ params["embedding"].T


def perplexity(forward: Callable[[Params, jax.Array], jax.Array], params: Params, sequences: np.ndarray) -> float:
    @jax.jit
    def loss(params: Params, tokens: jax.Array) -> jax.Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(forward(params, tokens)[:-1]), tokens[1:, None], axis=-1).mean()

    return float(np.exp(np.mean([loss(params, tokens) for tokens in sequences])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="nvfp4", choices=list(jbs.Format), help="the format of the weights")
    parser.add_argument("--scale-rule", help="how to choose the scales; by default the format's most accurate")
    arguments = parser.parse_args()
    (config, params), sequences = load(MODEL), np.load(TOKENS)
    forward = functools.partial(model, config)

    def show(title: str, params: Params) -> None:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
        print(f"{title:<28} {size / 1e6:4.0f} MB {perplexity(jbs.intercept(forward), params, sequences):6.2f}")

    show("bfloat16", params)
    pack = functools.partial(jbs.quantize_params, forward, params, sequences[0], scale_rule=arguments.scale_rule)
    show(arguments.format, pack(format=arguments.format))
    # A format's name leaves the tied embedding plain. A function is asked about every weight.
    show(f"{arguments.format}, embedding too", pack(format=lambda path, weight: arguments.format))


if __name__ == "__main__":
    main()
