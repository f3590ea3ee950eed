"""Defines a Llama layer in several ways that compute the same: in plain JAX, and by hand with `matmul`.

Each way has its own weights, which it makes from those of `random_layer`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.workloads.random_arrays import coarse_normal

Weights = dict[str, Any]
Layer = Callable[[Weights, jax.Array, jax.Array], jax.Array]  # takes `[1, M, D]` activations and M positions

HEAD_SIZE, GROUP_SIZE = 128, 4  # a group is the query heads that share a key
RULES = {"mxfp4": "rceil", "nvfp4": "nearest"}  # the defaults of `quantize`


class Sizes(NamedTuple):
    hidden: int
    intermediate: int

    def inputs(self, m: int) -> tuple[jax.Array, jax.Array]:
        return coarse_normal(0, (1, m, self.hidden)), jnp.arange(m)


SIZES = {"llama-3-8b": Sizes(4096, 14336), "small": Sizes(512, 640)}


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None, None] * 500000.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(rotate(q, positions), rotate(k, positions), v, is_causal=True)


def _split_heads(qkv: jax.Array) -> Sequence[jax.Array]:
    kv_heads = qkv.shape[2] // (GROUP_SIZE + 2)
    return jnp.split(qkv, [GROUP_SIZE * kv_heads, (GROUP_SIZE + 1) * kv_heads], axis=2)


def _as_heads(y: jax.Array) -> jax.Array:
    return y.reshape(*y.shape[:-1], -1, HEAD_SIZE)


def plain(w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    h = rms_norm(x, w["attention_norm"])
    q, k, v = (jnp.einsum("btd,dhs->bths", h, w[name]) for name in "qkv")
    x = x + jnp.einsum("bths,hsd->btd", attend(q, k, v, positions), w["out"])
    h = rms_norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def plain_joined(w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    q, k, v = _split_heads(jnp.einsum("btd,dhs->bths", rms_norm(x, w["attention_norm"]), w["qkv"]))
    x = x + jnp.einsum("bths,hsd->btd", attend(q, k, v, positions), w["out"])
    y = rms_norm(x, w["mlp_norm"]) @ w["gate_up"]
    return x + (jax.nn.silu(y[..., ::2]) * y[..., 1::2]) @ w["down"]


def by_hand(w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    h = rms_norm(x, w["attention_norm"])
    q, k, v = (_as_heads(jbs.matmul(h, w[name])) for name in "qkv")
    middle = jbs.matmul(attend(q, k, v, positions).reshape(x.shape), w["out"], epilogue=lambda y: x + y)
    h = rms_norm(middle, w["mlp_norm"])
    gate = jbs.matmul(h, w["gate"], epilogue=jax.nn.silu)
    hidden = jbs.matmul(h, w["up"], epilogue=lambda y: gate * y)
    return jbs.matmul(hidden, w["down"], epilogue=lambda y: middle + y)


def by_hand_joined(w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    q, k, v = _split_heads(_as_heads(jbs.matmul(rms_norm(x, w["attention_norm"]), w["qkv"])))
    middle = jbs.matmul(attend(q, k, v, positions).reshape(x.shape), w["out"], epilogue=lambda y: x + y)
    hidden = jbs.matmul(rms_norm(middle, w["mlp_norm"]), w["gate_up"], epilogue=jbs.swiglu)
    return jbs.matmul(hidden, w["down"], epilogue=lambda y: middle + y)


def through_list(layer: Layer, layers: Sequence[Weights], x: jax.Array, positions: jax.Array) -> jax.Array:
    for weights in layers:
        x = layer(weights, x, positions)
    return x


def through_scan(layer: Layer, stack: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda x, weights: (layer(weights, x, positions), None), x, stack)[0]


def through_indices(layer: Layer, stack: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    for index in range(len(stack["out"])):
        x = layer({name: weight[index] for name, weight in stack.items()}, x, positions)
    return x


@functools.partial(jax.jit, static_argnums=0)
def random_layer(sizes: Sizes, index: int) -> Weights:
    """Returns the bfloat16 weights of `plain`."""
    (d, f), heads = sizes, sizes.hidden // HEAD_SIZE
    shapes = {"q": (d, heads, HEAD_SIZE), "out": (heads, HEAD_SIZE, d), "gate": (d, f), "up": (d, f), "down": (f, d)}
    shapes |= dict.fromkeys("kv", (d, heads // GROUP_SIZE, HEAD_SIZE))
    weights = {
        name: coarse_normal(index * len(shapes) + seed, shape, "rbg") * (f if name == "down" else d) ** -0.5
        for seed, (name, shape) in enumerate(shapes.items(), 1)
    }
    return weights | {name: jnp.ones(d, jnp.bfloat16) for name in ("attention_norm", "mlp_norm")}


def joined(weights: Weights) -> Weights:
    """Returns the weights of `plain_joined`, from those of `plain`."""
    rest = dict(weights)
    qkv = jnp.concatenate([rest.pop(name) for name in "qkv"], axis=1)
    return {"qkv": qkv, "gate_up": jax.lax.collapse(jnp.stack([rest.pop("gate"), rest.pop("up")], -1), 1)} | rest


def packed_by_tracing(layer: Layer, weights: Weights, format: str) -> Weights:
    x = jax.ShapeDtypeStruct((1, 1, len(weights["mlp_norm"])), jnp.bfloat16)
    return jbs.quantize_params(layer, weights, x, jnp.arange(1), format=format, scale_rule=RULES[format])


def packed_by_hand(weights: Weights, format: str) -> Weights:
    """Returns the values of `packed_by_tracing` as `[K, N]` matrices."""

    def matrix(name: str, weight: jax.Array) -> jbs.QuantizedArray:
        k = math.prod(weight.shape[: 2 if name == "out" else 1])
        return jbs.prepare(jbs.quantize(weight.reshape(k, -1), format, axis=0, scale_rule=RULES[format]))

    return {name: matrix(name, weight) if weight.ndim > 1 else weight for name, weight in weights.items()}
