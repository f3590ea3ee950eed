"""This module defines what the operations ask of a back end: the `Backend` protocol, and the problems it is given.

A *problem* holds an operation's static shapes, types and options. A back end *plans* it, and returns either a kernel or
`Unsupported`. Calling the kernel emits it into the program that JAX is tracing.
"""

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
from jax_blockscale.formats import Format, Spec, spec_of
from jax_blockscale.fusion.program import Program
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.precision import Precision
from jax_blockscale.problems.attention import AttentionBackward, AttentionOperands, AttentionOptions, AttentionOutput
from jax_blockscale.problems.groups import Groups, Segments
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.problems.ragged_step import RaggedResult, RaggedStep
from jax_blockscale.reference.routing import DispatchOutput


@dataclasses.dataclass(frozen=True)
class MatmulOptions:
    """`MatmulOptions` holds the caller's static choices for a matmul."""

    split_k: int | None = None
    implementation: str | None = None
    config: Any = None  # a back end's own tile choice, forced by tests and benchmarks
    input_format: Format | None = None
    precision: Precision = Precision.DEFAULT
    weight_format: Format | None = None  # a recipe's format for a plain weight, whose scales must each lie in one block
    # These two say that it is the operand's `mT` that lies in memory, so a kernel should read that. No value changes.
    x_is_transposed: bool = False
    w_is_transposed: bool = False
    # This is a ragged dgrad or wgrad of the "fp8" recipe, and the other runs too. So one kernel may quantize for both.
    shares_cotangent: bool = False

    @property
    def is_highest(self) -> bool:
        return self.precision is Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class EpilogueProblem:
    """An `EpilogueProblem` is a program to run on a matmul's result, which a kernel sees as `[batch, M, N]`."""

    program: Program
    shape: tuple[int, ...]  # the shape of the matmul's result, with the caller's axes
    batch_axes: tuple[int, ...] = ()  # the axes that make up the batch; the last is N, and all others make up M
    operands: tuple[jax.ShapeDtypeStruct, ...] = ()  # the types of the program's other operands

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
        """Returns the program's results, given their leaves as a kernel writes them, and any further buffers."""
        tree: Any = jax.tree.structure(self.program.result_types(self.shape))
        return [*tree.unflatten(buffers[: tree.num_leaves]), *buffers[tree.num_leaves :]]


class MatmulKind(enum.StrEnum):
    """A matmul's kind says how its groups divide it. Its value is the operation's name in `explain`."""

    DENSE = "matmul"
    M_GROUPED = "ragged_dot"  # each group of rows of x has a weight of its own
    K_GROUPED = "segmented_dot"  # each range of K gives a result of its own


class GroupCounts(NamedTuple):
    """`GroupCounts` has the static sizes of an M-grouped matmul."""

    groups: int = 1  # the groups that share out the rows of x
    experts: int = 1  # the matrices in one stack of weights
    stacks: int = 1  # the stacks of weights, which `vmap` adds


