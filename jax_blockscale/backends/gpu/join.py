"""This module joins the custom calls of consecutive operations into one, in which their kernels can overlap.

XLA lets no kernel start before the previous custom call has ended. Within a call, programmatic dependent launch (PDL)
does, and `Pdl` in kernel.py says what a kernel must do for that.
"""

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from jax_blockscale.backends.gpu.kernel import Pdl, Result
from jax_blockscale.backends.gpu.launch import Call, Launch

# All of a call's results are in memory at once. Kernels that write more than this gain nothing by overlapping.
_MAX_NEW_BYTES = 64 << 20
_VECTOR_BYTES = 16


class Columns(NamedTuple):
    """`Columns` says which part of a buffer an operand is: `width` elements from `first`, and again each `stride`."""

    first: int
    width: int
    stride: int


class Input(NamedTuple):
    """An `Input` is where an operand comes from: a `Result` of the joined call, or the caller's name for an array."""

    buffer: Hashable
    columns: Columns | None = None  # given if the operand is only a part of a `Result`


class JoinedCall:
    """A `JoinedCall` collects calls. `operands` has the names of the arrays that it takes, and may repeat one."""

    def __init__(self) -> None:
        self.operands: list[Hashable] = []
        self._target, self._new_bytes = "", 0
        self._results: list[Result] = []
        self._aliases: dict[int, Result] = {}
        self._launches: list[tuple[Launch, list[int | Result]]] = []  # each with its operands' indices and its results
        self._in_flight: set[Result] = set()  # what may still be unwritten when another kernel starts

    def takes(self, call: Call, inputs: Sequence[Input]) -> bool:
        """Tells whether `call` can follow the calls so far."""
        # XLA would copy an array that one kernel updates in place and another reads, and it cannot copy a result.
        updated = (inputs[index].buffer for index in call.aliases)
        if any(isinstance(buffer, Result) or buffer in self.operands for buffer in updated):
            return False
        if any(self.operands[index] == input.buffer for index in self._aliases for input in inputs):
            return False
        parts = (index for index, input in enumerate(inputs) if input.columns)
        has_room = not self._launches or self._new_bytes + _new_bytes(call) <= _MAX_NEW_BYTES
        return has_room and all(_reads_in_place(call, index, inputs[index]) for index in parts)

    def add(self, call: Call, inputs: Sequence[Input]) -> list[Result]:
        """Appends a call that this one `takes`, and returns its results that are not scratch."""
        results = [Result(type.shape, type.dtype) for type in call.results]
        buffers = [*(self._place_of(input.buffer) for input in inputs), *results]
        self._aliases |= {index: results[call.aliases[i]] for i in call.aliases if isinstance(index := buffers[i], int)}

        for launch in call.launches:
            own = [buffers[index] for index in launch.buffers]
            for position, (_, word) in launch.pitched.items():
                if columns := inputs[launch.buffers[position]].columns:
                    launch = launch.with_scalars({word: columns.first, word + 1: columns.stride})
            follows_in_call = launch.uses_pdl
            if follows_in_call or (self._launches and Pdl.NONE not in (launch.pdl, self._launches[-1][0].pdl)):
                launch = launch.overlapping([buffer in self._in_flight for buffer in own])
            keeps_earlier = launch.uses_pdl and launch.pdl is not Pdl.WAITS_FIRST
            self._in_flight = {*results, *(self._in_flight if keeps_earlier else ())}
            self._launches.append((launch, own))
        self._target, self._new_bytes = call.target, self._new_bytes + _new_bytes(call)
        self._results += results
        return [results[index] for index in call.returned]

    def call(self, returned: Collection[Result]) -> Call:
        """Returns the one call, which gives these of its results."""
        indices = {result: index for index, result in enumerate(self._results)}

        def index_of(buffer: int | Result) -> int:
            return len(self.operands) + indices[buffer] if isinstance(buffer, Result) else buffer

        return Call(
            self._target,
            [dataclasses.replace(launch, buffers=[*map(index_of, own)]) for launch, own in self._launches],
            [result.type for result in self._results],
            {operand: indices[result] for operand, result in self._aliases.items()},
            [indices[result] for result in returned],
        )

    def _place_of(self, buffer: Hashable) -> int | Result:
        if isinstance(buffer, Result):
            return buffer
        self.operands.append(buffer)
        return len(self.operands) - 1


def _new_bytes(call: Call) -> int:
    updated = call.aliases.values()
    return sum(x.size * x.dtype.itemsize for index, x in enumerate(call.results) if index not in updated)


def _reads_in_place(call: Call, operand: int, input: Input) -> bool:
    """Tells whether every kernel that reads this operand can take it as a part of a larger buffer."""
    assert input.columns is not None
    assert isinstance(input.buffer, Result)
    first, width, stride = input.columns
    uses = (x.pitched.get(position) for x in call.launches for position, i in enumerate(x.buffers) if i == operand)
    is_aligned = not any(count * input.buffer.dtype.itemsize % _VECTOR_BYTES for count in (first, stride))
    return is_aligned and stride < 2**31 and all(use is not None and use.width == width for use in uses)
