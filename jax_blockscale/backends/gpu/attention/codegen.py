"""This module expresses an attention call as the C++ objects of cc/kernels/common/attention."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed, pad_to, scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters
from jax_blockscale.formats import SPECS
from jax_blockscale.precision import Precision, rounded
from jax_blockscale.problems.attention import (
    ROW_MULTIPLE,
    AttentionOperands,
    AttentionOptions,
    AttentionOutput,
    KVArray,
    key_count,
    kv_heads,
)

HEAD_SIZES = (64, 128, 256)
_MAX_TOKENS, _MAX_ROWS = 2**29, 2**26  # a row has up to 64 runs, which kernels count in 32 bits
_LOG2_E = 1 / math.log(2)


class Heads(NamedTuple):
    """`Heads` are the sizes that a kernel is compiled for. Smaller heads are padded to them."""

    head_size: int  # the channels of a query, and so of a whole key
    value_size: int
    is_latent: bool = False

    def holds(self, operands: AttentionOperands, options: AttentionOptions) -> bool:
        shared, own_shared = (x.value_size * x.is_latent for x in (options, self))
        fits = operands.query.shape[-1] - shared <= self.head_size - own_shared
        return fits and options.value_size <= self.value_size and options.is_latent == self.is_latent


EQUAL_HEADS = tuple(Heads(size, size) for size in HEAD_SIZES)  # every attention kernel takes these
FORWARD_HEADS = (*EQUAL_HEADS, Heads(192, 128))  # NVIDIA's 16-bit flash and decode kernels take these


def unsupported_reason(
    operands: AttentionOperands, options: AttentionOptions, choices: Sequence[Heads] = EQUAL_HEADS
) -> str | None:
    """Returns why no kernel for the `choices` of heads can run this call, or None if it is within their limits."""
    if not any(heads.holds(operands, options) for heads in choices):
        return _heads_reason(operands, options, [heads for heads in choices if heads.is_latent == options.is_latent])
    (batch, queries, *_), keys = operands.query.shape, key_count(operands, options)
    batch = batch if operands.page_table is None else len(operands.page_table)  # a ragged step has one row of queries
    rows = max(math.prod(x.shape[:-1]) for x in (operands.query, operands.key))
    if rows > _MAX_ROWS or batch * keys > MAX_SIZE or max(queries, keys) > _MAX_TOKENS:
        return (
            f"the GPU's attention kernels take up to {_MAX_TOKENS} tokens in a sequence, {MAX_SIZE} keys in a batch, "
            f"and {_MAX_ROWS} heads of all tokens in an array"
        )
    return None


def _heads_reason(operands: AttentionOperands, options: AttentionOptions, choices: Sequence[Heads]) -> str:
    if not choices:
        return "this GPU's attention kernel takes no latent keys"
    size, largest = operands.query.shape[-1], max(choices)
    if not options.is_latent:
        return (
            f"this GPU's attention kernel takes heads of up to {largest.head_size}, not {max(size, options.value_size)}"
        )
    return (
        f"this GPU's attention kernel takes latent keys of up to {largest.value_size} + "
        f"{largest.head_size - largest.value_size} channels, not {options.value_size} + {size - options.value_size}"
    )


def terms(operands: AttentionOperands, options: AttentionOptions) -> int:
    """Returns the most 16-bit terms that add up to an operand's element, or to a probability.

    Two bfloat16 terms keep 16 bits, where XLA keeps 11 by default, and three keep all of a float32.
    """
    dtypes = _plain_dtypes(operands)
    if dtypes in (["bfloat16"] * 3, ["float16"] * 3) or options.precision is Precision.BFLOAT16:
        return 1
    return 3 if options.precision is Precision.HIGHEST else 1 if set(dtypes) == {"bfloat16"} else 2


def _plain_dtypes(operands: AttentionOperands) -> list[str]:
    return [x.dtype.name for x in (operands.query, operands.key, operands.value) if not isinstance(x, QuantizedArray)]


class Entries(NamedTuple):
    """`Entries` describes one of a ragged step's lists of entries, which problem.cuh defines."""

    name: str  # the result of an earlier kernel that holds the list
    capacity: int  # the most entries that there can be
    queries: int  # the most queries in an entry


