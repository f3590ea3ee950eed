"""These rules hand packed weights to this package's own primitives, which were traced on their plain stand-ins."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.interface import MatmulKind
from jax_blockscale.fusion.graph import Equation
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.per_shard import per_shard_with_quantized
from jax_blockscale.ops.core.primitive import Operation, with_rank
from jax_blockscale.ops.matmul.autodiff import matmul_with_recipe
from jax_blockscale.ops.matmul.primitive import bind_matmul
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.transforms.context import Context
from jax_blockscale.transforms.weight import Weight, is_packed, is_weight


def _matmul(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    """Runs `matmul` or `ragged_dot`. The options of `intercept` apply unless the call has one of its own."""
    params, formats = equation.params, context.formats
    traced, *_ = params["tree"].unflatten(inputs)
    # A recipe quantizes plain values, so a packed weight that reaches it is expanded.
    blocked = [] if traced.options.weight_format else [(traced.x, -1), (traced.w, -2)]
    operands, tag, *epilogue_operands = _operands(context, equation, inputs, blocked)
    rest = (epilogue_operands, params["program"], params["out_mesh_axes"])

    is_open = tag is None and operands.x_format is None and is_weight(traced.w) and not is_weight(traced.x)
    if is_open and isinstance(operands.w, QuantizedArray):
        operands = operands.with_input_format(formats.input_format)
    elif is_open and not is_packed(traced.w) and formats.recipe is not None:
        options = formats.options(operands.x, operands.w, equation.position)
        training = Training.checked(options["recipe"], options["key"], {"x": operands.x, "w": operands.w}, None)
        seed_rank = operands.x.ndim - 1 if operands.kind is MatmulKind.DENSE else 1
        training = jax.tree.map(lambda seed: with_rank(seed, seed_rank), training)
        return jax.tree.leaves(matmul_with_recipe(operands, *rest, training))
    return jax.tree.leaves(bind_matmul(operands.with_quantized_as_constant(), *rest, tag))


def _attention(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    _, key, value, *_ = equation.params["tree"].unflatten(inputs)
    operands = _operands(context, equation, inputs, [(key, -1), (value, -1)])
    attention = Operation.by_primitive[equation.source.primitive]
    return jax.tree.leaves(attention(*operands, options=equation.params["options"]))


def _operands(context: Context, equation: Equation, inputs: Sequence[Any], blocked: Sequence[tuple[Any, int]]) -> Any:
    """Returns a primitive's operands. `blocked` pairs those that may be quantized with the axis for their blocks."""
    arrays = list(inputs)
    for operand, axis in blocked:
        if is_packed(operand) and (q := arguments.as_operand(operand.array, axis)) is not None:
            # One weight may be two operands, of which the first that is left is this one.
            arrays[next(index for index, each in enumerate(arrays) if each is operand)] = q
    avals = [value.aval for value in equation.inputs]
    arrays = context.plain(equation, arrays, avals, "the operation does not take it blocked along these axes")
    return equation.params["tree"].unflatten(arrays)


def _per_shard(context: Context, equation: Equation, inputs: Sequence[Any]) -> Any:
    """Runs `moe` or attention on several devices. Each shard's function is traced later, and intercepted then."""
    # The primitive holds this function until it is lowered, so the function must not hold a tracer.
    tags = [value.with_array(None) if is_weight(value) else None for value in inputs]
    context_type, settings = type(context), (context.formats, context.is_linear)

    def intercepted(function: Callable[..., Any], *arrays: Any) -> Any:
        values = (array if tag is None else tag.with_array(array) for tag, array in zip(tags, arrays, strict=True))
        return context_type(*settings).call(function, *values)

    arrays = [value.array if isinstance(value, Weight) else value for value in inputs]
    return per_shard_with_quantized(equation.params["local"], arrays, intercepted)


RULES = {"jbs_matmul": _matmul, "jbs_ragged_dot": _matmul, "jbs_attention": _attention, "jbs_per_shard": _per_shard}
