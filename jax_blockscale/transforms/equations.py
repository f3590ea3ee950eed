"""These functions read what JAX's equations do to their first input, or to the jaxprs that they call."""

from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_blockscale import checks
from jax_blockscale.array.view import View
from jax_blockscale.fusion.graph import types_of
from jax_blockscale.ops.matmul.contraction import Contraction

CAST = "convert_element_type"
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "transpose")
# These change no value. Each output is the input at the same position.
IDENTITIES = (
    *("copy", "name", "stop_gradient", "optimization_barrier"),
    *("pvary", "sharding_constraint", "reshard", "device_put"),
)
SLICES = ("slice", "split", "unstack")
INDEXINGS = ("dynamic_slice", "gather")
ALL_GATHERS = ("all_gather", "all_gather_invariant")
MOVES = frozenset((CAST, *RESHAPES, *IDENTITIES, *SLICES, *INDEXINGS, *ALL_GATHERS))
PRODUCTS = ("dot_general", "ragged_dot_general")
ALL_PRODUCTS = (*PRODUCTS, "jbs_matmul", "jbs_ragged_dot")


def is_float_cast(equation: JaxprEqn) -> bool:
    return equation.primitive.name == CAST and equation.params["new_dtype"] in checks.FLOAT_DTYPES


def view_after(equation: JaxprEqn, view: View) -> View | None:
    """Returns a view as one of `RESHAPES` leaves it, or None if no view can describe that."""
    (result,) = types_of(equation.outvars)
    if equation.primitive.name == "transpose":
        return view.transpose(equation.params["permutation"])
    if result.size != types_of(equation.invars)[0].size:
        return None
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        view = view.transpose(equation.params["dimensions"])
    return view.reshape(result.shape)


class Indexing(NamedTuple):
    """An `Indexing` takes whole slices of an array, at traced positions along one `axis`."""

    axis: int
    output: View  # the equation's output, as a view of `[*positions, *the array's other axes]`


def indexing_of(equation: JaxprEqn) -> Indexing | None:
    """Returns what one of `INDEXINGS` does, or None unless it takes single positions along a single axis."""
    operand, indices, *_ = types_of(equation.invars)
    sizes, numbers = equation.params["slice_sizes"], equation.params.get("dimension_numbers")
    indexed = range(operand.ndim) if numbers is None else numbers.start_index_map
    cut = [axis for axis, size in enumerate(sizes) if size != operand.shape[axis]]
    cut = cut or [axis for axis in indexed if sizes[axis] == 1][:1]
    if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in indexed or (numbers and numbers.operand_batching_dims):
        return None

    (axis,), positions = cut, () if numbers is None else indices.shape[:-1]
    others = [each for each in range(operand.ndim) if each != axis]
    collapsed = () if numbers is None else numbers.collapsed_slice_dims
    places = {each: [len(positions) + index] for index, each in enumerate(others)}
    kept = (places.get(each, []) for each in range(operand.ndim) if each not in collapsed)
    batch, rank = iter(range(len(positions))), types_of(equation.outvars)[0].ndim
    groups = [next(kept) if numbers is None or each in numbers.offset_dims else [next(batch)] for each in range(rank)]
    return Indexing(axis, View.merging((*positions, *(operand.shape[each] for each in others)), groups))


def is_lookup(equation: JaxprEqn) -> bool:
    """Tells whether one of `INDEXINGS` reads a table, whose rows are activations, and not a stack of weights."""
    return sum(size != 1 for size in equation.params["slice_sizes"]) < 2


def contraction_of(equation: JaxprEqn) -> Contraction:
    """Returns the labels of a `dot_general`, with `rhs` as the weight."""
    return Contraction.of_dot_general(
        equation.params["dimension_numbers"], *(x.ndim for x in types_of(equation.invars))
    )


def is_matmul(labels: Contraction) -> bool:
    """Tells whether the weight has both K and N. Without either, the product is element-wise work or a sum."""
    return bool(labels.contracted) and any(label not in labels.x for label in labels.w)


def ragged_axes(equation: JaxprEqn) -> tuple[int, int, int] | None:
    """Returns the axes E, K and N of a `ragged_dot_general`'s `rhs`, or None unless it is `lax.ragged_dot` of that."""
    numbers, (lhs, rhs, sizes) = equation.params["ragged_dot_dimension_numbers"], types_of(equation.invars)
    (lhs_contracted, rhs_contracted), _ = numbers.dot_dimension_numbers
    is_m_grouped = tuple(lhs_contracted) == (1,) and tuple(numbers.lhs_ragged_dimensions) == (0,)
    if (lhs.ndim, rhs.ndim, sizes.ndim) != (2, 3, 1) or not is_m_grouped or equation.params["group_offset"] is not None:
        return None
    (e,), (k,) = numbers.rhs_group_dimensions, rhs_contracted
    return e, k, 3 - e - k


def scan_inputs(equation: JaxprEqn) -> tuple[int, int]:
    """Returns how many constants and carries a `scan` has. Its parameters for that vary with JAX's version."""
    body = open_jaxpr(equation.params["jaxpr"])

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(whole.shape == own.shape for whole, own in zip(types_of(outer), types_of(inner), strict=True))

    carries = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carries, carries


def open_jaxpr(jaxpr: Any) -> Any:
    """Returns a jaxpr without its constants, which older versions of JAX keep in a wrapper."""
    return getattr(jaxpr, "jaxpr", jaxpr)
