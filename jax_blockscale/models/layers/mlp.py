"""Defines the gated feed-forward layer."""

import functools

import jax
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.layers.linear import Epilogue, K, N, Shard, joined, linear
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

_ACTIVATIONS: dict[str, Epilogue] = {
    "silu": jbs.swiglu,
    "swish": jbs.swiglu,
    "gelu": functools.partial(jbs.geglu, approximate=False),
    "gelu_new": jbs.geglu,
    "gelu_pytorch_tanh": jbs.geglu,
}


def activation_of(settings: Settings, key: str = "hidden_act", default: str = "silu") -> Epilogue:
    return _ACTIVATIONS[settings.choice(key, _ACTIVATIONS, default)]


class MLP(nnx.Module):
    """An `MLP` runs as two matmuls, whose epilogues are the activation and the residual."""

    def __init__(self, weights: Weights, width: int, hidden: int, activation: Epilogue, has_bias: bool = False) -> None:
        outputs = {"gate_proj": hidden, "up_proj": hidden}
        self.gate_up = joined(weights, width, outputs, Shard(N, 2), has_bias, interleaved=True)
        self.down = linear(weights, "down_proj", hidden, width, Shard(K), has_bias)
        self.activation = activation

    def __call__(self, x: jax.Array, epilogue: Epilogue) -> jax.Array:
        return self.down(self.gate_up(x, self.activation, out_dtype=self.down.dtype), epilogue)


def dense_mlp(settings: Settings, weights: Weights, has_bias: bool = False, activation: Epilogue | None = None) -> MLP:
    """Reads the feed-forward layer of a block that has no experts."""
    sizes = settings.hidden_size, settings.integer("intermediate_size")
    return MLP(weights.under("mlp"), *sizes, activation or activation_of(settings), has_bias)
