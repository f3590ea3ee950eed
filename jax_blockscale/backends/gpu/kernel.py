"""This module describes a GPU kernel: its generated source, its grid, and the arrays and scalars that it is given.

A kernel's parameters are an array of its tensor maps, a pointer for each operand and for each result, and one struct
of 32-bit scalars. One call of a `Parameters` method both declares a parameter in the source and binds its value, so
the two cannot disagree.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_blockscale.backends.gpu import cpp

# The largest size is a little below 2^31, since kernels' coordinates are int32 and may run a tile past the edge.
MAX_SIZE = 2**31 - 4096
_MAX_RANK = 5


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A `TensorMap` is TMA's view of one buffer. Its axes are innermost first, and its swizzle spans a box's row."""

    buffer: str  # the name of the buffer's parameter
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # the strides in elements
    box: tuple[int, ...]  # the shape that one TMA instruction copies
    start: int = 0  # the offset of the origin in elements, which may lie before the buffer
    # The bits in a code, 4 or 6, where a B200's TMA pads every 16 codes to 16 bytes. The first size and box then count
    # codes.
    spread_bits: int | None = None

    def encode(self, buffers: Sequence[str]) -> list[int]:
        """Returns the words of a `TensorMapPlan` in cc/launcher/cuda.cc."""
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


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A `Result` is a buffer that a kernel writes. A later kernel of the same launch may take it as an operand."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


Buffer = jax.Array | Result


class Pdl(enum.Enum):
    """A kernel's `Pdl` says whether it can overlap those of other operations, by programmatic dependent launch.

    One that can must wait for the kernel before it, in at least one CTA. Until then it touches only the arrays
    that it updates in place, and reads those that `Parameters.is_complete` allows.
    """

    NONE = enum.auto()
    TRIGGERS_FIRST = enum.auto()  # it lets the next kernel start at once, so all three may be in flight together
    WAITS_FIRST = enum.auto()  # it lets the next kernel start once the one before it has ended


class Pitched(NamedTuple):
    """`Pitched` describes an operand whose rows of `width` elements need not follow one another in memory."""

    width: int
    word: int  # the index of two scalars: the offset of its first element, and the distance between its rows


