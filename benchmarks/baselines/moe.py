"""Defines the contenders for gpt-oss's experts, and the routings to run them on."""

import copy
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import jax_blockscale as jbs
from benchmarks.baselines.matmul import HUMMING_FORMATS
from benchmarks.harness import timing
from benchmarks.workloads.random_arrays import coarse_normal

HIDDEN_SIZE, TOP_K = 2880, 4  # gpt-oss's intermediate size equals its hidden size
ACTIVATION = functools.partial(jbs.swiglu, alpha=1.702, limit=7.0, offset=1.0)
# Calls cycle through copies of a layer with this many experts in all, so that even one token's come from memory.
_CYCLED_EXPERTS = 256


class Routing(NamedTuple):
    ids: jax.Array
    weights: jax.Array
    sizes: jax.Array


def routings(experts: int, tokens: int, is_skewed: bool) -> list[Routing]:
    """Returns a routing for each call of a graph. If skewed, an expert's odds are the inverse of its random rank."""
    rng, drawn = np.random.default_rng(tokens), []
    for _ in range(timing.MAX_COPIES if tokens == 1 else 8 if tokens < 8192 else 4):
        logits = rng.gumbel(size=(tokens, experts)) - is_skewed * np.log(1 + rng.permutation(experts))
        ids = np.argsort(-logits)[:, :TOP_K].astype(np.int32)
        weights = rng.dirichlet([1] * TOP_K, tokens).astype(np.float32)
        drawn.append(Routing(*map(jnp.asarray, (ids, weights, np.bincount(ids.ravel(), minlength=experts)))))
    return drawn


class Layer(NamedTuple):
    gate_up: Any
    down: Any
    gate_up_bias: jax.Array
    down_bias: jax.Array

    @classmethod
    def random(cls, experts: int) -> "Layer":
        """Returns a bfloat16 layer whose weights MXFP4 holds exactly."""
        shapes = ((HIDDEN_SIZE, 2 * HIDDEN_SIZE), (HIDDEN_SIZE, HIDDEN_SIZE), (2 * HIDDEN_SIZE,), (HIDDEN_SIZE,))
        return cls._make(_random_weight((experts, *shape)) for shape in shapes).quantized(jbs.dequantize)

    def quantized(self, finish: Callable[[jbs.QuantizedArray], Any]) -> "Layer":
        gate_up, down = (finish(jbs.quantize(w, "mxfp4", axis=1)) for w in (self.gate_up, self.down))
        return self._replace(gate_up=gate_up, down=down)


@functools.partial(jax.jit, static_argnums=0)
def _random_weight(shape: tuple[int, ...]) -> jax.Array:
    return coarse_normal(0, shape) * HIDDEN_SIZE**-0.5


def _cycled(copies: Sequence[Any], each_call: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(itertools.cycle(copies), each_call))


class Ours:
    """`Ours` runs `ragged_dot` and `moe`. With an `input_format`, every timed call quantizes its activations."""

    def __init__(self, layer: Layer, input_format: str | None) -> None:
        packed = layer.quantized(functools.partial(jbs.prepare, input_format=input_format))
        self.copies = [jax.tree.map(jnp.copy, packed) for _ in range(_CYCLED_EXPERTS // len(layer.down))]
        self._options: dict[str, Any] = {"input_format": input_format, "implementation": "sm90"}

    def graph(self, method: Callable[[Any, Any], Any], x: jax.Array, routings: Sequence[Routing]) -> timing.Graph:
        """Returns the graph of one of the methods below. It is passed only the arrays it needs, to spare the host."""
        copies = [layer.gate_up for layer in self.copies] if method == self.ragged_dot else self.copies
        return timing.jax_graph(
            method, x, _cycled(copies, [r[:2] if method == self.moe else r.sizes for r in routings])
        )

    def ragged_dot(self, rows: jax.Array, call: tuple[Any, jax.Array]) -> Any:
        return jbs.ragged_dot(rows, *call, **self._options)

    def both_matmuls(self, rows: jax.Array, call: tuple[Layer, jax.Array]) -> Any:
        layer, sizes = call
        hidden = jbs.ragged_dot(
            rows, layer.gate_up, sizes, bias=layer.gate_up_bias, epilogue=ACTIVATION, **self._options
        )
        return jbs.ragged_dot(hidden, layer.down, sizes, bias=layer.down_bias, **self._options)

    def moe(self, x: jax.Array, call: tuple[Layer, tuple[jax.Array, jax.Array]]) -> jax.Array:
        layer, (ids, weights) = call
        return jbs.moe(
            x, expert_ids=ids, expert_weights=weights, activation=ACTIVATION, **layer._asdict(), **self._options
        )


def plain_moe(x: jax.Array, call: tuple[Layer, Routing]) -> jax.Array:
    """Runs the layer as JAX users write it, on bfloat16 weights."""
    layer, (ids, weights, _) = call
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(layer.down))
    experts = ids.ravel()[order]
    hidden = ACTIVATION(lax.ragged_dot(x[order // TOP_K], layer.gate_up, sizes) + layer.gate_up_bias[experts])
    results = lax.ragged_dot(hidden, layer.down, sizes) + layer.down_bias[experts]
    return (results[jnp.argsort(order)].reshape(*ids.shape, -1) * weights[..., None]).sum(axis=1).astype(x.dtype)


class Humming:
    """`Humming` is that library's contiguous grouped GEMM. With an `input_format`, every timed call quantizes x."""

    _COMPUTE = json.dumps({"gemm_type": "grouped_contiguous"})

    def __init__(self, layer: Layer, input_format: str | None, **padding: int) -> None:
        from humming.layer import HummingLayer

        self._k_padding = -HIDDEN_SIZE % 128 if input_format else 0  # Humming quantizes whole groups only
        weight = torch.nn.functional.pad(torch.from_dlpack(layer.gate_up).mT, (0, self._k_padding)).contiguous()
        weights, inputs = (copy.copy(HUMMING_FORMATS[each]) for each in ("mxfp4", input_format))
        with torch.device("cuda"):
            packed = HummingLayer(
                *weight.shape[1:], weights, inputs, num_experts=len(weight), torch_dtype=torch.bfloat16, **padding
            )
        packed.load_from_unquantized(weight)
        packed.transform()
        self._config = packed.humming_config
        self._copies = [copy.deepcopy(packed) for _ in range(_CYCLED_EXPERTS // len(weight))]
        torch.cuda.empty_cache()  # lax.ragged_dot needs the room

    def compile(self, rows: int) -> None:
        from humming.kernel.humming import HummingKernel

        HummingKernel.prepare_kernels(self._config.to_str(), self._COMPUTE, self._tuning(rows))

    def graph(self, rows: jax.Array, routings: Sequence[Routing]) -> timing.Graph:
        options = {"compute_config": self._COMPUTE, "tuning_config": self._tuning(len(rows))}
        starts = [torch.tensor([0, *np.cumsum(np.asarray(routing.sizes))], device="cuda") for routing in routings]
        x = torch.nn.functional.pad(torch.from_dlpack(rows), (0, self._k_padding))
        return timing.torch_graph(
            lambda x, call: call[0](x, expert_layout=call[1], **options), x, _cycled(self._copies, starts)
        )

    def _tuning(self, rows: int) -> dict[str, Any]:
        """Returns Humming's own choice of kernel for this many rows."""
        from humming.tune import get_heuristics_config

        return dict(get_heuristics_config(self._config, shape_m=rows, gemm_type="grouped_contiguous"))