@dataclasses.dataclass(frozen=True)
class Problem:
    """A `Problem` is an attention call that has been padded for the GPU kernels.

    Its query has a kernel's head size, and its keys and values have a multiple of `ROW_MULTIPLE` channels.
    """

    operands: AttentionOperands
    options: AttentionOptions
    result: jax.ShapeDtypeStruct  # the output as the caller wants it, without padding
    value_size: int  # the channels of the kernel's result
    is_recompute: bool = False  # its kernel follows an FP8 one, and takes only the tiles that outliers.cuh flagged
    entries: Entries | None = None  # what stands for the batch in a ragged step's kernel
    query_gain: jax.Array | None = None  # the kernel conditions the queries by this

    @classmethod
    def of(
        cls, operands: AttentionOperands, options: AttentionOptions, choices: Sequence[Heads] = EQUAL_HEADS
    ) -> "Problem":
        """Pads a call to the smallest of the `choices` of heads that holds it."""
        query, heads = operands.query, min(heads for heads in choices if heads.holds(operands, options))
        result = jax.ShapeDtypeStruct((*query.shape[:-1], options.value_size), query.dtype)
        if options.is_latent and options.value_size < heads.value_size:
            shared, rest = jnp.split(query, [options.value_size], axis=-1)
            query = jnp.concatenate([pad_to(shared, heads.value_size), rest], axis=-1)
        operands = operands._replace(query=pad_to(query, heads.head_size))
        if not options.is_cache:
            operands = operands._replace(key=_in_whole_runs(operands.key), value=_in_whole_runs(operands.value))
        return cls(operands, options, result, heads.value_size)

    @property
    def mma_dtype(self) -> np.dtype:
        """Returns the type in which 16-bit tensor cores take the operands."""
        return np.dtype(jnp.float16 if _plain_dtypes(self.operands) == ["float16"] * 3 else jnp.bfloat16)

    @property
    def terms(self) -> int:
        return terms(self.operands, self.options)

    def for_recompute(self) -> "Problem":
        """Returns the 16-bit problem that recomputes this FP8 problem's flagged tiles."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, is_fp8=False), is_recompute=True)

    @property
    def needs_casts(self) -> bool:
        """Returns whether any plain operand has another type than the tensor cores take."""
        return any(dtype != self.mma_dtype.name for dtype in _plain_dtypes(self.operands))

    @property
    def has_dense_operands(self) -> bool:
        """Returns whether there is a bias, a mask or segment ids, which kernels must read for each key."""
        return any(x is not None for x in (self.operands.bias, self.operands.mask, self.operands.key_segments))

    def in_mma_dtype(self) -> "Problem":
        """Returns the problem with its plain operands cast, for a kernel that copies them as they are."""
        if not self.needs_casts:
            return self
        query, key, value = (rounded(x, Precision.BFLOAT16) for x in self.operands[:3])
        return dataclasses.replace(self, operands=self.operands._replace(query=query, key=key, value=value))

    @property
    def batch(self) -> int:
        return self.operands.query.shape[0] if self.entries is None else self.entries.capacity

    @property
    def queries(self) -> int:
        return self.operands.query.shape[1] if self.entries is None else self.entries.queries

    @property
    def sequences(self) -> int:
        """Returns the batch, or in a ragged step, the number of entries if every sequence has one."""
        table = self.operands.page_table
        return self.batch if table is None else min(self.batch, len(table))

    @property
    def heads(self) -> int:
        return self.operands.query.shape[2]

    @property
    def head_size(self) -> int:
        return self.operands.query.shape[3]

    @property
    def keys(self) -> int:
        return key_count(self.operands, self.options)

    @property
    def kv_heads(self) -> int:
        return kv_heads(self.operands, self.options)

    @property
    def query_rows(self) -> int:
        """Returns the query rows that share a KV head: a sequence's queries, times the heads in a GQA group."""
        return self.queries * self.heads // self.kv_heads

    def visible_keys(self, queries: int) -> int:
        """Returns the most keys that so many neighbouring queries see between them."""
        return max(min(self.keys, self.options.window_left + self.options.window_right + queries), 1)

    def output(self, out: jax.Array, log_sum_exp: jax.Array) -> AttentionOutput:
        """Returns a kernel's results without the channels of padding."""
        return AttentionOutput(out[..., : self.result.shape[-1]], log_sum_exp)


