"""The Python side of the generic launcher in cc/launcher.

A kernel's parameters are an array of its tensor maps, a pointer for each operand and for each result, and
one struct of int32 scalars.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import compiler

# Kernels' coordinates are int32, and may run a tile past the edge.
MAX_SIZE = 2**31 - 4096
_MAX_RANK = 5
_FIRST_TO_OVERLAP = 90  # as in common/ptx/pdl.cuh


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A view of one buffer for the copy engine, swizzled over a row of its box. Axes are innermost first."""

    buffer: str  # the name of its parameter
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    box: tuple[int, ...]
    start: int = 0  # in elements; it may lie before the buffer
    # Codes of 4 or 6 bits, which a B200 spreads out to 16 in each 16 bytes. The first size and box then count codes.
    spread_bits: int | None = None

    def encode(self, buffers: Sequence[str]) -> list[int]:
        """As `TensorMapPlan` in launcher.cc."""
        unused = [0] * (_MAX_RANK - len(self.sizes))
        strides = [stride * self.element_bytes for stride in self.strides]
        fields = (*self.sizes, *unused, *strides, *unused, *self.box, *unused)
        return [
            buffers.index(self.buffer),
            self.start * self.element_bytes,
            self.spread_bits or 8 * self.element_bytes,
            len(self.sizes),
            *fields,
        ]


class Parameters:
    """Collects a kernel's parameters, for its source and its launch alike. Each method returns a C++ name."""

    def __init__(self, follows: Sequence["Parameters"] = ()) -> None:
        """The results of the kernels that it `follows` in a chain are its first operands, under their names there."""
        self.follows = follows
        self.tensor_maps: dict[str, TensorMap] = {}
        self.operands = {name: type for earlier in follows for name, type in earlier.results.items()}
        self.results: dict[str, jax.ShapeDtypeStruct] = {}
        self.aliases: dict[int, int] = {}  # from operands to the results that share their buffers
        self.words: list[int] = []
        self._members: list[str] = []

    def tensor_map(self, view: TensorMap) -> str:
        self.tensor_maps[name := f"maps[{len(self.tensor_maps)}]"] = view
        return name

    def operand(self, array: Any) -> str:
        self.operands[name := f"operand{len(self.operands)}"] = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return name

    def result(self, array: Any, name: str | None = None) -> str:
        self.results[name := name or f"result{len(self.results)}"] = array
        return name

    def updated(self, array: Any) -> tuple[str, str]:
        """An operand, and the result that is written over it in place."""
        self.aliases[len(self.operands)] = len(self.results)
        return self.operand(array), self.result(jax.ShapeDtypeStruct(array.shape, array.dtype))

    def scalars(self, type: str, words: Sequence[int]) -> str:
        """A struct of int32s."""
        self.words += words
        name = f"member{len(self._members)}"
        self._members.append(f"{type} {name};")
        return f"scalars.{name}"

    @property
    def scalars_struct(self) -> str:
        return (
            f"struct Scalars {{ {' '.join(self._members)} }};\nstatic_assert(sizeof(Scalars) == {4 * len(self.words)});"
        )

    @property
    def declaration(self) -> str:
        return ", ".join(
            [
                *[f"const __grid_constant__ TensorMaps<{len(self.tensor_maps)}> maps"] * bool(self.tensor_maps),
                *(f"const {array.dtype.name}* {name}" for name, array in self.operands.items()),
                *(f"{array.dtype.name}* {name}" for name, array in self.results.items()),
                "const __grid_constant__ Scalars scalars",
            ]
        )


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One that runs as a row of blocks."""

    name: str
    headers: Sequence[str]
    body: str
    blocks: int
    threads: int
    parameters: Parameters
    preamble: str = ""
    resident_blocks: int | None = None  # that an SM must have the registers for
    shared_bytes: int = 0  # dynamic
    cluster_blocks: int = 1

    def __post_init__(self) -> None:
        if self.blocks > MAX_SIZE:
            raise ValueError(f"{self.name} takes up to {MAX_SIZE} blocks, not {self.blocks}; split the array")

    @property
    def source(self) -> str:
        includes = "".join(f'#include "{header}"\n' for header in self.headers)
        bounds = f"{self.threads}, {self.resident_blocks}" if self.resident_blocks else self.threads
        cluster = f" __cluster_dims__({self.cluster_blocks})" * (self.cluster_blocks > 1)
        return f"""{includes}
