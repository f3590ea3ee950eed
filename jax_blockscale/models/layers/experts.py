"""Defines a mixture of experts (MoE), and reads experts in the three ways that checkpoints store them."""

import enum
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.layers.columns import Columns
from jax_blockscale.models.layers.linear import Epilogue
from jax_blockscale.models.layers.mlp import MLP
from jax_blockscale.models.layers.table import Table
from jax_blockscale.models.sources import Tensor
from jax_blockscale.models.weights import Original, Weights, can_stack, format_of, have_one_order, plain, values_of

Router = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # gives each token's experts, and their weights


class Layout(enum.Enum):
    """A `Layout` is the way in which a checkpoint stores a layer's experts."""

    APART = "each expert has its own gate_proj, up_proj and down_proj"
    STACKED = "there are two stacks, and gate_up_proj has the gate's rows first"
    GPT_OSS = "there are two stacks with biases, gate and up are interleaved, and a plain stack is [E, K, N]"


class Experts(nnx.Module):
    """`Experts` holds a layer's experts as two stacks, which a mesh shards by expert.

    Where an expert's gate and up differ in their order, `gate_up` holds only the gates, and `up` is a third stack.
    """

    def __init__(
        self, weights: Weights, count: int, width: int, hidden: int, activation: Epilogue, layout: Layout | None = None
    ) -> None:
        weights = weights.under("experts")
        self.layout = layout or (Layout.STACKED if "gate_up_proj" in weights else Layout.APART)
        self.path, self.activation = weights.path, activation
        self.gate_and_up, self.halves = Columns((hidden, hidden), interleaved=True), Columns((hidden, hidden))
        self.dtype, self.input_format, self.precision = weights.dtype, weights.input_format, weights.precision

        gate_up, *up, down = self._read(weights, count, width, hidden)
        axis = weights.shard_axis("*", down, 0)
        self.gate_up, self.down = weights.kernel(gate_up, axis), weights.kernel(down, axis)
        self.up = nnx.data(weights.kernel(up[0], axis) if up else None)
        sizes = {"gate_up_proj_bias": 2 * hidden, "down_proj_bias": width} if self.layout is Layout.GPT_OSS else {}
        self.biases = nnx.List([weights.param(name, count, size, axis=axis) for name, size in sizes.items()])

    def __call__(self, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        gate_up_bias, down_bias = [bias[...] for bias in self.biases] or (None, None)
        return jbs.moe(
            x.astype(self.dtype),
            self.gate_up.get_value() if self.up is None else (self.gate_up.get_value(), self.up.get_value()),
            self.down.get_value(),
            ids,
            weights,
            activation=self.activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            input_format=self.input_format,
            precision=self.precision,
        )

    def tensors(self, fetch: Callable[[nnx.Variable], Any]) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights as the checkpoint has them. `fetch` gives a variable's whole value."""
        gate_up, down = fetch(self.gate_up), fetch(self.down)
        if self.layout is Layout.APART:
            pair = self.gate_and_up.split(gate_up) if self.up is None else [gate_up, fetch(self.up)]
            for name, stack in zip(("gate", "up", "down"), (*pair, down), strict=True):
                yield from ((f"{self.path}{index}.{name}_proj.weight", each.mT) for index, each in enumerate(stack))
            return
        if self.layout is Layout.STACKED:
            gate_up = self.halves.join(self.gate_and_up.split(gate_up))
        for name, stack in ("gate_up_proj", gate_up), ("down_proj", down):
            yield self.path + name, stack if self.layout is Layout.GPT_OSS and not format_of(stack) else stack.mT

    def originals(self, weights: Weights) -> Iterator[Original]:
        """Yields both stacks as they were, if loading has quantized them. `weights` must quantize nothing."""
        if weights.has_quantized(self.path):
            count, hidden, width = self.down.shape
            *pair, down = self._read(weights.under(self.path.removesuffix(".")), count, width, hidden)
            gate_up = pair[0] if len(pair) == 1 else self.gate_and_up.join([*map(plain, pair)])
            for name, variable, original in ("gate_up_proj", self.gate_up, gate_up), ("down_proj", self.down, down):
                # Only a stack that is still as it was stored has an order.
                is_reordered = getattr(variable.get_value(), "order", None) is not None
                if not is_reordered and variable.shape == original.shape:
                    yield weights.root + self.path + name, variable, original

    def _read(self, weights: Weights, count: int, width: int, hidden: int) -> tuple[Tensor, ...]:
        """Returns `[E, K, 2H]` with gate and up interleaved, or else both apart, and then `[E, H, K]`."""
        if self.layout is Layout.APART:
            gates_and_ups, downs = [], []
            for expert in map(weights.under, map(str, range(count))):
                gates_and_ups += expert.matrices(dict.fromkeys(("gate_proj.weight", "up_proj.weight"), (hidden, width)))
                downs += expert.matrices({"down_proj.weight": (width, hidden)})
            gates_and_ups, downs = _in_one_format(gates_and_ups, weights), _in_one_format(downs, weights)
            pair = [_stack(gates_and_ups[0::2]), _stack(gates_and_ups[1::2])]
            return *([self.gate_and_up.join(pair)] if have_one_order(*pair) else pair), _stack(downs)

        is_gpt_oss = self.layout is Layout.GPT_OSS
        (gate_up,) = weights.matrices({"gate_up_proj": (count, 2 * hidden, width)}, is_transposed=is_gpt_oss)
        (down,) = weights.matrices({"down_proj": (count, width, hidden)}, is_transposed=is_gpt_oss)
        return gate_up.mT if is_gpt_oss else self.gate_and_up.join(self.halves.split(gate_up.mT)), down.mT


class SoftmaxRouter(nnx.Module):
    """A `SoftmaxRouter` holds the arrays of a `jbs.Router`."""

    def __init__(self, table: Table, top_k: int, bias: nnx.Param | None = None, normalizes: bool = True) -> None:
        self.table, self.top_k, self.bias, self.normalizes = table, top_k, nnx.data(bias), normalizes

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        bias = None if self.bias is None else self.bias[...]
        router = jbs.Router(self.table.rows.get_value().mT, self.top_k, bias, self.normalizes)
        return router(x.astype(self.table.dtype), precision=self.table.precision)


class MixtureOfExperts(nnx.Module):
    """A `MixtureOfExperts` sends each token to a few experts, and to a `shared` one if there is that."""

    def __init__(self, router: Router, experts: Experts, shared: MLP | None = None) -> None:
        self.router, self.experts, self.shared = router, experts, nnx.data(shared)

    def __call__(self, x: jax.Array, epilogue: Epilogue) -> jax.Array:
        routed = self.experts(x, *self.router(x))
        return epilogue(routed) if self.shared is None else self.shared(x, lambda y: epilogue(y + routed))


def _in_one_format(matrices: list[Tensor], weights: Weights) -> list[Tensor]:
    """Expands experts that differ in format, since a stack has only one."""
    if can_stack(matrices):
        return matrices
    message = (
        "the experts under %s differ in format, so they are expanded to %s; a format for all would keep them packed"
    )
    logging.getLogger("jax_blockscale").warning(message, weights.root + weights.path, weights.dtype)
    return [values_of(matrix, weights.dtype) for matrix in matrices]


@jax.jit
def _stack(matrices: Sequence[Any]) -> Tensor:
    """Stacks `[N, K]` matrices as `[E, K, N]`."""
    return (jbs.stack(matrices) if format_of(matrices[0]) else jnp.stack(matrices)).mT
