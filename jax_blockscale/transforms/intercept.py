"""Defines `intercept`, which runs a function that was written for plain arrays on packed weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import DictKey, SequenceKey

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.formats import Format, as_format
from jax_blockscale.ops.matmul.recipe import Recipe, as_recipe
from jax_blockscale.transforms import tracing
from jax_blockscale.transforms.interpreter import Interpreter
from jax_blockscale.transforms.products import Formats
from jax_blockscale.transforms.weight import Name, Weight, is_weight


def intercept(
    fn: Callable[..., Any], *, input_format: Format | str | None = None, recipe: Recipe | str | None = None
) -> Callable[..., Any]:
    """Returns `fn` for arguments that hold `QuantizedArray`s, which it sees as plain arrays of their values.

    Products and lookups run packed, and the element-wise work after a product becomes its epilogue. Any other use of a
    weight expands it, and `explain` tells where and why. A weight that `fn` returns unchanged stays packed.

    Args:
        fn: any function that `jax.jit` can trace. It is traced in every call, so apply `jit` to the result.
        input_format: quantizes the activations of each product by a packed weight, as in `matmul`.
        recipe: "mxfp8", "fp8", "nvfp4", "mxfp4" or a `Recipe`, by which to train the plain weights in the first
            argument. One that rounds stochastically takes its seeds from the activations, and needs no key.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> model = lambda w, x: jax.nn.relu(jnp.einsum("d,dhs->hs", x, w))
    >>> intercept(model)(jbs.quantize(jnp.ones((32, 1, 2)), "mxfp4", axis=0), jnp.ones(32))
    Array([[32., 32.]], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    formats = Formats(
        None if input_format is None else as_format(input_format, "input_format"),
        None if recipe is None else as_recipe(recipe),
    )

    def with_updates(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[int, Any]]:
        """Calls `fn`, and also returns what it has stored in NNX variables, which here are copies of the caller's."""
        variables = _variables((args, kwargs))
        before = [variable.get_raw_value() for variable in variables]
        result, after = fn(*args, **kwargs), (variable.get_raw_value() for variable in variables)
        return result, {index: new for index, new in enumerate(after) if new is not before[index]}

    # A model may be an object, whose attributes are not the wrapper's to have.
    @functools.wraps(fn, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        trains, interpreter = formats.recipe is not None, Interpreter(formats)
        tagged = (
            tuple(
                _tagged(arg, (SequenceKey(index),) * (index > 0), trains and index == 0)
                for index, arg in enumerate(args)
            ),
            {name: _tagged(arg, (DictKey(name),), False) for name, arg in kwargs.items()},
        )
        given = {id(leaf) for leaf in jax.tree.leaves(tagged, tracing.is_leaf)}

        def untagged(leaf: Any) -> Any:
            if not is_weight(leaf):
                return leaf
            if id(leaf) in given:
                return leaf.array
            return interpreter.expanded(leaf, "the result", "the function returns a cast, a view or a part of it")

        result, updates = jax.tree.map(untagged, interpreter.call(with_updates, *tagged), is_leaf=is_weight)
        variables = _variables((args, kwargs)) if updates else []
        for index, value in updates.items():
            variables[index].set_raw_value(value)
        return result

    return intercepted


def _tagged(tree: Any, prefix: tuple[Any, ...], trains: bool) -> Any:
    """Turns a tree's quantized arrays into `Weight`s, and if it `trains`, its plain matrices too."""

    def tag(path: str, leaf: Any) -> Any:
        if isinstance(leaf, QuantizedArray):
            return Weight(check_quantized(leaf), leaf.dtype, Name(path))
        if trains and tracing.is_float_array(leaf) and leaf.ndim > 1:
            return Weight(array := checks.float_array(leaf, path), array.dtype, Name(path))
        return leaf

    return tracing.map_named(tag, tree, prefix)


def _variables(tree: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, tracing.is_variable) if tracing.is_variable(node)]
