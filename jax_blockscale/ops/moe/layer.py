"""Runs `moe` on checked arguments: on one device, or on shards of the tokens, the experts and the hidden axis."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.quantized import Operand
from jax_blockscale.backends.interface import MatmulOptions
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.fusion.program import COLUMN_PAIR, FLOAT32, ONE_COLUMN
from jax_blockscale.ops.core.autodiff import is_traced
from jax_blockscale.ops.core.per_shard import per_shard
from jax_blockscale.ops.core.saveable import StandIn, saveable
from jax_blockscale.ops.epilogue import activations
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul import ragged_dot
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.ops.moe import routing
from jax_blockscale.ops.moe.shard_activation import ShardActivation
from jax_blockscale.sharding import types
from jax_blockscale.sharding.axes import Axes, max_shards_for_blocks
from jax_blockscale.sharding.shards import Shards

Activation = Callable[[jax.Array], jax.Array]


class Layer(NamedTuple):
    """A `Layer` holds the arrays of one call of `moe`."""

    x: jax.Array  # [..., K]
    ids: jax.Array  # [..., top_k]
    weights: jax.Array  # [..., top_k]: the router's weights
    gate_ups: list[Operand]  # one weight, with any gate and up interleaved, or one for each
    gate_up_biases: list[jax.Array | None]
    down: Operand
    down_bias: jax.Array | None  # [E or 1, N or 1]
    offset: jax.Array  # the id of the first local expert
    training: Training | None

    @property
    def activation_width(self) -> int:
        """Returns the columns of the activation's input: 2H if the experts are gated, and otherwise H."""
        return sum(w.shape[-1] for w in self.gate_ups)

    def widened(self) -> "Layer":
        """Casts a float16 layer to float32, since what it weights and sums may overflow where the total does not."""
        if self.x.dtype != jnp.float16:
            return self
        names = ("x", "weights", "gate_up_biases", "down_bias")
        return self._replace(**jax.tree.map(lambda a: a.astype(FLOAT32), {name: getattr(self, name) for name in names}))


def run_layer(layer: Layer, activation: Activation, options: MatmulOptions, dtype: np.dtype) -> jax.Array:
    """Returns the experts' weighted sum in `dtype`. Each result is first rounded to that, or to x's if it is wider."""
    is_cacheable = activations.is_pure(activation) and not is_traced(layer)
    return (_run_jitted if is_cacheable else _run)(layer, activation, options, dtype)


def _run(layer: Layer, activation: Activation, options: MatmulOptions, dtype: np.dtype) -> jax.Array:
    if types.may_be_sharded(layer) and (fused := _for_any_shard(activation, layer)):
        (experts, hidden, columns), out = layer.down.shape, _run_sharded(layer, fused, options, dtype)
        return saveable(out, StandIn.of_batched(experts, layer.ids.size, hidden, columns, dtype))
    x, ids, weights = map(types.gathered, layer[:3])
    return _run_local(layer._replace(x=x, ids=ids, weights=weights), activation, options, dtype)


_run_jitted = jax.jit(_run, static_argnums=(1, 2, 3))


def interleaved(gate: jax.Array, up: jax.Array) -> jax.Array:
    return lax.collapse(jnp.stack([gate, up], axis=-1), 1)


def _run_local(layer: Layer, activation: Activation, options: MatmulOptions, dtype: np.dtype) -> jax.Array:
    tokens, implementation = math.prod(layer.x.shape[:-1]), options.implementation
    x, ids, weights = (array.reshape(tokens, array.shape[-1]) for array in layer[:3])
    rows, sizes, row_indices = routing.dispatch(x, ids, layer.offset, len(layer.down), implementation)

    def multiply(index: int, x: jax.Array, w: Operand, bias: Any, dtype: np.dtype, epilogue: Any = None) -> jax.Array:
        operands = MGroupedOperands(x, w, bias, options, sizes, jnp.int32(0))
        return ragged_dot.multiply(
            operands, epilogue, OutputSpec(dtype), layer.training and layer.training.with_stream(index)
        )

    # A pair takes a matmul each, since interleaving the weights here would read every expert.
    gate = multiply(0, rows, layer.gate_ups[0], layer.gate_up_biases[0], FLOAT32) if len(layer.gate_ups) == 2 else None
    activate = functools.partial(_activate, activation, layer.down.shape[1], gate)
    hidden = multiply(1, rows, layer.gate_ups[-1], layer.gate_up_biases[-1], x.dtype, activate)
    results = types.gathered(multiply(2, hidden, layer.down, layer.down_bias, jnp.promote_types(x.dtype, dtype)))
    out = routing.combine(results, row_indices, weights, dtype, implementation)
    return out.reshape(*layer.x.shape[:-1], out.shape[-1])


