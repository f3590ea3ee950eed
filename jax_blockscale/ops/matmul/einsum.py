"""Defines `einsum`, which brings its subscripts down to a `Contraction`."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from opt_einsum.parser import parse_einsum_input

from jax_blockscale.array import regroup
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.matmul.contraction import Contraction
from jax_blockscale.ops.matmul.dot_general import contract_either_way
from jax_blockscale.ops.matmul.prologue import after_prologue_of_either


def einsum(subscripts: str, a: ArrayLike | QuantizedArray, b: ArrayLike | QuantizedArray, **options: Any) -> Any:
    """Computes `jnp.einsum` of two arrays as one `matmul`. A quantized one must be blocked along contracted axes.

    The weight is `b`, unless only `a` is quantized. `options` are `matmul`'s and `preferred_element_type`, with the
    `bias` and the `epilogue` in the shape of this result. That has the operands' promoted dtype by default, as in JAX.

    >>> import jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((2, 16, 3)), "mxfp4", axis=(0, 1))
    >>> einsum("ths,hsd->td", jnp.ones((1, 2, 16)), w)
    Array([[32., 32., 32.]], dtype=float32)
    """
    if (prologue := options.pop("prologue", None)) is not None:
        return after_prologue_of_either(prologue, a, b, lambda a, b: einsum(subscripts, a, b, **options))
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string, not {type(subscripts).__name__}")
    first, second = arguments.plain_or_quantized(a, "a"), arguments.plain_or_quantized(b, "b")
    dtype = jnp.result_type(first.dtype, second.dtype)
    left, right, result, sizes = _parsed(subscripts, first.shape, second.shape)

    (first, left), (second, right) = _without_broadcasts(first, left, sizes), _without_broadcasts(second, right, sizes)
    first, left = _with_only(first, left, right + result)
    second, right = _with_only(second, right, left + result)
    # A quantized array is summed along an axis of its own by contracting that with a broadcast of the other.
    first, left = _broadcast_along(first, left, [label for label in right if label not in left + result], sizes)
    second, right = _broadcast_along(second, right, [label for label in left if label not in right + result], sizes)

    if options.get("preferred_element_type") is None and options.get("out_dtype") is None:
        options["out_dtype"] = dtype
    return contract_either_way(first, second, Contraction(left, right, result), **options)


def _parsed(subscripts: str, *shapes: tuple[int, ...]) -> tuple[str, str, str, dict[str, int]]:
    """Returns the labels of each operand and of the result, with no ellipsis, and the size of each label."""
    try:
        operands, result, _ = parse_einsum_input((subscripts, *shapes), shapes=True)
    except IndexError:
        raise ValueError(f"{subscripts!r} must have subscripts for two operands") from None
    left, right = terms = operands.split(",")
    sizes: dict[str, int] = {}
    for labels, shape in zip(terms, shapes, strict=True):
        if len(labels) != len(shape):
            raise ValueError(f"{subscripts!r} gives {len(labels)} subscripts to an operand of shape {shape}")
        for label, size in zip(labels, shape, strict=True):
            if (known := sizes.get(label, 1)) != 1 and size not in (1, known):
                raise ValueError(f"{subscripts!r} gives one axis the sizes {known} and {size}, of the shapes {shapes}")
            sizes[label] = size if known == 1 else known
    return left, right, result, sizes


def _without_broadcasts(array: Operand, labels: str, sizes: dict[str, int]) -> tuple[Operand, str]:
    """Drops the axes of size one that the other operand has longer."""
    kept = [axis for axis, label in enumerate(labels) if array.shape[axis] == sizes[label]]
    view = View.merging(array.shape, [[axis] for axis in kept])
    squeezed = regroup.viewed(array, view) if isinstance(array, QuantizedArray) else view.apply(array)
    return squeezed, "".join(labels[axis] for axis in kept)


def _with_only(array: Operand, labels: str, needed: str) -> tuple[Operand, str]:
    """Takes a plain array's diagonals, and sums it in float32 along the labels that are not `needed`."""
    kept = "".join(dict.fromkeys(label for label in labels if label in needed))
    if isinstance(array, QuantizedArray):
        if len({*labels}) < len(labels):
            raise ValueError("a quantized operand cannot repeat a subscript; dequantize it to take its diagonal")
        return array, labels
    if kept == labels:
        return array, labels
    return jnp.einsum(f"{labels}->{kept}", array.astype(jnp.float32)), kept


def _broadcast_along(array: Operand, labels: str, new: list[str], sizes: dict[str, int]) -> tuple[Operand, str]:
    if not new:
        return array, labels
    if isinstance(array, QuantizedArray):
        raise ValueError(f"where both operands are quantized, {new[0]!r} must be in the other one or in the result")
    return jnp.broadcast_to(array, (*map(sizes.__getitem__, new), *array.shape)), "".join(new) + labels