class Declarations:
    """`Declarations` builds one attention kernel's parameters. Each method returns C++.

    The results of `earlier` kernels are its first operands, under the names that they had there.
    """

    def __init__(self, problem: Problem, earlier: Sequence[Kernel] = ()) -> None:
        self._problem, self.parameters = problem, Parameters(earlier)

    @property
    def features(self) -> str:
        """Returns the preamble that defines `F` and `Bias`, which every attention kernel is compiled for."""
        p = self._problem
        operands, options = p.operands, p.options
        features = cpp.designated(
            heads=p.heads,
            kv_heads=p.kv_heads,
            head_size=p.head_size,
            value_size=p.value_size,
            page_size=0 if operands.page_table is None else operands.key.shape[2],
            terms=p.terms,
            is_cache=options.is_cache,
            is_ring=options.is_ring,
            is_ragged=options.is_ragged,
            is_latent=options.is_latent,
            has_soft_cap=options.soft_cap is not None,
            has_bias=operands.bias is not None,
            has_mask=operands.mask is not None,
            has_segments=operands.key_segments is not None,
            has_positive_scale=bool(np.float32(options.scale) > 0),
        )
        return f"""using namespace attention;
constexpr Features F{features};
using Bias = {"float32" if operands.bias is None else operands.bias.dtype.name};"""

    def problem(self) -> str:
        """Declares the sizes and all operands but the query, keys and values, and returns the C++ `Problem`."""
        members = [self.sizes(), *map(self.parameters.operand, self._problem.operands[3:])]
        if (entries := self._problem.entries) is not None:
            members.append(f"(const Entries*){entries.name}")
        return f"attention::Problem<F, Bias>{{{', '.join(members)}}}"

    def sizes(self) -> str:
        """Declares the `Sizes`, and returns them."""
        p = self._problem
        operands, options, cap = p.operands, p.options, (p.options.soft_cap or 1) * _LOG2_E
        return self.parameters.struct(
            "Sizes",
            batch=p.batch,
            queries=p.queries,
            keys=p.keys,
            pages=operands.key.shape[0],
            table_width=0 if operands.page_table is None else operands.page_table.shape[1],
            window_left=options.window_left,
            window_right=options.window_right,
            scale=float(options.scale * _LOG2_E),
            cap=float(cap),
            inverse_cap=float(1 / cap),
            bias=_dense_shape(operands.bias),
            mask=_dense_shape(operands.mask),
            sinks=_dense_shape(operands.sinks),
        )

    def reader(self, array: KVArray, size: int | None = None) -> cpp.Object:
        """Declares the leaves of queries, keys or values, and returns their reader from qkv_reader.cuh.

        `size` is the channels that the kernel reads in a row, which by default is its head size.
        """
        size = size or self._problem.head_size
        if not isinstance(array, QuantizedArray):
            data = self.parameters.operand(array)
            return cpp.Object(f"PlainReader<{array.dtype.name}, {array.shape[-1]}, {size}>", data)
        spec, packed, length = SPECS[array.format], array.to_packed(), array.shape[-1]
        packing = cpp.designated(
            element=cpp.encoding(spec.element),
            length=length,
            row_bytes=packed.data.shape[-1],
            block=spec.block_length(length),
            row_blocks=packed.scales.shape[-1],
        )
        members = ", ".join(map(self.parameters.operand, packed))
        return cpp.Object(f"PackedReader<Packing{packing}, {spec.scale.value.name}, {size}>", members)

    def results(self) -> str:
        """Declares the output and the log-sum-exp, or overwrites those of an earlier kernel, and returns both."""
        shape, dtype = (*self._problem.result.shape[:-1], self._problem.value_size), self._problem.result.dtype
        if "out" not in self.parameters.operands:
            self.parameters.result(jax.ShapeDtypeStruct(shape, dtype), "out")
            self.parameters.result(jax.ShapeDtypeStruct(shape[:-1], jnp.float32), "log_sum_exp")
        return f"({dtype.name}*)out, (float*)log_sum_exp"


def _dense_shape(array: jax.Array | None) -> tuple[int, ...]:
    """Returns the four sizes of a `DenseShape`."""
    return (*(() if array is None else array.shape), 1, 1, 1, 1)[:4]


def _in_whole_runs(array: KVArray) -> KVArray:
    """Returns keys or values padded to a multiple of `ROW_MULTIPLE` channels, with scales of its own for each row."""
    length = array.shape[-1] + -array.shape[-1] % ROW_MULTIPLE
    if not isinstance(array, QuantizedArray):
        return pad_to(array, length)
    spec, (data, scales, tensor_scale) = SPECS[array.format], array.to_packed()
    scales = pad_to(scales_by_row(scales, spec.block_rows, array.shape[-2]), spec.blocks(length))
    packed = Packed(pad_to(data, spec.capacity(length) * spec.element.bits // 8), scales, tensor_scale)
    return storage.wrap(packed, array.format, length=length, axis=-1, dtype=array.dtype)
