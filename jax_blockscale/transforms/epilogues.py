"""These functions choose which of the equations after a product become its epilogue."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_blockscale import checks
from jax_blockscale.fusion.builder import joined_axis
from jax_blockscale.fusion.graph import CALLS, Equation, Value, ranges_taken
from jax_blockscale.fusion.operations import DTYPES, ELEMENTWISE, IDENTITIES
from jax_blockscale.transforms.equations import CAST, RESHAPES, open_jaxpr
from jax_blockscale.transforms.weight import is_weight

_ELEMENTWISE = frozenset((*ELEMENTWISE, *IDENTITIES, CAST))
# A kernel does these to an operand as it reads it, where XLA would take a kernel of its own for each.
_OF_OPERANDS = frozenset((CAST, "broadcast_in_dim", "reshape", "squeeze", "iota", "pvary"))


class Chain(NamedTuple):
    """A `Chain` is the equations that follow a product. Nothing else reads their values, except for `result`."""

    equations: list[Equation]
    result: Value


def choose(product: Equation, users: Mapping[Value, Sequence[Equation | None]], taken: Container[Equation]) -> Chain:
    """Returns the longest chain of element-wise equations after `product` that are not `taken` by another's.

    A chain leaves one value in memory, since a second would cost the kernel more than it saves. Every equation in it
    comes before that value's first reader, so the product can wait until the last one's other inputs are there.
    """
    (output,), equations = product.outputs, []
    best, unread = Chain([], output), {output: {*users[output]}}  # the readers of each value that are still to come
    # `ragged_dot` gives zeros in rows that are in no group, whatever its epilogue would make of them.
    zeros = {output} if product.name == "ragged_dot_general" else None
    while readers := [each for each in set().union(*unread.values()) if each is not None]:
        equation = min(readers, key=lambda each: each.position)
        if equation in taken or not _follows(equation, unread):
            break
        equations.append(equation)
        unread = {value: rest for value, readers_ in unread.items() if (rest := readers_ - {equation})}
        unread |= {value: {*users[value]} for value in equation.outputs if users.get(value)}
        if zeros is not None and _keeps_zero(equation.source, [value in zeros for value in equation.inputs]):
            zeros.update(equation.outputs)
        if len(unread) == 1 and _is_worth_storing(equation) and (zeros is None or unread.keys() <= zeros):
            best = Chain([*equations], *unread)
    return best


def operand_equations(chain: Chain, known: Mapping[Value, Any]) -> list[Equation]:
    """Returns the casts and broadcasts by which the chain's other inputs were made from plain `known` values."""
    found: set[Equation] = set()
    pending = [value for equation in chain.equations for value in equation.inputs]
    while pending:
        equation = pending.pop().producer
        if equation is None or equation.name not in _OF_OPERANDS or equation in found:
            continue
        if all(value in known and not is_weight(known[value]) for value in equation.inputs):
            found.add(equation)
            pending += equation.inputs
    return sorted(found, key=lambda equation: equation.position)


def _follows(equation: Equation, inside: Container[Value]) -> bool:
    """Tells whether a kernel can run an equation on the values `inside` it."""
    if equation.has_effects or len(equation.outputs) != 1 or equation.outputs[0].aval.dtype not in DTYPES:
        return False
    output, own = equation.outputs[0].aval, [value.aval for value in equation.inputs if value in inside]
    if equation.name in RESHAPES:
        return own[0].size == output.size
    if equation.name == "slice":  # the even or the odd columns, as of interleaved gate and up
        ((*_, last),), size = ranges_taken(equation.source), own[0].shape[-1]
        return 2 * output.size == own[0].size and last in (range(0, size, 2), range(1, size, 2))
    if joined_axis(equation.source) == output.ndim - 1:  # their results side by side again, as after RoPE
        return len(own) == 2
    return all(each.shape == output.shape for each in own) and _is_elementwise(equation.source)


def _is_elementwise(equation: JaxprEqn) -> bool:
    if (name := equation.primitive.name) not in CALLS:
        return name in _ELEMENTWISE
    body = open_jaxpr(equation.params[CALLS[name]])
    return all(each.primitive.name in _OF_OPERANDS or _is_elementwise(each) for each in body.eqns)


def _is_worth_storing(equation: Equation) -> bool:
    """Tells whether a chain may end here. Whatever reads a value can move it or widen it for nothing."""
    source, dtype = equation.inputs[0].aval, equation.outputs[0].aval.dtype
    if equation.only_moves or (equation.name == CAST and dtype.itemsize > source.dtype.itemsize):
        return False
    return dtype in checks.FLOAT_DTYPES or not jnp.issubdtype(dtype, jnp.floating)


_ZERO_IF_FIRST = frozenset(
    (*RESHAPES, *IDENTITIES, CAST, "stop_gradient", "slice", "neg", "abs", "square", "tanh", "erf", "div")
)
_ZERO_IF_ALL = frozenset(("add", "sub", "max", "min"))


def _keeps_zero(equation: JaxprEqn, are_zero: Sequence[bool]) -> bool:
    """Tells whether an equation's output is sure to be zero where these of its inputs are."""
    name = equation.primitive.name
    are_zero = [known or _is_zero(atom) for known, atom in zip(are_zero, equation.invars, strict=True)]
    if name in CALLS:
        body = open_jaxpr(equation.params[CALLS[name]])
        zeros = {variable for variable, is_zero in zip(body.invars, are_zero, strict=True) if is_zero}
        for each in body.eqns:
            if _keeps_zero(each, [not isinstance(atom, Literal) and atom in zeros for atom in each.invars]):
                zeros.update(each.outvars)
        return all(not isinstance(atom, Literal) and atom in zeros for atom in body.outvars)
    if name in _ZERO_IF_FIRST or (name == "integer_pow" and equation.params["y"] > 0):
        return are_zero[0]
    return any(are_zero) if name == "mul" else name in _ZERO_IF_ALL and all(are_zero)


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and np.ndim(atom.val) == 0 and bool(atom.val == 0)
