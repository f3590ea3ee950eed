"""These functions trace a function of any pytrees, with plain arrays standing in for some of their leaves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath

from jax_blockscale import checks
from jax_blockscale.array import storage, trees
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.ops.core.autodiff import with_replaced
from jax_blockscale.sharding.axes import as_spec
from jax_blockscale.sharding.types import mesh_axes_of
from jax_blockscale.transforms.weight import Weight


class Traced(NamedTuple):
    """A `Traced` is a function's jaxpr, the leaves that are its inputs, and the way back from its outputs."""

    jaxpr: Any
    inputs: list[Any]
    unflatten: Callable[[Sequence[Any]], Any]


def trace(function: Callable[..., Any], args: tuple[Any, ...], is_input: Callable[[Any], bool]) -> Traced:
    """Traces `function(*args)` as a function of the leaves for which `is_input` holds.

    All other leaves reach it as they are, so flags, strings and functions may be among its arguments and its results.
    """
    leaves, tree = jax.tree.flatten(args, is_leaf)
    inputs = [index for index, leaf in enumerate(leaves) if is_input(leaf)]
    unflatten = None

    def flat(*stand_ins: jax.Array) -> list[jax.Array]:
        nonlocal unflatten
        given = jax.tree.unflatten(tree, with_replaced(leaves, inputs, stand_ins))
        results, result_tree = jax.tree.flatten(function(*given))
        outputs = [index for index, result in enumerate(results) if isinstance(result, jax.core.Tracer)]
        others = with_replaced(results, outputs, [None] * len(outputs))

        def unflatten(values: Sequence[Any]) -> Any:
            return jax.tree.unflatten(result_tree, with_replaced(others, outputs, values))

        return [results[index] for index in outputs]

    with trees.standing_in():
        jaxpr = jax.make_jaxpr(flat)(*(_plain_type(leaves[index]) for index in inputs))
    assert unflatten is not None
    return Traced(jaxpr, [leaves[index] for index in inputs], unflatten)


def is_leaf(node: object) -> bool:
    return isinstance(node, Weight) or trees.is_leaf(node)


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """Maps over a tree's leaves and their paths, which are like "layers/3/mlp/up"."""

    def of_node(path: KeyPath, node: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return jax.tree.map(lambda leaf: function(name, leaf), node, is_leaf=is_leaf)

    # Flax wraps an array in a variable or a box, whose own key would only add "value" to every path.
    return jax.tree.map_with_path(
        of_node, tree, is_leaf=lambda node: is_leaf(node) or is_variable(node) or trees.is_box(node)
    )


def is_float_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True) in checks.FLOAT_DTYPES


def is_variable(node: object) -> bool:
    """Tells whether `node` is one of NNX's variables, without importing Flax."""
    return hasattr(type(node), "set_raw_value")


def _plain_type(leaf: Any) -> Any:
    """Returns the type of the plain array that stands in for a leaf."""
    if isinstance(leaf, Weight):
        array, dtype = leaf.array, leaf.dtype
    else:
        array, dtype = trees.unboxed(leaf) if isinstance(leaf, QuantizedArray) else leaf, leaf.dtype
    if not isinstance(array, QuantizedArray):
        return jax.typeof(array)
    return _values_type(jax.typeof(storage.codes(array)), storage.view(array), dtype)


@functools.lru_cache(maxsize=256)  # a model's layers have the same few types
def _values_type(codes: Any, view: View, dtype: np.dtype) -> Any:
    """Returns the type of an array's values, which are sharded as its `codes` are."""
    spec = as_spec(view.labels([(), *mesh_axes_of(codes)][: 1 + view.source_rank]))
    return codes.update(shape=view.shape, dtype=dtype, sharding=codes.sharding.update(spec=spec))
