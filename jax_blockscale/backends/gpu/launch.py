"""This module emits the custom call that runs compiled kernels through a generic launcher in cc/launcher.

A `Call` stays a primitive until it is lowered, so that join.py can make one of several.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_blockscale.backends.gpu.kernel import Kernel, Pdl, Pitched, Result


class CompiledKernel(NamedTuple):
    kernel: Kernel
    binary: bytes  # a cubin, or AMD's code object


class Binary(NamedTuple):
    name: str
    image: bytes
    shared_bytes: int

    def attributes(self) -> dict[str, Any]:
        # The launcher loads a kernel, and reserves its shared memory, once for each digest.
        digest = f"{hashlib.sha256(self.image).hexdigest()}-{self.shared_bytes}"
        return {"name": self.name, "image": self.image, "digest": digest, "shared_bytes": np.int64(self.shared_bytes)}


@dataclasses.dataclass(frozen=True)
class Launch:
    """A `Launch` is one kernel of a call. It holds no array."""

    binary: Binary
    threads: int
    grid: tuple[int, int, int]
    max_carveout: bool
    buffers: Sequence[int]  # its pointer parameters, as indices into the call's operands and then its results
    tensor_maps: Sequence[int]
    scalars: Sequence[int]
    pdl: Pdl
    pitched: Mapping[int, Pitched]  # this and the next are those of its `Parameters`
    conditions: Mapping[int, Sequence[int]]
    uses_pdl: bool = False  # it may start before the kernel before it ends

    @classmethod
    def of(cls, kernel: Kernel, image: bytes, buffers: Sequence[int], has_pdl: bool) -> Launch:
        parameters = kernel.parameters
        names = [*parameters.operands, *parameters.results]
        return cls(
            Binary(kernel.name, image, kernel.shared_bytes),
            kernel.threads,
            kernel.grid,
            kernel.max_carveout and has_pdl,
            buffers,
            [word for each in parameters.tensor_maps.values() for word in each.encode(names)],
            parameters.words,
            kernel.pdl if has_pdl else Pdl.NONE,
            parameters.pitched,
            parameters.conditions,
        )

    def overlapping(self, are_in_flight: Sequence[bool]) -> Launch:
        """Returns the launch under PDL, given which of its buffers an earlier kernel may still be writing."""
        flags = {word: not any(are_in_flight[i] for i in operands) for word, operands in self.conditions.items()}
        return dataclasses.replace(self.with_scalars(flags), uses_pdl=True)

    def with_scalars(self, words: Mapping[int, int]) -> Launch:
        return dataclasses.replace(self, scalars=[words.get(i, word) for i, word in enumerate(self.scalars)])

    def header(self, binary: int) -> list[int]:
        """Returns the words of a `Header` in cc/launcher/plan.h."""
        counts = map(len, (self.buffers, self.tensor_maps, self.scalars))
        return [binary, self.threads, *self.grid, self.max_carveout, self.uses_pdl, *counts]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A `Call` is the plan of one custom call, which launches its kernels in order."""

    target: str
    launches: Sequence[Launch]
    results: Sequence[jax.ShapeDtypeStruct]
    aliases: Mapping[int, int]  # from an operand's index to that of the result that shares its buffer
    returned: Sequence[int]  # the results that are not scratch

    def __repr__(self) -> str:
        return "+".join(launch.binary.name for launch in self.launches)

    def emit(self, *operands: jax.Array) -> list[jax.Array]:
        binaries = list(dict.fromkeys(launch.binary for launch in self.launches))
        buffers: list[Any] = [*operands, *self.results]
        # Exported programs hold these names, which cc/launcher/plan.h reads.
        attributes = {
            "binaries": np.int64(len(binaries)),
            "launches": np.concatenate([x.header(binaries.index(x.binary)) for x in self.launches], dtype=np.int64),
            "buffers": np.array([index for x in self.launches for index in x.buffers], np.int64),
            "tensor_maps": np.array([word for x in self.launches for word in x.tensor_maps], np.int64),
            "scalars": np.array([word for x in self.launches for word in x.scalars], np.int32),
            "buffer_bytes": np.array([x.size * x.dtype.itemsize for x in buffers], np.int64),
        }
        for index, binary in enumerate(binaries):
            attributes |= {f"{name}{index}": value for name, value in binary.attributes().items()}
        call = jax.ffi.ffi_call(self.target, self.results, input_output_aliases=dict(self.aliases))
        written = call(*operands, **attributes)
        # Without the barrier, XLA runs the kernel twice, once on a copy of the weight, where a `scan` both stacks a
        # result and goes on to use it.
        return jax.lax.optimization_barrier([written[index] for index in self.returned])


def custom_call(target: str, compiled: Sequence[CompiledKernel], uses_pdl: bool) -> Sequence[jax.Array]:
    """Runs the kernels in order, in one call, and returns the results of the one that `has_outputs`.

    By default that is the last that has any results. A kernel may go on writing an earlier one's. With `uses_pdl`, each
    kernel may start before the one before it ends, by programmatic dependent launch (PDL).
    """
    kernels = [each.kernel for each in compiled]
    arrays = [x for kernel in kernels for x in kernel.parameters.operands.values() if not isinstance(x, Result)]
    results = [result for kernel in kernels for result in kernel.results]

    launches: list[Launch] = []
    aliases: dict[int, int] = {}
    array_indices = iter(range(len(arrays)))
    for kernel, image in compiled:
        buffers = [
            len(arrays) + results.index(x) if isinstance(x, Result) else next(array_indices)
            for x in (*kernel.parameters.operands.values(), *kernel.results)
        ]
        for operand, result in kernel.parameters.aliases.items():
            aliases[buffers[operand]] = results.index(kernel.results[result])
        launch = Launch.of(kernel, image, buffers, uses_pdl)
        launches.append(launch.overlapping([i >= len(arrays) for i in buffers]) if uses_pdl and launches else launch)

    returned = max(reversed(kernels), key=lambda kernel: (kernel.has_outputs, bool(kernel.results))).results
    call = Call(target, launches, [x.type for x in results], aliases, [*map(results.index, returned)])
    outputs: list[jax.Array] = launch_p.bind(*arrays, call=call)
    return outputs


launch_p = Primitive("jbs_launch")
launch_p.multiple_results = True
launch_p.def_impl(lambda *operands, call: call.emit(*operands))
launch_p.def_abstract_eval(lambda *avals, call: jax.make_jaxpr(call.emit)(*avals).out_avals)
mlir.register_lowering(launch_p, mlir.lower_fun(lambda *operands, call: call.emit(*operands)))
