"""Defines `moe`, a layer of experts, and checks its arguments."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import FLOAT32
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.primitive import with_rank
from jax_blockscale.ops.epilogue.activations import is_gated, swiglu
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue
from jax_blockscale.ops.matmul.ragged_dot import checked_bias, checked_offset
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.ops.moe.layer import Layer, interleaved, run_layer
from jax_blockscale.ops.moe.router import Router
from jax_blockscale.ops.overlap.api import overlap
from jax_blockscale.precision import PrecisionLike

Weight = ArrayLike | QuantizedArray


def moe(
    x: ArrayLike,
    gate_up: Weight | tuple[Weight, Weight],
    down: Weight,
    expert_ids: ArrayLike | None = None,
    expert_weights: ArrayLike | None = None,
    *,
    router: Router | None = None,
    prologue: PrologueFunction | None = None,
    activation: Callable[[jax.Array], jax.Array] = swiglu,
    gate_up_bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    down_bias: ArrayLike | None = None,
    input_format: Format | str | None = None,
    recipe: Recipe | str | None = None,
    key: jax.Array | None = None,
    group_offset: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes, for each token, the weighted sum over its experts of `activation(x @ gate_up + bias) @ down + bias`.

    The sum is rounded to `x.dtype`. So are the activation's result and each expert's, unless that is float16, whose
    range they could exceed. The same inputs give the same bits.

    Args:
        x: `[..., K]`.
        gate_up: `[E, K, 2H]` with gate and up interleaved, which is fastest, or a pair of `[E, K, H]`. Ungated
            experts have one `[E, K, H]`.
        down: `[E, H, N]`.
        expert_ids: `[..., top_k]` integers. One that names no local expert contributes zero.
        expert_weights: `[..., top_k]`.
        router: chooses the ids and the weights instead. For few tokens on a GPU, the kernel that sorts them does that.
        prologue: as in `matmul`. The router sees its result too.
        activation: from `[rows, 2H]`, or `[rows, H]` if ungated, to `[rows, H]`, each row on its own. It fuses as an
            epilogue does.
        gate_up_bias: `[E, 2H]` interleaved, or a pair of `[E, H]`; one `[E, H]` if ungated.
        down_bias: `[E, N]`. It is added before the expert's weight applies.
        input_format: quantizes the activations of both matmuls. Tell `prepare` too.
        recipe: trains plain weights, as in `matmul`.
        key: as in `matmul`.
        group_offset: the id of the first local expert.
        axis_name: a mapped axis over which H is sharded. The result is summed over it, with `down_bias` once.
        precision: as in `matmul`.
        implementation: as in `matmul`.

    >>> import jax_blockscale as jbs
    >>> gate_up, down = (jbs.quantize(jnp.ones(shape), "mxfp4", axis=1) for shape in ((4, 32, 2), (4, 1, 3)))
    >>> moe(jnp.ones(32), gate_up, down, jnp.array([3, 0]), jnp.array([0.25, 0.25]))
    Array([512., 512., 512.], dtype=float32)
    """
    if not callable(activation):
        raise TypeError(f"activation must be a function, not {type(activation).__name__}")
    if not isinstance(router, Router | None):
        raise TypeError(f"router must be a Router or None, not {type(router).__name__}")
    if [expert_ids is None, expert_weights is None] != [router is not None] * 2:
        raise TypeError("moe needs either expert_ids and expert_weights, or a router")

    def run(x: Any) -> jax.Array:
        x, given = checks.float_array(x, "x"), (expert_ids, expert_weights)
        ids, weights = _checked_choices(
            x, *(router(x, precision=precision, implementation=implementation) if router else given)
        )
        gate_ups, last = _checked_weights(x, gate_up, down, activation)
        if router and group_offset is None and (count := np.shape(router.weight)[-1]) != len(last):
            raise ValueError(f"the router has {count} experts, but the layer has {len(last)}; give a group_offset")
        biases = _gate_up_biases(gate_up_bias, gate_ups, last)
        last_bias = None if down_bias is None else checked_bias(down_bias, (len(last), last.shape[-1]), "down_bias")
        options = arguments.options(x, input_format, precision, None, implementation)
        operands = {"x": x, "gate_up": gate_ups[0], "up": gate_ups[-1], "down": last}
        training = Training.checked(recipe, key, operands, input_format)

        if axis_name is not None and last_bias is not None:
            last_bias = jnp.where(lax.axis_index(axis_name) == 0, last_bias, 0)
        offset = checked_offset(group_offset)
        layer = Layer(x, ids, weights, gate_ups, biases, last, with_rank(last_bias, 2), offset, training).widened()
        if axis_name is None:
            return run_layer(layer, activation, options, x.dtype)
        # The shards' partial sums are rounded only once they are summed.
        return lax.psum(run_layer(layer, activation, options, FLOAT32), axis_name).astype(x.dtype)

    return after_prologue(prologue, x, overlap(run) if router else run)


