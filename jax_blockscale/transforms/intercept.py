"""Defines `intercept`, which runs a function that was written for plain arrays on packed weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array import trees
from jax_blockscale.array.quantized import Operand, QuantizedArray, check_quantized
from jax_blockscale.formats import Format, as_activation_format
from jax_blockscale.ops.matmul.recipe import Recipe, as_recipe
from jax_blockscale.ops.overlap.api import run_overlapped
from jax_blockscale.transforms import tracing
from jax_blockscale.transforms.interpreter import Interpreter
from jax_blockscale.transforms.options import Formats
from jax_blockscale.transforms.weight import Name, Weight, is_weight


def intercept(
    fn: Callable[..., Any], *, input_format: Format | str | None = None, recipe: Recipe | str | None = None
) -> Callable[..., Any]:
    """Returns `fn` for arguments that hold `QuantizedArray`s, which it sees as plain arrays of their values.

    Products and lookups run packed, and the element-wise work after a product becomes its epilogue. Any other use of a
    weight expands it, and `explain` tells where and why. A weight that `fn` returns unchanged stays packed. The
    result runs under `overlap`, so with few tokens a norm becomes its product's prologue.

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
        None if input_format is None else as_activation_format(input_format, "input_format"),
        None if recipe is None else as_recipe(recipe),
    )

    # A model may be an object, whose attributes are not the wrapper's to have.
    @functools.wraps(fn, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        interpreter, weights = Interpreter(formats), _Weights()
        first = weights.tag(args[0], trains=formats.recipe is not None) if args else None
        rest, named = weights.tag(dict(enumerate(args[1:], 1))), weights.tag(kwargs)
        if formats.recipe is not None and not weights.originals:
            raise ValueError("recipe trains the matrices in fn's first argument, but that holds none")

        def untag(leaf: Any) -> Any:
            if not is_weight(leaf):
                return leaf
            if id(leaf) in weights.originals:
                return weights.originals[id(leaf)]
            return interpreter.expanded(leaf, "the result", "the function returns a cast, a view or a part of it")

        tagged = (first, *rest.values())[: len(args)], {name: named[name] for name in kwargs}

        def run() -> Any:
            outputs = interpreter.call(functools.partial(_with_updates, fn), *tagged)
            return jax.tree.map(untag, outputs, is_leaf=is_weight)

        result, updates = run_overlapped(run)
        variables = _variables((args, kwargs)) if updates else []
        for index, value in updates.items():
            variables[index].set_raw_value(value)
        return result

    return intercepted


class _Weights:
    """`_Weights` turns the leaves of one call's arguments into `Weight`s, and remembers what each was."""

    def __init__(self) -> None:
        self.originals: dict[int, Any] = {}  # by the identity of its `Weight`

    def tag(self, tree: Any, trains: bool = False) -> Any:
        """Takes a tree's quantized arrays, and if it `trains`, its plain matrices too."""

        def weight(path: str, leaf: Any) -> Any:
            array: Operand
            if isinstance(leaf, QuantizedArray):
                array = check_quantized(trees.unboxed(leaf))
            elif trains and tracing.is_float_array(leaf) and leaf.ndim > 1:
                array = jnp.asarray(leaf)
            else:
                return leaf
            self.originals[id(tagged := Weight(array, array.dtype, Name(path or "the first argument")))] = leaf
            return tagged

        return tracing.map_named(weight, tree)


def _with_updates(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[int, Any]]:
    """Calls `fn`, and also returns what it has stored in NNX variables, which here are copies of the caller's."""
    variables = _variables((args, kwargs))
    before = [variable.get_raw_value() for variable in variables]
    result, after = fn(*args, **kwargs), (variable.get_raw_value() for variable in variables)
    return result, {index: new for index, new in enumerate(after) if new is not before[index]}


def _variables(tree: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, tracing.is_variable) if tracing.is_variable(node)]
