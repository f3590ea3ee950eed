"""Rounds the sizes of a job up to a few buckets, since each new shape takes seconds to compile."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

MAX_BATCH = 64
_CHUNKS = (64, 256, 1024)  # how many tokens of each prompt one pass takes
_MAX_TOKENS_A_PASS = 16384
_MIN_CAPACITY = 512


class Buckets(NamedTuple):
    """`Buckets` holds the shapes in which one batch of prompts runs."""

    batch: int
    chunk: int
    longest_chunk: int  # for this batch size; rings have room for it, so that decoding does not depend on `chunk`
    capacity: int

    @classmethod
    def of(cls, prompts: int, longest: int, total: int) -> Self:
        """Returns the shapes for prompts of up to `longest` tokens, which grow to at most `total`.

        It takes the first chunk size that needs at most two passes, so that at most half of a long prompt is padding.
        """
        batch = _power_of_two(prompts)
        chunks = [chunk for chunk in _CHUNKS if batch * chunk <= _MAX_TOKENS_A_PASS]
        chunk = next((chunk for chunk in chunks if longest <= 2 * chunk), chunks[-1])
        return cls(batch, chunk, chunks[-1], _capacity(total))

    def chunks(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `[batch, chunk]` tokens that are padded on the right, with the number that each row has."""
        for start in range(0, max(map(len, rows)), self.chunk):
            parts = [row[start : start + self.chunk] for row in rows]
            padded = [np.pad(part, (0, self.chunk - len(part))) for part in parts]
            yield np.array(padded, np.int32), np.array(list(map(len, parts)), np.int32)


def batches(totals: Sequence[int]) -> Iterator[list[int]]:
    """Groups the indices of sequences that will have these lengths, so that no short one is padded to a long one."""
    by_capacity = collections.defaultdict(list)
    for index, total in enumerate(totals):
        by_capacity[_capacity(total)].append(index)
    for indices in by_capacity.values():
        yield from (indices[start : start + MAX_BATCH] for start in range(0, len(indices), MAX_BATCH))


def _capacity(tokens: int) -> int:
    return max(_MIN_CAPACITY, _power_of_two(tokens))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
