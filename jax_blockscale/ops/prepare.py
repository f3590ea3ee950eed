"""`prepare` and `unprepare`."""

from typing import TypeVar

import jax

from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.backends import registry
from jax_blockscale.formats import Format, as_format

Tree = TypeVar("Tree")


def prepare(
    q: QuantizedArray, *, input_format: Format | str | None = None, target: str | None = None
) -> QuantizedArray:
    """The same values in the layout that the kernels read. Lossless and idempotent.

    Do it once, outside `jit`: `matmul` lays an unprepared weight out again on every call.

    Args:
        q: a weight of at least two axes.
        input_format: the format of the activations that it will meet; None for plain ones.
        target: the implementation that will read it. One layout serves every format and target today.
    """
    q = check_quantized(q)
    if q.ndim < 2:
        raise ValueError(f"q needs at least two axes to be prepared, but its shape is {q.shape}")
    if input_format is not None:
        as_format(input_format, "input_format")
    registry.check_known(target, "target")
    return q._prepared()


def unprepare(tree: Tree) -> Tree:
    """Puts every `QuantizedArray` in `tree` back in the packed layout, with its original bytes."""

    def is_quantized(node: object) -> bool:
        return isinstance(node, QuantizedArray)

    return jax.tree.map(lambda node: node._unprepared() if is_quantized(node) else node, tree, is_leaf=is_quantized)
