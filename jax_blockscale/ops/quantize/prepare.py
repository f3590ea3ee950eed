"""Defines `prepare` and `unprepare`, and the primitive that repacks an array from one layout to another."""

import functools
import math
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, Sharding

from jax_blockscale.array import quantized, storage, trees
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.packed import packed_types
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.formats import SPECS, Format, as_activation_format
from jax_blockscale.ops.core.primitive import Operation, Site, is_quantized
from jax_blockscale.ops.quantize.api import matrix_axes
from jax_blockscale.ops.quantize.lowering import choose_backend, run_repack
from jax_blockscale.precision import Precision
from jax_blockscale.sharding.axes import as_spec, mesh_axes_of_spec
from jax_blockscale.sharding.types import may_be_sharded, mesh_axes_of, shard_counts

Tree = TypeVar("Tree")


def prepare(q: Tree, *, input_format: Format | str | None = None, target: str | None = None) -> Tree:
    """Returns the same values in the layout that the kernels read. Preparing is lossless and idempotent.

    Do it once, outside `jit`: `matmul` repacks a weight on every call if it is unprepared, or prepared for other tensor
    cores. Shard the weight first: each shard is then padded on its own.

    Args:
        q: a weight of at least two axes, or a pytree. Its other leaves and its `KVCache`s stay as they are.
        input_format: the format of the activations that it will meet; None for plain ones, and for
            `precision="highest"`.
        target: the implementation that will read it; by default that of the default device. It need not be present.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> prepare(jbs.quantize(jnp.ones((64, 64)), "mxfp4", axis=0), target="sm90")
    QuantizedArray(mxfp4, shape=(64, 64), axis=-2, dtype=float32, nbytes=2432, prepared)
    """
    input_format = None if input_format is None else as_activation_format(input_format, "input_format")
    registry.check_known(target, "target")
    if Precision.of(None) is Precision.HIGHEST:  # matmuls will then expand their activations
        input_format = None
    reader = registry.BACKENDS.get(target) if target else registry.choose(None, registry.platform_of(None), None)[0]

    def prepared(q: QuantizedArray) -> QuantizedArray:
        if len(storage.shape(q)) < 2:
            raise ValueError(f"q needs at least two axes to be prepared, but its shape is {q.shape}")
        layout = Layout.BF16 if reader is None else reader.layout(input_format, q.format)
        return repack(q, layout, target if target == registry.REFERENCE else None)

    return trees.map_quantized(prepared, q)


def unprepare(tree: Tree) -> Tree:
    """Puts every `QuantizedArray` in `tree` back in the packed layout, with its original bytes and its sharding.

    The tree may be abstract, as `jax.eval_shape` gives it and Orbax takes it to restore into.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> unprepare({"w": prepare(jbs.quantize(jnp.ones((64, 64)), "mxfp4", axis=0))})
    {'w': QuantizedArray(mxfp4, shape=(64, 64), axis=-2, dtype=float32, nbytes=2176)}
    """
    return jax.tree.map(
        lambda node: storage.on_matrices(_packed, node) if is_quantized(node) else node, tree, is_leaf=is_quantized
    )


def _packed(q: QuantizedArray) -> QuantizedArray:
    if not (storage.is_prepared(q) and isinstance(storage.leaves(q)[0], jax.ShapeDtypeStruct)):
        return storage.in_layout(q, None)
    shape, sharding = storage.shape(q), sharding_of(q)
    packed = storage.wrap(packed_types(storage.spec(q), shape), q.format, length=shape[-1], axis=q.axis, dtype=q.dtype)
    if not isinstance(sharding, NamedSharding):
        return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), packed)
    # Padding lets tiles divide where the blocks do not. Such an axis is gathered.
    mesh_axes = [
        entry if max_shards % math.prod(sharding.mesh.shape[axis] for axis in entry) == 0 else ()
        for entry, max_shards in zip(mesh_axes_of_spec(sharding.spec, q.ndim), storage.max_shards(packed), strict=True)
    ]
    leaves, tree = jax.tree.flatten(packed)
    shardings = (sharding.update(spec=as_spec(own)) for own in storage.labels_by_leaf(packed, mesh_axes))
    return jax.tree.unflatten(tree, (leaf.update(sharding=own) for leaf, own in zip(leaves, shardings, strict=True)))


def sharding_of(q: QuantizedArray) -> Sharding | None:
    """Returns the sharding of the array's own axes, read from that of its codes."""
    codes = storage.codes(q)
    sharding = getattr(codes, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return sharding
    mesh_axes = mesh_axes_of_spec(sharding.spec, codes.ndim)[: len(storage.shape(q))]
    return sharding.update(spec=as_spec(storage.view(q).labels(mesh_axes)))


def repack(
    q: QuantizedArray,
    layout: Layout | None,
    implementation: str | None = None,
    num_shards: tuple[int, int] | None = None,
) -> QuantizedArray:
    """Returns `q` in `layout`, or packed for None, repacking each shard on its own device.

    `num_shards` counts the shards to pad separately, along the rows and along the blocked axis. By default they are the
    shards that `q` has.
    """
    if layout == storage.layout(q) and num_shards in (None, storage.padded_shards(q)):
        return q
    if storage.has_view(q) or q.order is not None:
        return storage.on_matrices(lambda matrices: repack(matrices, layout, implementation, num_shards), q)
    if layout is None and not may_be_sharded(q) and not any(mesh_axes_of(jax.typeof(storage.leaves(q)[0]))):
        return storage.unprepare_local(q)
    return _bind(q, layout, (1, 1) if layout is None else num_shards or _shard_counts(q), implementation)


def _shard_counts(q: QuantizedArray) -> tuple[int, int]:
    """Returns how many shards `q` has along its rows and its blocked axis. Shards that split a block do not count."""
    shards, spec = shard_counts(storage.leaves(q)[0])[q.ndim - 2 :], SPECS[q.format]
    sides = zip(
        shards, storage.padded_shards(q), storage.shape(q)[-2:], (spec.block_rows, spec.block or 1), strict=False
    )
    rows, length = (max(count, own) if size % (count * block) == 0 else own for count, own, size, block in sides)
    return rows, length


@functools.partial(jax.jit, static_argnames=("layout", "num_shards", "implementation"))
def _bind(q: QuantizedArray, layout: Layout | None, num_shards: tuple[int, int], implementation: str | None) -> Any:
    num_shards = storage.padded_shards(_result(q, layout, num_shards, implementation))  # unpadded shards count as one
    return _prepare(lax.stop_gradient(q), layout=layout, num_shards=num_shards, implementation=implementation)


def _result(q: QuantizedArray, layout: Layout | None, num_shards: tuple[int, int], implementation: str | None) -> Any:
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), q)
    return jax.eval_shape(lambda q: run_repack(None, q, layout, num_shards), types)


def _implement(
    q: QuantizedArray, layout: Layout | None, num_shards: tuple[int, int], implementation: str | None, site: Site
) -> QuantizedArray:
    shards, op = site.shards, "unprepare" if layout is None else "prepare"
    backend = choose_backend(op, q, implementation, site, tensor_cores=layout)
    own = max(num_shards[0] // shards.count("rows"), 1), max(num_shards[1] // shards.count("length"), 1)
    return run_repack(backend, q, layout, own, shards.axes("length"))


_prepare = Operation("prepare", _result, _implement, matrix_axes)


quantized.Operations.repack = repack
