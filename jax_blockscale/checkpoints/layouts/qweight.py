"""Reads AWQ's and GPTQ's layouts, which give a module's tensors the same names and store its inputs first.

The tensors are:

    qweight  int32; GPTQ's is [words, N], packed along K, and AWQ's is [K, words], packed along N
    qzeros   int32 [groups, words], packed along N
    scales   [groups, N]
    g_idx    [K], the group of each input; GPTQ only
"""

from typing import NamedTuple

import numpy as np

from jax_blockscale.checkpoints.files.stored import Stored, take
from jax_blockscale.checkpoints.layouts import entries, integers
from jax_blockscale.checkpoints.layouts.entries import UINT8, Entry
from jax_blockscale.checkpoints.layouts.integers import INT32, Weight, word_count
from jax_blockscale.checkpoints.layouts.schemes import Block, Scheme

METHODS = ("awq", "gptq")
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # the column in each nibble of a word, from the lowest


class _Tensors(NamedTuple):
    """`_Tensors` holds the tensors of one weight."""

    words: Stored
    zeros: Stored
    scales: Stored
    g_idx: Stored | None


def entry(prefix: str, rest: dict[str, Stored], scheme: Scheme) -> Entry:
    """Returns the entry of the weight whose tensors' names begin with `prefix`, and takes those out of `rest`."""
    blocks = integers.declared(scheme, prefix[:-1], METHODS)
    words, zeros, scales = (take(rest, prefix + leaf) for leaf in ("qweight", "qzeros", "scales"))
    stored = _Tensors(words, zeros, scales, rest.pop(f"{prefix}g_idx", None))
    for tensor in words, zeros:
        entries.check_stored(tensor, (INT32,), tensor.shape)
    if min(len(words.shape), len(scales.shape)) < 2:
        raise ValueError(f"it and its scales must be matrices, but their shapes are {words.shape} and {scales.shape}")
    *leading, groups, rows = scales.shape
    readings = (_awq(block, stored) if scheme.method == "awq" else _gptq(block, stored, scheme) for block in blocks)
    fitting = [
        each
        for each in filter(None, readings)
        if (each.groups_shape[-1], zeros.shape) == (groups, (*leading, groups, word_count(rows, each.block.bits)))
    ]
    weight = integers.choose(fitting, blocks, stored)
    if stored.g_idx is None and groups > 1 and scheme.reorders_every_weight:
        raise ValueError(f"the config's desc_act reorders its groups, but {prefix}g_idx is missing")
    return integers.entry(integers.type_of(weight, scheme.dtype), weight)


def _awq(block: Block, stored: _Tensors) -> Weight | None:
    """Returns AWQ's reading of the tensors with this `block`, or None if the shape of the codes rules it out."""
    (*leading, _, rows), length = stored.scales.shape, stored.words.shape[-2]
    if stored.words.shape != (*leading, length, word_count(rows, block.bits)) or length % 2:
        return None

    def read_codes() -> np.ndarray:
        # Whole words are transposed, which is several times faster than transposing codes.
        words = stored.words.read()
        even, odd = (np.ascontiguousarray(words[..., start::2, :].mT) for start in (0, 1))
        data = np.empty((*leading, 8 * words.shape[-1], length // 2), UINT8)
        for nibble, column in enumerate(_AWQ_COLUMNS):
            data[..., column::8, :] = even >> 4 * nibble & 0xF | (odd >> 4 * nibble & 0xF) << 4
        return data[..., :rows, :]

    def read_zero_points() -> np.ndarray:
        nibbles, columns = integers.unpack(integers.as_bytes(stored.zeros.read()), 4), np.arange(rows)
        return nibbles[..., columns // 8 * 8 + np.argsort(_AWQ_COLUMNS)[columns % 8]].mT

    shape = (*leading, rows, length)
    return Weight(block, shape, read_codes, stored.scales.transposed(), read_zero_points, stored.g_idx)


def _gptq(block: Block, stored: _Tensors, scheme: Scheme) -> Weight | None:
    """Returns GPTQ's reading of the tensors with this `block`, or None if the shape of the codes rules it out."""
    (*leading, _, rows), bits, g_idx = stored.scales.shape, block.bits, stored.g_idx
    length = g_idx.shape[-1] if g_idx and g_idx.shape else stored.words.shape[-2] * 32 // bits
    if stored.words.shape != (*leading, word_count(length, bits), rows):
        return None

    def read_codes() -> np.ndarray:
        return integers.as_bytes(stored.words.read().mT)

    def read_zero_points() -> np.ndarray:
        words, is_less_one = stored.zeros.read(), not scheme.has_gptq_v2_zero_points
        if is_less_one:
            # GPTQModel subtracts the ones from a whole word, so a zero point of 0 borrows from the next.
            words += np.int32(0x11111111 if bits == 4 else 0x01010101)
        zero_points = integers.unpack(integers.as_bytes(words), bits)[..., :rows].mT
        if is_less_one and block.has_zero_points and not (scheme.is_by_gptqmodel or zero_points.all()):
            raise ValueError(
                f"{stored.zeros.name} has a zero point of 0, which AutoGPTQ writes over its neighbours and on which "
                "readers disagree; use a checkpoint that is symmetric, or that GPTQModel wrote"
            )
        return zero_points

    return Weight(block, (*leading, rows, length), read_codes, stored.scales.transposed(), read_zero_points, g_idx)
