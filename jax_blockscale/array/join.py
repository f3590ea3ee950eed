"""`concatenate`, `stack` and `interleave` join quantized arrays without requantizing them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array import orders, regroup, storage
from jax_blockscale.array.arrangement import Arrangement
from jax_blockscale.array.packed import Packed, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.formats import SPECS, Format

_BLOCK_FP8 = {Format.FP8_1X128, Format.FP8_128X128}


def concatenate(qs: Sequence[QuantizedArray], axis: int = 0) -> QuantizedArray:
    """Joins arrays of one format along `axis`, exactly. The result is prepared if they all are.

    Along the blocked axis, all but the last must end on a whole block, and `nvfp4` rows must agree in their
    tensor scale: a traced one that does not gives NaN. Joining inside an `fp8_128x128` block gives `fp8_1x128`.
    Along the rows, the arrays must agree in their `order`, and traced ones that do not give NaN too.

    >>> import jax_blockscale as jbs
    >>> q, k = (jbs.quantize(jnp.ones((32, n)), "mxfp4", axis=0) for n in (8, 2))
    >>> concatenate([q, k], axis=1).shape
    (32, 10)
    """
    qs = _check_joinable(qs, "qs")
    first, axis = qs[0], checks.integer(axis, "axis")
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"axis={axis} is out of range for shape {first.shape}")
    axis = axis % first.ndim - first.ndim
    _check_shapes(qs, free_axis=axis)

    if any(map(storage.has_view, qs)):
        return _concatenate_views(qs, axis)
    if axis == first.axis:
        return _concatenate_blocks(qs)
    stored_axis = min(axis, -2)
    splits_blocks = stored_axis == -2 and any(q.shape[axis] % SPECS[q.format].block_rows for q in qs[:-1])
    return _join(qs, lambda leaves: jnp.concatenate(leaves, first.ndim + stored_axis), stored_axis == -2, splits_blocks)


def stack(qs: Sequence[QuantizedArray]) -> QuantizedArray:
    """Stacks arrays of one format and shape along a new first axis, exactly, as for `scan` or experts.

    >>> import jax_blockscale as jbs
    >>> expert = jbs.quantize(jnp.ones((32, 8)), "mxfp4", axis=0)
    >>> stack([expert, expert]).shape
    (2, 32, 8)
    """
    qs = _check_joinable(qs, "qs")
    _check_shapes(qs)
    are_rows = len(storage.shape(qs[0])) == 1
    if len({(jax.tree.structure(q), storage.shape(q)) for q in qs}) == 1 and (qs[0].order is None or not are_rows):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *qs)
    if any(map(storage.has_view, qs)):
        own = Arrangement.of(qs[0])
        matrices = _matrices(qs, own)
        return _prepared_like(storage.viewed_as(stack(matrices), own.viewed(matrices[0])), qs)
    return _join(qs, jnp.stack, are_rows, splits_blocks=False)


def interleave(a: QuantizedArray, b: QuantizedArray) -> QuantizedArray:
    """Alternates the output channels of two weights, exactly: `a` gives the even ones, as `swiglu`'s gate.

    Output channels are the last axis that is not blocked. `fp8_128x128` gives `fp8_1x128`.

    >>> import jax_blockscale as jbs
    >>> gate, up = (jbs.quantize(jnp.full((32, 2), value), "mxfp4", axis=0) for value in (1.0, 2.0))
    >>> jbs.dequantize(interleave(gate, up))[0]
    Array([1., 2., 1., 2.], dtype=float32)
    """
    qs = _check_joinable([check_quantized(a, "a"), check_quantized(b, "b")], "a and b")
    _check_shapes(qs)
    if a.ndim < 2:
        raise ValueError(f"a and b need at least two axes to be interleaved, but their shape is {a.shape}")
    if any(map(storage.has_view, qs)):
        return _interleave_views(qs)
    rows = a.ndim - 2

    def alternated(leaves: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.collapse(jnp.stack(leaves, rows + 1), rows, rows + 2)

    return _join(qs, alternated, along_rows=True, splits_blocks=True)


def _concatenate_views(qs: Sequence[QuantizedArray], axis: int) -> QuantizedArray:
    own, shape = Arrangement.of(qs[0]), [*qs[0].shape]
    part, shape[axis] = own.parts[axis][0], sum(q.shape[axis] for q in qs)
    if (joined := own.including([part]).resized(shape)) is None:
        raise ValueError(
            f"the arrays are {regroup.blocks_described(qs[0])}, so joining them along axis {axis} would mix their "
            "blocks; join them before quantizing them"
        )
    opened = joined.with_outermost([part])
    matrices = concatenate(_matrices(qs, opened), opened.stored_axis(part))
    return _prepared_like(joined.apply(opened.viewed(matrices)), qs)


def _interleave_views(qs: Sequence[QuantizedArray]) -> QuantizedArray:
    own, shape = Arrangement.of(qs[0]), [*qs[0].shape]
    free = [axis for axis, parts in enumerate(own.parts) if not any(part in own.blocked for part in parts)]
    if not free:
        raise ValueError(f"a and b need an axis that is not blocked, but they are {regroup.blocks_described(qs[0])}")
    shape[free[-1]] *= 2
    joined = own.with_innermost(own.parts[free[-1]][0]).resized(shape)
    assert joined is not None
    return _prepared_like(joined.viewed(interleave(*_matrices(qs, joined))), qs)


def _matrices(qs: Sequence[QuantizedArray], arrangement: Arrangement) -> list[QuantizedArray]:
    """Returns the packed matrices of each array in one arrangement, after checking that their blocks correspond."""
    for q in qs:
        if not Arrangement.of(q).has_blocks_of(arrangement.resized(q.shape)):
            stored = [storage.shape(q) for q in qs]
            raise ValueError(f"the arrays are different views of their matrices, {stored}; quantize them alike")
    return [arrangement.matrices(storage.in_layout(q, None)) for q in qs]


def _check_joinable(qs: Sequence[QuantizedArray], argument: str) -> Sequence[QuantizedArray]:
    """Returns `qs`, after checking that they have one blocked axis and formats that can be joined."""
    if not isinstance(qs, Sequence):
        raise TypeError(f"{argument} must be a list or tuple of QuantizedArrays, not {type(qs).__name__}")
    if not qs:
        raise ValueError(f"{argument} must hold at least one array")
    formats = {check_quantized(q, f"each of {argument}").format for q in qs}
    if len(formats) > 1 and formats != _BLOCK_FP8:
        raise ValueError(f"{argument} must have one format, not {' and '.join(sorted(formats))}")
    if len({storage.spec(q).scale for q in qs}) > 1:
        raise ValueError(f"{argument} must have scales of one dtype, but some have float16 and some bfloat16")
    if len({q.axis for q in qs}) > 1:
        advice = "mT swaps it" if all(q.axis in (-1, -2) for q in qs) else "quantize them alike"
        raise ValueError(f"{argument} must be blocked along one axis, not {[q.axis for q in qs]}; {advice}")
    return qs


def _check_shapes(qs: Sequence[QuantizedArray], free_axis: int | None = None) -> None:
    def fixed(q: QuantizedArray) -> tuple[int | None, ...]:
        return tuple(None if axis == free_axis else size for axis, size in enumerate(q.shape, -q.ndim))

    if len({*map(fixed, qs)}) > 1:
        but = "" if free_axis is None else f" but for axis {free_axis}"
        raise ValueError(f"the arrays must have one shape{but}, not {[q.shape for q in qs]}")


def _join(
    qs: Sequence[QuantizedArray],
    join: Callable[[Sequence[jax.Array]], jax.Array],
    along_rows: bool,
    splits_blocks: bool,
) -> QuantizedArray:
    """Joins the arrays leaf by leaf, along their rows or along an axis that stacks their matrices."""
    format, packed_arrays = _in_one_format(qs, splits_blocks)
    packed, order = jax.tree.map(lambda *leaves: join(leaves), *packed_arrays), None
    if (own := orders.of_each(qs)) and along_rows:
        scales = jnp.where(orders.agree(own)[..., None, None], packed.scales, jnp.nan)
        packed, order = packed._replace(scales=scales), own[0]
    elif own:
        order = join(own)
    return _wrap_joined(qs, packed, order, format, qs[0].shape[qs[0].axis])


def _concatenate_blocks(qs: Sequence[QuantizedArray]) -> QuantizedArray:
    """Concatenates the arrays along their blocked axis."""
    format, packed_arrays = _in_one_format(qs, splits_blocks=False)
    block, lengths = SPECS[format].block, [q.shape[q.axis] for q in qs]
    if block is not None and any(length % block for length in lengths[:-1]):
        raise ValueError(f"lengths {lengths} along the blocked axis would cut blocks of {block}; pad all but the last")
    data = jnp.concatenate([packed.data for packed in packed_arrays], axis=-1)
    if block is None:
        scales = _shared_row_scale([packed.scales for packed in packed_arrays], "scale")
    else:
        scales = jnp.concatenate([packed.scales for packed in packed_arrays], axis=-1)
    tensor_scales = [packed.tensor_scale for packed in packed_arrays if packed.tensor_scale is not None]
    tensor_scale = _shared_row_scale(tensor_scales, "tensor_scale") if tensor_scales else None
    zero_points = jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves, axis=-1), *(each.zero_points for each in packed_arrays)
    )
    order = orders.end_to_end(own) if (own := orders.of_each(qs)) else None
    return _wrap_joined(qs, Packed.of(data, scales, tensor_scale, zero_points), order, format, sum(lengths))


def _shared_row_scale(row_scales: Sequence[jax.Array], name: str) -> jax.Array:
    """Returns the per-row scale that the arrays share. Where traced scales differ, the row gets NaN."""
    stacked = jnp.stack(row_scales)
    agree = ((stacked == stacked[:1]) | jnp.isnan(stacked[:1]) & jnp.isnan(stacked)).all(axis=0)
    if not isinstance(agree, jax.core.Tracer) and not np.all(agree):
        raise ValueError(f"along the blocked axis, the arrays must have the same {name} in each row; requantize them")
    return jnp.where(agree, stacked[0], jnp.nan)


def _in_one_format(qs: Sequence[QuantizedArray], splits_blocks: bool) -> tuple[Format, list[Packed]]:
    """Returns a common format and the packed leaves in it. `fp8_128x128` becomes `fp8_1x128` where it must."""
    formats, packed_arrays = {q.format for q in qs}, [q.to_packed() for q in qs]
    if Format.FP8_128X128 not in formats or (len(formats) == 1 and not splits_blocks):
        return qs[0].format, packed_arrays
    return Format.FP8_1X128, [
        packed._replace(scales=scales_by_row(packed.scales, SPECS[q.format].block_rows, packed.data.shape[-2]))
        for q, packed in zip(qs, packed_arrays, strict=True)
    ]


def _wrap_joined(
    qs: Sequence[QuantizedArray], packed: Packed, order: jax.Array | None, format: Format, length: int
) -> QuantizedArray:
    """Wraps the joined leaves with the axis and promoted dtype of `qs`, and prepares them if all of `qs` are."""
    dtype = np.dtype(jnp.result_type(*(q.dtype for q in qs)))
    joined = storage.wrap(packed, format, length=length, axis=qs[0].axis, dtype=dtype)
    return _prepared_like(storage.with_order(joined, order), qs)


def _prepared_like(joined: QuantizedArray, qs: Sequence[QuantizedArray]) -> QuantizedArray:
    return storage.in_layout(joined, storage.layout(qs[0]) if all(storage.is_prepared(q) for q in qs) else None)