class Parameters:
    """`Parameters` collects one kernel's parameters and their values.

    Each method adds to them, and returns the C++ by which the kernel's body refers to what was added.
    """

    def __init__(self, earlier: Sequence["Kernel"] = ()) -> None:
        """Starts with the results of the `earlier` kernels of the same launch as operands, under the same names."""
        self.tensor_maps: dict[str, TensorMap] = {}
        self.operands: dict[str, Buffer] = {
            name: result for kernel in earlier for name, result in kernel.parameters.results.items()
        }
        self.results: dict[str, Result] = {}
        self.aliases: dict[int, int] = {}  # from an operand's index to that of the result that shares its buffer
        self.words: list[int] = []  # the values of the scalars, as int32 words
        self.pitched: dict[int, Pitched] = {}  # by the operand's index
        self.conditions: dict[int, Sequence[int]] = {}  # from a word of `is_complete` to its operands' indices
        self._members: list[str] = []

    def tensor_map(self, view: TensorMap) -> str:
        self.tensor_maps[name := f"maps[{len(self.tensor_maps)}]"] = view
        return name

    def operand(self, array: Buffer | None, shape: tuple[int, ...] | None = None) -> str:
        """Passes `array`, or a null pointer for None. `shape` is what the kernel's addressing takes it to have."""
        if array is None:
            return "nullptr"
        assert shape in (None, array.shape), f"the kernel was planned for {shape}, and not {array.shape}"
        self.operands[name := f"operand{len(self.operands)}"] = array
        return name

    def pitched_operand(self, array: jax.Array, width: int) -> str:
        """Passes `array` as the `Pitched` of common/util/pitched.cuh. A joined call then needs no copy of a slice."""
        self.pitched[len(self.operands)] = Pitched(width, len(self.words))
        pointer, pitch = self.operand(array), self.struct("Pitch", first=0, stride=width)
        return f"Pitched<{array.dtype.name}>{{{pointer}, {pitch}}}"

    def is_complete(self, *arrays: Any) -> str:
        """Returns a flag that says that the kernel overlaps an earlier one, and may read these operands meanwhile."""
        operands = enumerate(self.operands.values())
        self.conditions[len(self.words)] = [index for index, x in operands if any(x is each for each in arrays)]
        return self.integer(0)

    def result(self, type: Any, name: str | None = None) -> str:
        """Adds a result with the shape and dtype of `type`, and returns the name of its pointer."""
        self.results[name := name or f"result{len(self.results)}"] = Result(type.shape, type.dtype)
        return name

    def updated(self, array: jax.Array, name: str | None = None) -> tuple[str, str]:
        """Passes `array` to be updated in place, and returns the names of an operand's and a result's pointers.

        The two share one buffer, so whatever the kernel does not write keeps its value.
        """
        self.aliases[len(self.operands)] = len(self.results)
        return self.operand(array), self.result(array, name)

    def struct(self, type: str, **fields: int | float | Sequence[int]) -> str:
        """Passes a struct of 32-bit fields. The source does not compile unless the C++ struct has these, in order."""
        names = cpp.designated(**dict.fromkeys(fields, "{}"))
        return self.scalars(f"decltype({type}{names})", [word for value in fields.values() for word in _words(value)])

    def integer(self, value: int, type: str = "int") -> str:
        return self.scalars(type, [value])

    def scalars(self, type: str, words: Sequence[int]) -> str:
        """Passes a value of `type` whose bytes are these int32 words."""
        self.words += words
        name = f"member{len(self._members)}"
        self._members.append(f"{type} {name};")
        return f"scalars.{name}"

    @property
    def scalars_struct(self) -> str:
        """Returns the definition of the struct that holds all the scalars."""
        return (
            f"struct Scalars {{ {' '.join(self._members)} }};\nstatic_assert(sizeof(Scalars) == {4 * len(self.words)});"
        )

    @property
    def declaration(self) -> str:
        """Returns the kernel's parameter list."""
        return ", ".join(
            [
                *[f"const __grid_constant__ TensorMaps<{len(self.tensor_maps)}> maps"] * bool(self.tensor_maps),
                *(f"const {array.dtype.name}* {name}" for name, array in self.operands.items()),
                *(f"{array.dtype.name}* {name}" for name, array in self.results.items()),
                "const __grid_constant__ Scalars scalars",
            ]
        )


def _words(value: int | float | Sequence[int]) -> Sequence[int]:
    if isinstance(value, float):
        return [int(np.float32(value).view(np.int32))]
    return value if isinstance(value, Sequence) else [value]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A `Kernel` is everything that a GPU back end needs to compile and launch one kernel."""

    name: str
    headers: Sequence[str]  # include paths, relative to cc/kernels
    body: str  # the C++ inside the kernel's function
    blocks: int  # CTAs along the grid's x axis
    threads: int  # threads in a CTA
    parameters: Parameters
    preamble: str = ""  # the C++ before the kernel's function
    resident_blocks: int | None = None  # CTAs that an SM must have the registers for
    shared_bytes: int = 0  # bytes of dynamic shared memory
    cluster_blocks: int = 1  # CTAs in a cluster
    grid_yz: tuple[int, int] = (1, 1)
    # The kernel asks for the largest shared-memory carve-out. It gives up L1, so that the next kernel of its launch can
    # start beside it.
    max_carveout: bool = False
    has_outputs: bool = False  # its results are what its launch returns, and those of any later kernel are scratch
    pdl: Pdl = Pdl.NONE

    def __post_init__(self) -> None:
        if self.blocks > MAX_SIZE:
            raise ValueError(f"{self.name} takes up to {MAX_SIZE} blocks, not {self.blocks}; split the array")

    def overlapping(self) -> "Kernel":
        """Returns a short kernel changed so that it can start while an earlier one runs, and waits before all else."""
        body = f"pdl_launch_dependents();\n  pdl_wait();\n  {self.body}"
        headers = [*self.headers, "common/ptx/pdl.cuh"]
        return dataclasses.replace(self, headers=headers, body=body, max_carveout=True, pdl=Pdl.TRIGGERS_FIRST)

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.blocks, *self.grid_yz)

    @property
    def results(self) -> list[Result]:
        return list(self.parameters.results.values())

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