@dataclasses.dataclass(frozen=True)
class MatmulProblem:
    """A `MatmulProblem` is `epilogue([batch or 1, M, K] @ [matrices, K, N] + [matrices, N])`. No size is zero.

    - In a dense matmul, each member of the batch has its own weight matrix.
    - In an M-grouped (ragged) matmul, `Groups` give each row of x a matrix. A row in no group has results of zero.
    - In a K-grouped (segmented) matmul, the batch shares one x and one matrix, and `Segments` give each member its
      range of K. An empty range has results of zero.

    A *plain* problem has two 16-bit operands, and is grouped or has few rows. Its ranges of K may start anywhere.
    """

    x_type: np.dtype | Format  # the activations' dtype, or their format where the back end `takes_quantized`
    w_type: np.dtype | Format  # the weight's format, or its dtype in a plain problem
    k: int
    x_is_batched: bool  # false if the whole batch shares one x
    bias_dtype: np.dtype | None
    epilogue: EpilogueProblem
    options: MatmulOptions
    kind: MatmulKind = MatmulKind.DENSE
    group_counts: GroupCounts = dataclasses.field(default_factory=GroupCounts)
    dequantized_from: Format | None = None  # the weight's own format, where a back end has decoded it to `format`
    is_dgrad: bool = False  # the weight is blocked along N: its leaves are those of a `[N, K]` weight
    has_float16_scales: bool = False  # an integer weight's scales are otherwise bfloat16

    @property
    def w_is_transposed(self) -> bool:
        """Returns whether the weight's array is plain, and is `[matrices, N, K]`."""
        return self.options.w_is_transposed and (self.is_plain or self.options.weight_format is not None)

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.w_type, Format)

    @property
    def format(self) -> Format:
        """Returns the format of a weight that is quantized."""
        assert isinstance(self.w_type, Format)
        return self.w_type

    @property
    def spec(self) -> Spec:
        """Returns the spec of a weight that is quantized, with the type of its own scales."""
        return spec_of(self.format, self.has_float16_scales)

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
        """Returns how many tiles of a prepared weight span N."""
        return -(-self.n // TILE_N)

    @property
    def k_tiles(self) -> int:
        """Returns how many tiles of a prepared weight span K, with any padding to whole scale blocks."""
        return -(-(self.k if self.is_dgrad or self.is_plain else self.spec.capacity(self.k)) // TILE_K)

    @property
    def mean_k_tiles(self) -> int:
        """Returns how many tiles of K one result sums over, on average."""
        return -(-self.k_tiles // self.batch) if self.is_k_grouped else self.k_tiles

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return (self.batch, self.m, self.n)


@dataclasses.dataclass(frozen=True)
class QuantizeProblem:
    """A `QuantizeProblem` converts between `batch` plain matrices and packed ones, either way. No size is zero."""

    spec: Spec
    dtype: np.dtype  # the dtype of the plain matrices
    batch: int
    rows: int
    length: int  # the size of the blocked axis, along which a row runs
    is_transposed: bool  # the plain matrices are `length` by `rows`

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
# A `MaybeKernel` is a function that emits the kernel and returns its result, or else the reason that there is none.
MaybeKernel = Callable[[], _T] | Unsupported


class MatmulArrays(NamedTuple):
    """`MatmulArrays` holds the arrays of a `MatmulProblem`."""

    # A plain x is still to be quantized, if the problem's `x_type` is a format. In a plain K-grouped matmul, it is
    # `[1, K, M]`.
    x: jax.Array | QuantizedArray
    weight: Any  # `Prepared`, or `Packed` if that is the back end's layout, or the array of a plain weight
    bias: jax.Array | None
    groups: Groups | Segments | None
    operands: Sequence[jax.Array]  # the epilogue's operands
    prologue: Prologue | None = None  # gives the values of x, where the back end `takes_prologue`


class MatmulKernel(Protocol):
    """A `MatmulKernel` is a planned matmul. Calling it emits the kernel."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Returns what `explain` shows."""

    def __call__(self, arrays: MatmulArrays) -> Any:
        """Returns the program's results, with the axes of the epilogue's `shape`, and then a prologue's."""


class AttentionKernel(Protocol):
    """An `AttentionKernel` is a planned attention call. Calling it emits the kernel."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Returns what `explain` shows."""

    def __call__(self) -> AttentionOutput: ...


class AttentionBackwardKernel(Protocol):
    """An `AttentionBackwardKernel` is a planned gradient of attention. Calling it emits the kernel."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Returns what `explain` shows."""

    def __call__(self, output: AttentionOutput) -> dict[str, jax.Array]:
        """Returns each wanted gradient by its operand's name and of its type, given the forward pass's output."""


class RaggedKernel(Protocol):
    """A `RaggedKernel` is a planned ragged step. Calling it emits the kernel."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Returns what `explain` shows."""

    def __call__(self) -> RaggedResult: ...


class Backend(Protocol):
    """A `Backend` runs the operations on one kind of hardware. Its results are defined by `reference/`."""

    name: str
    platform: str
    is_verified: bool  # it has been tested on its own hardware; if not, it runs only when named
    max_split_k: int | None  # the largest `split_k`, or None where the kernels never split K and so accept any
    has_plain_kernel: bool  # `plan_matmul` takes grouped matmuls of two bfloat16 operands
    has_integer_kernel: bool  # it takes weights in the integer formats
    max_plain_rows: int  # it takes dense matmuls of two 16-bit operands too, with up to this many rows

    def unavailable(self, assume_hardware: bool) -> str | None:
        """Returns why this back end cannot run here at all, or None if it can.

        With `assume_hardware`, only what compiling needs is checked.
        """

    def layout(self, x_format: Format | None, format: Format) -> Layout | None:
        """Returns the layout in which a weight of `format` is read at the default precision, or None for packed."""

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        """Says whether, at the default precision, the kernel multiplies such activations without dequantizing them."""

    def quantizes_weight(self, x_format: Format, format: Format) -> bool:
        """Says whether `plan_matmul` takes a plain weight with this `weight_format`, by such activations."""

    def dgrad_unsupported_reason(self, problem: MatmulProblem) -> str | None:
        """Returns why a dgrad's weight is to be dequantized for XLA, or None if `plan_matmul` takes the problem."""

    def plan_matmul(self, problem: MatmulProblem) -> MatmulKernel | Unsupported:
        """Plans a matmul. If only its epilogue is unsupported, the same matmul with a float32 result has a kernel."""

    def plan_attention(self, operands: AttentionOperands, options: AttentionOptions) -> AttentionKernel | Unsupported:
        """Plans attention for a call that has queries and keys, of which none are prepared."""

    def plan_attention_backward(self, problem: AttentionBackward) -> AttentionBackwardKernel | Unsupported:
        """Plans the gradient of a call that has queries and keys. Keys and values that are wanted do not repeat."""

    def plan_ragged_step(self, step: RaggedStep, options: AttentionOptions) -> RaggedKernel | Unsupported:
        """Plans a step that has tokens, sequences and pages. Without a kernel, `plan_attention` is asked instead."""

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
        """Quantizes as the reference's `quantize` does. Only a format that has a tensor scale is given one."""

    def dequantize(self, problem: QuantizeProblem, packed: Packed, limit: float) -> jax.Array:
        """Dequantizes as the reference's `dequantize` does with this `limit`, to the problem's plain type."""

    def repack_to_prepared(self, data: jax.Array, scale_bytes: jax.Array, shuffle: Shuffle) -> jax.Array:
        """Returns the tiles of a prepared weight, given its codes and scale bytes padded to whole tiles."""

    def repack_to_packed(self, tiles: jax.Array, shuffle: Shuffle) -> tuple[jax.Array, jax.Array]:
        """Returns the codes and the scale bytes of a prepared weight, still padded to whole tiles."""