namespace jbs {{
{self.preamble}
{self.parameters.scalars_struct}

extern "C" __global__ __launch_bounds__({bounds}){cluster} void {self.name}({self.parameters.declaration}) {{
  {self.body}
}}
}}
"""

    def compiled(self, architecture: str, makes_room: bool = False) -> "Launch":
        cubin = compiler.cubin(self.source, architecture)
        grid, can_overlap = (self.blocks, 1, 1), compiler.generation(architecture) >= _FIRST_TO_OVERLAP
        return Launch(self.name, cubin, grid, self.threads, self.shared_bytes, self.parameters, can_overlap, makes_room)


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    cubin: bytes
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: Parameters  # the launcher refuses buffers of any other size
    can_overlap: bool  # with the one before it in a chain
    makes_room: bool = False  # gives up L1, so that the next of a chain can have its shared memory beside this one
    handler: str = native.CUDA_LAUNCH

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return chain([self], operands)

    def _attributes(self, buffers: Sequence[int]) -> dict[str, Any]:
        """As `Launch` in plan.h."""
        names, maps = [*self.parameters.operands, *self.parameters.results], self.parameters.tensor_maps.values()
        return {
            "name": self.name,
            "cubin": self.cubin,
            # The launcher loads a kernel, and reserves its shared memory, once for each of these.
            "digest": f"{hashlib.sha256(self.cubin).hexdigest()}-{self.shared_bytes}",
            "threads": np.int64(self.threads),
            "shared_bytes": np.int64(self.shared_bytes),
            "can_overlap": self.can_overlap,
            "makes_room": self.makes_room,
            "grid": np.array(self.grid, np.int64),
            "tensor_maps": np.array([word for view in maps for word in view.encode(names)], np.int64),
            "buffers": np.array(buffers, np.int64),
            "scalars": np.array(self.parameters.words, np.int32),
        }


def chain(launches: Sequence[Launch], operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Runs them in one call, and gives the latest results. From Hopper on, each may start before the last one ends.

    Each takes the results of the one before it, or of all before it if it `follows` them, and then what it still needs
    from `operands`. One that has no results of its own may go on writing those.
    """
    unused, outputs = iter(range(len(operands))), range(0)
    attributes: dict[str, Any] = {"kernels": np.int64(len(launches))}
    planned, results = dict[int, jax.ShapeDtypeStruct](), list[jax.ShapeDtypeStruct]()
    aliases = dict[int, int]()
    for order, launch in enumerate(launches):
        takes, gives = list(launch.parameters.operands.values()), list(launch.parameters.results.values())
        first = len(operands) + len(results)
        earlier = range(len(operands), first) if launch.parameters.follows else outputs
        inputs = [*earlier, *(next(unused) for _ in takes[len(earlier) :])]
        own = range(first, first + len(gives))
        attributes |= {f"{key}{order}": value for key, value in launch._attributes([*inputs, *own]).items()}
        planned |= dict(zip([*inputs, *own], takes + gives, strict=True))
        aliases |= {inputs[operand]: len(results) + result for operand, result in launch.parameters.aliases.items()}
        results, outputs = results + gives, own or outputs
    sizes = np.array([math.prod(x.shape) * x.dtype.itemsize for _, x in sorted(planned.items())], np.int64)
    call = jax.ffi.ffi_call(launches[0].handler, results, input_output_aliases=aliases)
    buffers = call(*operands, buffer_bytes=sizes, **attributes)
    # Without it, XLA runs the kernel twice, once on a copy of the weight, where a `scan` both stacks a result
    # and goes on to use it.
    return jax.lax.optimization_barrier(buffers[-len(outputs) :])
