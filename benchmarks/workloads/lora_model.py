"""Defines a language model with LoRA adapters, which runs on JAX's own operations or on this package's.

Layers are stacked for `scan`. Where they take turns at having a window, as gpt-oss's do, each kind has a stack.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_blockscale as jbs
from benchmarks.workloads.llama_layers import Weights, rms_norm, rotate

RANK = 16
EXPERT_ACTIVATION = functools.partial(jbs.swiglu, alpha=1.702, limit=7.0, offset=1.0)


class Operations(NamedTuple):
    """`Operations` has the functions in which contenders differ. They take the arguments of this package's."""

    matmul: Callable[..., jax.Array]
    attention: Callable[..., jax.Array]
    moe: Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A `Model` is Llama or gpt-oss. Each dense matrix of its layers has an adapter, but for a router."""

    settings: dict[str, Any]  # from `model_configs`

    @property
    def experts(self) -> int:
        return int(self.settings.get("num_local_experts", 0))

    @property
    def windows(self) -> list[tuple[int, int] | None]:
        """Returns the `local_window_size` of each stack of layers."""
        window = self.settings.get("sliding_window")
        return [(window - 1, 0), None] if window else [None]

    @property
    def adapted_shapes(self) -> dict[str, tuple[int, int]]:
        width, hidden, size = (self.settings[name] for name in ("hidden_size", "intermediate_size", "head_dim"))
        queries, keys = (self.settings[f"num_{kind}_heads"] * size for kind in ("attention", "key_value"))
        attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "out": (queries, width)}
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return attention if self.experts else attention | mlp

    def random_weights(self, is_packed: bool) -> Weights:
        """Returns frozen weights with the same values either way. gpt-oss packs only its experts, as released."""
        width, vocabulary = self.settings["hidden_size"], self.settings["vocab_size"]
        layers, embedding, head = jax.random.split(jax.random.key(0, impl="rbg"), 3)
        return {
            "embedding": jax.random.normal(embedding, (vocabulary, width), jnp.bfloat16),
            "layers": self._stacks(functools.partial(self._random_layer, is_packed), layers),
            "norm": jnp.ones(width, jnp.bfloat16),
            "head": _random_matrix(head, (width, vocabulary)),
        }

    def random_adapters(self) -> list[Weights]:
        """Returns float32 adapters. Neither factor is zero, so that every gradient can be checked."""

        def layer(key: jax.Array) -> Weights:
            keys = iter(jax.random.split(key, 2 * len(self.adapted_shapes)))
            return {
                name: (_random_matrix(next(keys), (k, RANK)), _random_matrix(next(keys), (RANK, n), 0.01))
                for name, (k, n) in self.adapted_shapes.items()
            }

        return jax.tree.map(lambda x: x.astype(jnp.float32), self._stacks(layer, jax.random.key(1, impl="rbg")))

    def loss(self, operations: Operations, adapters: list[Weights], weights: Weights, tokens: jax.Array) -> jax.Array:
        """Returns the mean cross entropy of `tokens[:, 1:]`. The backward pass computes each layer again."""

        def layers(x: jax.Array, each: tuple[list[Weights], list[Weights]]) -> tuple[jax.Array, None]:
            for window, w, adapter in zip(self.windows, *each, strict=True):
                layer = functools.partial(self._layer, operations, window)
                x = jax.checkpoint(layer, prevent_cse=False)(w, adapter, x)
            return x, None

        x, _ = lax.scan(layers, weights["embedding"][tokens[:, :-1]], (weights["layers"], adapters))
        logits = rms_norm(x, weights["norm"]) @ weights["head"]
        chosen = jnp.take_along_axis(logits, tokens[:, 1:, None], axis=-1)[..., 0]
        return jnp.mean(jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1) - chosen)

    def _layer(
        self, operations: Operations, window: tuple[int, int] | None, w: Weights, adapters: Weights, x: jax.Array
    ) -> jax.Array:
        def linear(name: str, x: jax.Array, then: Callable[[jax.Array], jax.Array] = lambda y: y) -> jax.Array:
            down, up = (factor.astype(x.dtype) for factor in adapters[name])
            update = x @ down @ up
            return operations.matmul(x, w[name], bias=w.get(f"{name}_bias"), epilogue=lambda y: then(y + update))

        h, positions = rms_norm(x, w["attention_norm"]), jnp.arange(x.shape[1])
        q, k, v = (linear(name, h).reshape(*x.shape[:2], -1, self.settings["head_dim"]) for name in "qkv")
        attended = operations.attention(
            rotate(q, positions),
            rotate(k, positions),
            v,
            is_causal=True,
            local_window_size=window,
            sinks=w.get("sinks"),
        )
        middle = linear("out", lax.collapse(attended, 2), lambda y: x + y)
        h = rms_norm(middle, w["mlp_norm"])
        if self.experts:
            logits, ids = lax.top_k(h @ w["router"], self.settings["num_experts_per_tok"])
            return middle + operations.moe(
                h, expert_ids=ids, expert_weights=jax.nn.softmax(logits), activation=EXPERT_ACTIVATION, **w["experts"]
            )
        gate = linear("gate", h)
        return linear("down", linear("up", h, lambda y: jax.nn.silu(gate) * y), lambda y: middle + y)

    def _stacks(self, layer: Callable[[jax.Array], Weights], key: jax.Array) -> list[Weights]:
        """Draws the layers one after another, so that only one is ever held unquantized."""
        keys = jax.random.split(key, (self.settings["num_hidden_layers"] // len(self.windows), len(self.windows)))
        return lax.map(lambda keys: [layer(key) for key in keys], keys)

    def _random_layer(self, is_packed: bool, key: jax.Array) -> Weights:
        width, hidden = self.settings["hidden_size"], self.settings["intermediate_size"]
        keys = iter(jax.random.split(key, 16))

        def matrix(name: str, *shape: int) -> jax.Array:
            # As in GPT-2, what writes to the residual stream starts small. Rounding errors then do not grow by layer.
            gain = (2 * self.settings["num_hidden_layers"]) ** -0.5 if name in ("out", "down") else 1.0
            return _random_matrix(next(keys), shape, gain)

        def in_mxfp4(name: str, *shape: int) -> Any:
            rows = jbs.quantize(matrix(name, *shape).reshape(*shape[:-2], shape[-1], shape[-2]), "mxfp4")
            return jbs.prepare(rows).mT if is_packed else jbs.dequantize(rows).mT

        def bias(*shape: int) -> jax.Array:
            return 0.01 * jax.random.normal(next(keys), shape, jnp.bfloat16)

        layer: Weights = {name: jnp.ones(width, jnp.bfloat16) for name in ("attention_norm", "mlp_norm")}
        if not self.experts:
            return layer | {name: in_mxfp4(name, *shape) for name, shape in self.adapted_shapes.items()}
        for name, shape in self.adapted_shapes.items():
            layer |= {name: matrix(name, *shape), f"{name}_bias": bias(shape[1])}
        experts: Weights = {}
        for name, (k, n) in {"gate_up": (width, 2 * hidden), "down": (hidden, width)}.items():
            experts |= {name: in_mxfp4(name, self.experts, k, n), f"{name}_bias": bias(self.experts, n)}
        sinks = jnp.ones(self.settings["num_attention_heads"])
        return layer | {"sinks": sinks, "router": matrix("router", width, self.experts), "experts": experts}


def _random_matrix(key: jax.Array, shape: tuple[int, ...], gain: float = 1.0) -> jax.Array:
    return jax.random.normal(key, shape, jnp.bfloat16) * (gain * shape[-2] ** -0.5)