def _checked_choices(x: jax.Array, expert_ids: Any, expert_weights: Any) -> tuple[jax.Array, jax.Array]:
    ids, weights = checks.index_array(expert_ids, "expert_ids"), checks.coefficients(expert_weights, "expert_weights")
    if x.ndim == 0 or ids.ndim == 0 or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise ValueError(
            f"for x [..., K], expert_ids and expert_weights must be [..., top_k], but the shapes are {x.shape}, "
            f"{ids.shape} and {weights.shape}"
        )
    checks.countable(ids.size, "expert_ids")
    return ids, weights


def _checked_weights(x: jax.Array, gate_up: Any, down: Any, activation: Any) -> tuple[list[Operand], Operand]:
    gate_ups = [arguments.operand(w, "gate_up", contracted=-2) for w in _one_or_pair(gate_up, "gate_up")]
    last = arguments.operand(down, "down", contracted=-2)
    if last.ndim != 3:
        raise ValueError(f"down must be [E, H, N], but its shape is {last.shape}")
    expected = (len(last), x.shape[-1], 2 * last.shape[1] // len(gate_ups))
    ungated = (*expected[:2], last.shape[1])
    may_be_ungated = len(gate_ups) == 1 and not is_gated(activation)
    if any(w.shape != expected for w in gate_ups) and not (may_be_ungated and gate_ups[0].shape == ungated):
        advice = f"; ungated experts have one of shape {ungated}, and an activation that keeps the width"
        raise ValueError(
            f"x {x.shape} and down {last.shape} need {'a pair' if len(gate_ups) == 2 else 'one'} of shape {expected}, "
            f"but gate_up has {' and '.join(str(w.shape) for w in gate_ups)}{advice * (len(gate_ups) == 1)}"
        )
    return gate_ups, last


def _gate_up_biases(bias: Any, gate_ups: list[Operand], down: Operand) -> list[jax.Array | None]:
    """Returns a bias for each of the weights, interleaving a pair or splitting one array as needed."""
    count, width = len(gate_ups), sum(w.shape[-1] for w in gate_ups)
    if bias is None:
        return [None] * count
    parts = _one_or_pair(bias, "gate_up_bias")
    if len(parts) == 2 and width != 2 * down.shape[1]:
        raise ValueError("gate_up_bias must be one array, not a pair, since the experts are ungated")
    shape = (len(down), width // len(parts))
    checked = [jnp.broadcast_to(checked_bias(part, shape, "gate_up_bias"), shape) for part in parts]
    if len(checked) == count:
        return [*checked]
    return [interleaved(*checked)] if count == 1 else [checked[0][:, 0::2], checked[0][:, 1::2]]


def _one_or_pair(value: Any, argument: str) -> list[Any]:
    if isinstance(value, tuple | list) and len(value) != 2:
        raise ValueError(f"{argument} must be one array or a pair of gate and up, not {len(value)} arrays")
    return list(value) if isinstance(value, tuple | list) else [value]
