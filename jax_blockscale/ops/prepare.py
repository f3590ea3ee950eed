"""`prepare` and `unprepare`."""

import functools
from typing import Any, TypeVar

import jax
from jax import lax

from jax_blockscale.array.layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.backends import registry
from jax_blockscale.formats import Format, as_format
from jax_blockscale.ops import conversion_lowering
from jax_blockscale.ops.primitive import Operation, Site

Tree = TypeVar("Tree")


def prepare(
    q: QuantizedArray, *, input_format: Format | str | None = None, target: str | None = None
) -> QuantizedArray:
    """The same values in the layout that the kernels read. Lossless and idempotent.

    Do it once, outside `jit`: `matmul` lays a weight out again on every call if it is unprepared, or prepared for
    other tensor cores.

    Args:
        q: a weight of at least two axes.
        input_format: the format of the activations that it will meet; None for plain ones, and for
            `precision="highest"`.
        target: the implementation that will read it; by default that of the default device. It need not be present.
    """
    q = check_quantized(q)
    if q.ndim < 2:
        raise ValueError(f"q needs at least two axes to be prepared, but its shape is {q.shape}")
    input_format = None if input_format is None else as_format(input_format, "input_format")
    registry.check_known(target, "target")
    reader = registry.BACKENDS.get(target) if target else registry.choose(None, registry.platform_of(None), None)[0]
    layout = Layout.BF16 if reader is None else reader.layout(input_format, q.format)
    return q if layout == q._layout else _bind(q, layout, target if target == registry.REFERENCE else None)


def unprepare(tree: Tree) -> Tree:
    """Puts every `QuantizedArray` in `tree` back in the packed layout, with its original bytes."""

    def is_quantized(node: object) -> bool:
        return isinstance(node, QuantizedArray)

    return jax.tree.map(lambda node: node._unprepared() if is_quantized(node) else node, tree, is_leaf=is_quantized)


@functools.partial(jax.jit, static_argnames=("layout", "implementation"))
def _bind(q: QuantizedArray, layout: Layout, implementation: str | None) -> QuantizedArray:
    return _prepare(lax.stop_gradient(q), layout=layout, implementation=implementation)


def _result(q: QuantizedArray, layout: Layout, implementation: str | None) -> Any:
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), q)
    return jax.eval_shape(lambda q: q._prepared(layout), types)


def _implement(q: QuantizedArray, layout: Layout, implementation: str | None, site: Site) -> QuantizedArray:
    backend = conversion_lowering.choose("prepare", q, implementation, site, tensor_cores=layout)
    return conversion_lowering.lay_out(backend, q, layout)


_prepare = Operation("prepare", _result, _implement, instead="use fake_quantize")