def _activate(activation: Activation, width: int, gate: jax.Array | None, y: jax.Array) -> jax.Array:
    y = y if gate is None else interleaved(gate, y)
    hidden, expected = activation(y), (y.shape[0], width)
    if getattr(hidden, "shape", None) != expected:
        advice = "; for a gated activation, gate_up must be [E, K, 2H]" if y.shape == expected else ""
        raise ValueError(
            f"activation must turn {y.shape} into one array of shape {expected}, but it gave {hidden}{advice}"
        )
    return hidden


def _for_any_shard(activation: Activation, layer: Layer) -> ShardActivation | None:
    """Returns the activation in a form that runs on a shard of any size, or None if it has none."""
    aval, hidden = jax.typeof(layer.offset), layer.down.shape[1]
    sharding = aval.sharding.update(spec=jax.P())
    aval = aval.update(shape=(layer.ids.size, layer.activation_width), dtype=FLOAT32, sharding=sharding)
    span = ONE_COLUMN if layer.activation_width == hidden else COLUMN_PAIR
    return ShardActivation.of(functools.partial(_activate, activation, hidden, None), aval, span)


@functools.partial(jax.jit, static_argnames=("options", "dtype"))
def _run_sharded(layer: Layer, activation: ShardActivation, options: MatmulOptions, dtype: np.dtype) -> jax.Array:
    """Runs the layer on each shard, which routes its own tokens to its own experts."""

    def local(shards: Shards, layer: Layer, activation: ShardActivation) -> jax.Array:
        layer = layer._replace(
            down_bias=jax.tree.map(lambda bias: jnp.where(shards.index("h") == 0, bias, 0), layer.down_bias),
            offset=layer.offset + shards.index("e") * len(layer.down),
            training=layer.training and layer.training.with_stream(shards.unique_index()),
        )
        return _run_local(layer, activation, options, FLOAT32 if shards.axes("e", "h") else dtype)

    operands = (layer, jax.tree.map(lambda scalar: scalar.reshape(1, 1), activation))
    result = jax.ShapeDtypeStruct((*layer.x.shape[:-1], layer.down.shape[-1]), dtype)
    tokens, count = " ".join(f"t{axis}" for axis in range(layer.x.ndim - 1)), len(layer.gate_ups)
    training = layer.training and layer.training.axis_names
    names = Layer._make([*[f"{tokens} _"] * 3, ["e _ h"] * count, ["e h"] * count, "e h _", "e _", "", training])
    limits = {"h": max_shards_for_blocks(layer.down.shape[1], _hidden_block(layer, options))}
    axes = Axes.of(
        (operands, (names, jax.tree.map(lambda _: "_ _", activation))), (result, f"{tokens} _"), f"e {tokens} h", limits
    )
    axes = dataclasses.replace(axes, may_reduce_scatter=True, pinned_axis="e")
    axes = axes.with_out_sharding(axes.results[0], types.mesh_axes_of(jax.typeof(layer.x)))
    out: jax.Array = per_shard(local, operands, result, axes)
    return out


def _hidden_block(layer: Layer, options: MatmulOptions) -> int:
    """Returns the length of the blocks in which hidden values are quantized, or 1 if they are not."""
    format = layer.training.recipe.activations if layer.training else options.input_format
    return SPECS[Format(format)].block_length(1) if format else 1
