"""What the operations ask of a back end."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout, Shuffle
from jax_blockscale.array.packed import Packed, packed_types
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import SPECS, Format, Spec
from jax_blockscale.fusion.program import Program
from jax_blockscale.precision import Precision
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput
from jax_blockscale.problems.groups import Groups, Segments
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.reference.routing import DispatchOutput


@dataclasses.dataclass(frozen=True)
class MatmulOptions:
    split_k: int | None = None
    implementation: str | None = None
    config: Any = None  # a back end's own tile choice, forced by tests and benchmarks
    input_format: Format | None = None
    precision: Precision = Precision.DEFAULT

    @property
    def is_highest(self) -> bool:
        return self.precision is Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class EpilogueProblem:
    """A program on a product of `shape`, which a kernel sees as `[batch, M, N]`."""

    program: Program
    shape: tuple[int, ...]
    batch_axes: tuple[int, ...] = ()  # all others but the last make up M
    operands: tuple[jax.ShapeDtypeStruct, ...] = ()

    @classmethod
    def of(
        cls, program: Program, shape: tuple[int, ...], batch_axes: tuple[int, ...], operands: Sequence[jax.Array]
    ) -> Self:
        return cls(program, shape, batch_axes, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))

    @property
    def m_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape) - 1) if axis not in self.batch_axes)

    @property
    def batch(self) -> int:
        return math.prod(self.shape[axis] for axis in self.batch_axes)

    @property
    def m(self) -> int:
        return math.prod(self.shape[axis] for axis in self.m_axes)

    @property
    def n(self) -> int:
        return self.shape[-1]

    def unflatten(self, buffers: Sequence[jax.Array]) -> Any:
        """The program's results, from their leaves."""
        return jax.tree.unflatten(jax.tree.structure(self.program.result_types(self.shape)), buffers)


class MatmulKind(enum.StrEnum):
    """A matmul's kind says how its groups divide it. Its value is the operation's name in `explain`."""

    DENSE = "matmul"
    M_GROUPED = "ragged_dot"  # each group of rows of x has a weight of its own
    K_GROUPED = "segmented_dot"  # each range of K gives a result of its own


class GroupCounts(NamedTuple):
    """`GroupCounts` has the static sizes of an M-grouped matmul."""

    groups: int = 1  # that share out the rows of x
    experts: int = 1  # in one stack of weights
    stacks: int = 1  # of weights, which `vmap` adds


