"""Reads and writes compressed-tensors' `pack-quantized` layout, in which `save` stores every integer array.

A weight is several tensors, whose names are the weight's with a suffix:

    _packed      int32 [..., N, words], packed along K
    _scale       [..., N, groups]
    _shape       the weight's shape
    _zero_point  int32 [..., words, groups], packed along N; only if the weight is asymmetric
    _g_idx       [..., K], the group of each input; only if the groups are reordered
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.files.stored import Stored, take
from jax_blockscale.checkpoints.layouts import entries, integers
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.checkpoints.layouts.integers import INT32, Weight, word_count
from jax_blockscale.checkpoints.layouts.schemes import Block, Scheme

_INT64 = np.dtype(np.int64)


def types(name: str, q: QuantizedArray) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of each tensor that stores `q`."""
    spec, shape = storage.spec(q), storage.shape(q)
    groups_shape, bits = spec.scales_shape(shape), spec.element.bits
    found = {
        f"{name}_packed": jax.ShapeDtypeStruct((*shape[:-1], word_count(shape[-1], bits)), INT32),
        f"{name}_scale": jax.ShapeDtypeStruct(groups_shape, spec.scale.value),
        f"{name}_shape": jax.ShapeDtypeStruct((len(shape),), _INT64),
    }
    if spec.has_zero_points:
        found[f"{name}_zero_point"] = jax.ShapeDtypeStruct(_zero_points_shape(groups_shape, bits), INT32)
    if q.order is not None:
        found[f"{name}_g_idx"] = jax.ShapeDtypeStruct((*shape[:-2], shape[-1]), INT32)
    return found


def tensors(name: str, q: QuantizedArray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors that `types` lists, for a packed array on the host."""
    spec, shape, packed = storage.spec(q), storage.shape(q), jax.device_get(q.to_packed())
    bits, length, data = spec.element.bits, shape[-1], packed.data
    if q.order is not None:
        places = np.argsort(np.asarray(q.order))  # where each input is stored
        data = integers.take_columns(data, bits, places)
        yield f"{name}_g_idx", (places // spec.block_length(length)).astype(INT32)
    if packed.zero_points is None:
        data = integers.with_offset_toggled(data, bits)
    else:
        by_group = np.atleast_2d(packed.zero_points).mT
        yield f"{name}_zero_point", _as_words(integers.pack(by_group, bits), bits, by_group.shape[-1]).mT
    yield f"{name}_packed", _as_words(data, bits, length)
    yield f"{name}_scale", packed.scales
    yield f"{name}_shape", np.array(shape, _INT64)


def saved_entry(name: str, type: QuantizedArray, rest: dict[str, Stored]) -> Entry:
    """Returns the entry of an array whose type a manifest gives, and takes its tensors out of `rest`."""
    spec, stored = storage.spec(type), _Tensors.of(name, {each: take(rest, each) for each in types(name, type)})
    weight = stored.weight(Block(spec.element.dtype.name, 1, spec.block), storage.shape(type))
    entries.check_stored(stored.scales, (spec.scale.value,), weight.groups_shape)
    stored.check(weight)
    return integers.entry(type, weight)


def entry(name: str, rest: dict[str, Stored], scheme: Scheme) -> Entry:
    """Returns the entry of a weight in another tool's file, and takes its tensors out of `rest`."""
    blocks = integers.declared(scheme, name.removesuffix(".weight"), ["compressed-tensors"])
    stored = _Tensors.of(name, rest)
    if len(stored.words.shape) < 2:
        raise ValueError(f"its shape {stored.words.shape} is not that of a matrix")
    *rows, words = stored.words.shape
    entries.check_stored(stored.shape, (_INT64, INT32), (len(rows) + 1,))
    length = max(int(stored.shape.read()[-1]), 0)  # 0 where `inspect` has only the file's header
    readings = (stored.weight(block, (*rows, length or words * 32 // block.bits)) for block in blocks)
    fitting = [
        each
        for each in readings
        if (word_count(each.shape[-1], each.block.bits), each.groups_shape) == (words, stored.scales.shape)
        and each.block.has_zero_points == (stored.zero_points is not None)
    ]
    weight = integers.choose(fitting, blocks, [stored.words, stored.scales, stored.zero_points])
    type = integers.type_of(weight, scheme.dtype)
    stored.check(weight)
    if stored.g_idx is None and weight.block.columns and scheme.reorders_every_weight:
        raise ValueError(f"the config's actorder reorders its groups, but {name}_g_idx is missing")
    return integers.entry(type, weight)


class _Tensors(NamedTuple):
    """`_Tensors` holds the tensors of one weight."""

    words: Stored
    scales: Stored
    shape: Stored
    zero_points: Stored | None
    g_idx: Stored | None

    @classmethod
    def of(cls, name: str, rest: dict[str, Stored]) -> "_Tensors":
        words, scales, shape = (take(rest, f"{name}_{suffix}") for suffix in ("packed", "scale", "shape"))
        return cls(words, scales, shape, rest.pop(f"{name}_zero_point", None), rest.pop(f"{name}_g_idx", None))

    def weight(self, block: Block, shape: tuple[int, ...]) -> Weight:
        def read_codes() -> np.ndarray:
            if (stated := tuple(self.shape.read().tolist())) != shape:
                raise ValueError(f"{self.shape.name} holds {stated}, but the weight's shape is {shape}")
            return integers.as_bytes(self.words.read())

        def read_zero_points() -> np.ndarray | None:
            if self.zero_points is None:
                return None
            by_row = integers.unpack(integers.as_bytes(self.zero_points.read().mT), block.bits).mT
            return by_row[..., : shape[-2], :] if len(shape) > 1 else by_row[0]

        return Weight(block, shape, read_codes, self.scales, read_zero_points, self.g_idx)

    def check(self, weight: Weight) -> None:
        (*rows, length), bits = weight.shape, weight.block.bits
        entries.check_stored(self.words, (INT32,), (*rows, word_count(length, bits)))
        entries.check_stored(self.shape, (_INT64, INT32), (len(weight.shape),))
        if self.zero_points is not None:
            entries.check_stored(self.zero_points, (INT32,), _zero_points_shape(weight.groups_shape, bits))


def _zero_points_shape(groups_shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    """Returns the shape of the packed zero points. A vector counts as one row."""
    *leading, rows, groups = groups_shape if len(groups_shape) > 1 else (1, *groups_shape)
    return (*leading, word_count(rows, bits), groups)


def _as_words(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Returns the first `length` packed codes of each row as words, the last of which ends in zero bits."""
    padded = integers.with_padding(data, bits, length, word_count(length, bits) * 32 // bits)
    return np.ascontiguousarray(padded).view(INT32)