@dataclasses.dataclass(frozen=True)
class MatmulProblem:
    """`epilogue([batch or 1, M, K] @ [matrices, K, N] + [matrices, N])`, none of them empty.

    Each of the batch has a matrix, unless it is M-grouped. Then `Groups` give each row of x one, or results of zero.
    If it is K-grouped, the batch shares one x and one matrix, and `Segments` give each its range of K. An
    empty range has results of zero.
    """

    x_type: np.dtype | Format  # a format only where the back end `takes_quantized`
    format: Format
    k: int
    x_is_batched: bool
    bias_dtype: np.dtype | None
    epilogue: EpilogueProblem
    options: MatmulOptions
    kind: MatmulKind = MatmulKind.DENSE
    group_counts: GroupCounts = dataclasses.field(default_factory=GroupCounts)
    dequantized_from: Format | None = None  # the weight's own format, where a back end has decoded it to `format`

    @property
    def x_format(self) -> Format | None:
        return self.x_type if isinstance(self.x_type, Format) else None

    @property
    def is_m_grouped(self) -> bool:
        return self.kind is MatmulKind.M_GROUPED

    @property
    def is_k_grouped(self) -> bool:
        return self.kind is MatmulKind.K_GROUPED

    @property
    def matrices(self) -> int:
        if self.is_k_grouped:
            return 1
        return self.group_counts.stacks * self.group_counts.experts if self.is_m_grouped else self.batch

    @functools.cached_property
    def batch(self) -> int:
        return self.epilogue.batch

    @functools.cached_property
    def m(self) -> int:
        return self.epilogue.m

    @property
    def n(self) -> int:
        return self.epilogue.n

    @property
    def n_tiles(self) -> int:
        return -(-self.n // TILE_N)

    @property
    def k_tiles(self) -> int:
        return -(-SPECS[self.format].capacity(self.k) // TILE_K)

    @property
    def mean_k_tiles(self) -> int:
        """That one result sums over."""
        return -(-self.k_tiles // self.batch) if self.is_k_grouped else self.k_tiles

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return (self.batch, self.m, self.n)


@dataclasses.dataclass(frozen=True)
class QuantizeProblem:
    """Between `batch` plain matrices and packed ones of `rows` by `length`, none of them empty."""

    spec: Spec
    dtype: np.dtype  # of the plain ones
    batch: int
    rows: int
    length: int
    is_transposed: bool  # the plain ones are `length` by `rows`

    @property
    def plain_type(self) -> jax.ShapeDtypeStruct:
        matrix = (self.length, self.rows) if self.is_transposed else (self.rows, self.length)
        return jax.ShapeDtypeStruct((self.batch, *matrix), self.dtype)

    @property
    def packed_types(self) -> Packed:
        return packed_types(self.spec, (self.batch, self.rows, self.length))


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """A back end's `plan_` methods return `Unsupported` where it has no kernel for the problem."""

    reason: str


_T = TypeVar("_T")
# A plan is a function that emits the kernel and returns its result, or else the reason that there is no kernel.
MaybeKernel = Callable[[], _T] | Unsupported


class MatmulArrays(NamedTuple):
    """`MatmulArrays` holds the arrays of a `MatmulProblem`."""

    x: jax.Array | QuantizedArray  # a plain x is still to be quantized, if the problem's `x_type` is a format
    weight: Any  # `Prepared`, or `Packed` if that is the back end's layout
    bias: jax.Array | None
    groups: Groups | Segments | None
    operands: Sequence[jax.Array]  # the epilogue's


class MatmulKernel(Protocol):
    @property
    def config(self) -> Mapping[str, Any]:
        """Returns what `explain` shows."""

    def __call__(self, arrays: MatmulArrays) -> Any:
        """Returns the program's results, with the axes of the epilogue's `shape`."""


class AttentionKernel(Protocol):
    @property
    def config(self) -> Mapping[str, Any]:
        """What `explain` shows."""

    def __call__(self) -> AttentionOutput: ...


class Backend(Protocol):
    name: str
    platform: str
    is_verified: bool  # on its own hardware. If not, it runs only when named
    max_split_k: int | None  # None where the kernels never split K, and so take any

    def unavailable(self, assume_hardware: bool) -> str | None:
        """Why it cannot run here at all, if so."""

    def layout(self, x_format: Format | None, format: Format) -> Layout | None:
        """The one in which it reads a weight of `format`, at the default precision; None for the packed one."""

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        """Whether, at the default precision, it multiplies such activations as they are, and not expanded."""

    def plan_matmul(self, problem: MatmulProblem) -> MatmulKernel | Unsupported:
        """Plans a matmul. If only its epilogue is unsupported, the same matmul with a float32 result has a kernel."""

    def plan_attention(self, operands: AttentionOperands, options: AttentionOptions) -> AttentionKernel | Unsupported:
        """Plans attention for a call that has queries and keys, of which none are prepared."""

    def plan_append(
        self, store: KVStore, tokens: tuple[jax.Array, jax.Array], counts: jax.Array | None
    ) -> MaybeKernel[KVStore]:
        """Plans the kernel that returns the store with these keys and values in it."""

    def plan_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> MaybeKernel[Any]:
        """Plans the kernel that runs an epilogue on a matmul's result in memory."""

    def plan_dispatch(
        self, x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int
    ) -> MaybeKernel[DispatchOutput]:
        """Plans the reference's `dispatch`, for arrays that are not empty."""

    def plan_combine(
        self, rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype
    ) -> MaybeKernel[jax.Array]:
        """Plans the reference's `combine`, for arrays that are not empty."""

    def quantize(
        self,
        problem: QuantizeProblem,
        rule: str,
        x: jax.Array,
        tensor_scale: jax.Array | str | None,
        seeds: jax.Array | None,
    ) -> Packed:
        """As the reference's. Only a format that has a tensor scale is given one."""

    def dequantize(self, problem: QuantizeProblem, packed: Packed, limit: float) -> jax.Array: ...

    def repack_to_prepared(self, data: jax.Array, scale_bytes: jax.Array, shuffle: Shuffle) -> jax.Array: ...

    def repack_to_packed(self, tiles: jax.Array, shuffle: Shuffle) -> tuple[jax.Array, jax.Array]: ...
