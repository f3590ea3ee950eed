"""Defines the formats and the matmul in NumPy float64, from their specifications and not from the package's code."""

from typing import NamedTuple

import jax
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.array import storage


def minifloat(exponent_bits, mantissa_bits, specials=None):
    """Returns the value of every code of a float whose bits are a sign, an exponent and a mantissa."""
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    for code, value in (specials or {}).items():
        values[code] = value
    return np.concatenate([values, -values])


E2M1 = minifloat(2, 1)
E4M3 = minifloat(4, 3, {0x7F: np.nan})
E5M2 = minifloat(5, 2, {0x7C: np.inf, 0x7D: np.nan, 0x7E: np.nan, 0x7F: np.nan})
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)
INT8 = np.concatenate([np.arange(128), np.arange(-128, 0)]) / 64


class Definition(NamedTuple):
    """A `Definition` says what the codes and the scales of one format mean."""

    values: np.ndarray  # the value of each element code
    block: int | None  # the elements in a block, or None for a whole row
    scale_values: np.ndarray | None  # the value of each scale byte, or None for float scales
    block_rows: int = 1

    @property
    def bits(self):
        return int(np.log2(len(self.values)))

    @property
    def grid(self):
        """Returns the finite non-negative values, in the order of their codes."""
        positive = self.values[: len(self.values) // 2]
        return positive[np.isfinite(positive)]


FORMATS = {
    "mxfp4": Definition(E2M1, 32, E8M0),
    "mxfp6_e2m3": Definition(minifloat(2, 3), 32, E8M0),
    "mxfp6_e3m2": Definition(minifloat(3, 2), 32, E8M0),
    "mxfp8_e4m3": Definition(E4M3, 32, E8M0),
    "mxfp8_e5m2": Definition(E5M2, 32, E8M0),
    "mxint8": Definition(INT8, 32, E8M0),
    "nvfp4": Definition(E2M1, 16, E4M3),
    "fp8_1x128": Definition(E4M3, 128, None),
    "fp8_128x128": Definition(E4M3, 128, None, block_rows=128),
    "fp8_row": Definition(E4M3, None, None),
}
_INT4, _INT8 = (np.concatenate([np.arange(half), np.arange(-half, 0)]).astype(float) for half in (8, 128))
# These have 16-bit float scales. The `uint4` formats subtract a zero point from each code.
INTEGER_FORMATS = {
    **{f"int4_g{block}": Definition(_INT4, block, None) for block in (32, 64, 128)},
    **{f"uint4_g{block}": Definition(np.arange(16.0), block, None) for block in (32, 64, 128)},
    "int8_g32": Definition(_INT8, 32, None),
}
_DEFINITIONS = FORMATS | INTEGER_FORMATS
MX = [name for name in FORMATS if name.startswith("mx")]
FP4 = ["mxfp4", "nvfp4"]
_SUB_BYTE, _MXFP8 = ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"], ["mxfp8_e4m3", "mxfp8_e5m2"]
# These formats of activations and weights meet on Hopper's FP8 tensor cores.
FP8_PAIRS = [
    *(("fp8_1x128", w) for w in ["fp8_128x128", "fp8_1x128", *_SUB_BYTE]),
    *(("fp8_row", w) for w in ["fp8_row", *_SUB_BYTE]),
    *((x, w) for x in _MXFP8 for w in [*_MXFP8, *_SUB_BYTE]),
]
# These meet on block-scaled tensor cores, which apply the scales of both operands.
SCALED_PAIRS = [("nvfp4", "nvfp4"), *((x, w) for x in [*_MXFP8, *_SUB_BYTE] for w in [*_MXFP8, *_SUB_BYTE])]


def pack(codes, bits):
    stream = np.unpackbits(np.asarray(codes, np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*stream.shape[:-2], stream.shape[-2] * bits), axis=-1, bitorder="little")


def unpack(data, bits):
    stream = np.unpackbits(np.asarray(data), axis=-1, bitorder="little")
    stream = stream.reshape(*stream.shape[:-1], stream.shape[-1] // bits, bits)
    return np.packbits(stream, axis=-1, bitorder="little")[..., 0]


def element_scales(q):
    """Returns each element's block scale times its tensor scale, with the blocked axis last."""
    definition, length, packed = _DEFINITIONS[q.format], q.shape[q.axis], jax.device_get(q.to_packed())
    data, scales, tensor_scale = packed.data, packed.scales, packed.tensor_scale
    scales = scales.astype(np.float64) if definition.scale_values is None else definition.scale_values[scales]
    if definition.block_rows > 1:
        scales = scales.repeat(definition.block_rows, axis=-2)[..., : data.shape[-2], :]
    scales = scales.repeat(definition.block or length, axis=-1)[..., :length]
    return scales if tensor_scale is None else scales * tensor_scale[..., None]


def values(q):
    """Returns the float64 values of a plain or quantized array."""
    if not isinstance(q, jbs.QuantizedArray):
        return np.asarray(q).astype(np.float64)
    if "view" in (fields := storage.fields(q)):
        return _viewed(values(storage.matrices(q)), fields["view"])
    definition, packed = _DEFINITIONS[q.format], q.to_packed()
    elements = definition.values[unpack(packed.data, definition.bits)]
    if packed.zero_points is not None:
        elements -= np.asarray(packed.zero_points).repeat(definition.block, axis=-1)
    with np.errstate(invalid="ignore"):
        decoded = elements[..., : q.shape[q.axis]] * element_scales(q)
    return decoded if q.axis == -1 else decoded.swapaxes(-1, -2)


def _viewed(matrices, view):
    """Gathers the values of a view, which has for each of its axes a list of `[axis of the matrices, stride, size]`."""
    sizes = [size for factors in view for _, _, size in factors]
    index = np.zeros((matrices.ndim, *sizes), int)
    for (axis, stride, _), steps in zip((each for factors in view for each in factors), np.indices(sizes), strict=True):
        index[axis] += stride * steps
    return matrices[tuple(index)].reshape([int(np.prod([size for _, _, size in factors])) for factors in view])


def round_to_grid(x, grid):
    """Rounds the magnitudes of `x` to the nearest value of `grid`, with ties to the even code, and saturates."""
    magnitude = np.minimum(np.abs(x), grid[-1])
    above = np.clip(np.searchsorted(grid, magnitude), 1, len(grid) - 1)
    middle = (grid[above - 1] + grid[above]) / 2
    up = (magnitude > middle) | ((magnitude == middle) & (above % 2 == 0))
    return np.copysign(grid[above - 1 + up], x)


def random_quantized(rng, format, shape, axis=-1, scale_dtype=jax.numpy.bfloat16):
    """Returns random finite codes under varied scales, which no quantizer would choose but a file may hold.

    `scale_dtype` is for the integer formats.
    """
    definition = _DEFINITIONS[format]
    *rows, length = shape if axis == -1 else (*shape[:-2], shape[-1], shape[-2])
    blocks = 1 if definition.block is None else -(-length // definition.block)
    finite = np.flatnonzero(np.isfinite(definition.values)).astype(np.uint8)
    codes = rng.choice(finite, (*rows, blocks * (definition.block or length)))
    scale_shape = (*rows, blocks) if definition.block_rows == 1 else (*rows[:-1], -(-rows[-1] // 128), blocks)
    tensor_scale = None
    zero_points = rng.integers(0, 16, scale_shape) if format.startswith("uint4") else None
    if format in INTEGER_FORMATS:
        magnitudes = 2 ** rng.uniform(-3, 3, scale_shape) / len(definition.values)
        scales = (rng.choice([-1, 1], scale_shape) * magnitudes).astype(scale_dtype)
    elif format == "nvfp4":
        scales = (rng.integers(0x20, 0x50, scale_shape) | rng.integers(0, 2, scale_shape) << 7).astype(np.uint8)
        tensor_scale = rng.uniform(0.01, 0.1, rows).astype(np.float32)
    elif definition.scale_values is None:
        scales = rng.uniform(0.001, 0.01, scale_shape).astype(np.float32)
    else:
        scales = (rng.integers(124, 132, scale_shape) - int(np.log2(definition.grid[-1]))).astype(np.uint8)
    data = pack(codes, definition.bits)
    q = jbs.from_packed(data, scales, format, tensor_scale=tensor_scale, zero_points=zero_points, length=length)
    return q if axis == -1 else q.mT


def row_tops(x, w):
    """Returns the largest magnitude along K of each row of `x`, and of each column of `w`."""
    return np.abs(x).max(-1, keepdims=True, initial=0), np.abs(w).max(-min(2, w.ndim), keepdims=True, initial=0)


def _folding_error(x, row_max):
    """Returns how far each magnitude in `x` may move when its block's scale is folded into it for FP8 tensor cores.

    That is the lesser of 2^-7 of its block's maximum and 2^-14 of its row's.
    """
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    block_max = padded.reshape(*x.shape[:-1], padded.shape[-1] // 32, 32).max(-1).repeat(32, -1)[..., : x.shape[-1]]
    return np.minimum(2.0**-7 * block_max, 2.0**-14 * row_max)


def _bounded(x, w, bias, is_tight, both_quantized, maxima=None, rounding=0):
    """Returns `x @ w + bias` and the bound on its error. `maxima` stands in for the operands' own `row_tops`."""
    exact, x, w = x @ w + bias, np.abs(x), np.abs(w)
    bound = (max(2.0**-14, x.shape[-1] * 2.0**-26) + rounding if is_tight else 2.0**-7) * (x @ w)
    if both_quantized and not is_tight:
        # The test allows an eighth of the documented bound, since on a long K the whole would hide a missing tile.
        x_max, w_max = maxima or row_tops(x, w)
        w_error = _folding_error(w, w_max) if w.ndim == 1 else _folding_error(w.mT, w_max.mT).mT
        moved = (x + _folding_error(x, x_max)) @ (w + w_error)
        bound = bound / 8 + moved - x @ w
    return exact, bound + 2.0**-24 * np.abs(exact)


def _weight_rounding(x, w):
    """Returns the relative error with which a kernel may decode an integer weight, which is one rounding to 16 bits."""
    if getattr(w, "format", None) not in INTEGER_FORMATS:
        return _weight_rounding(w, x) if getattr(x, "format", None) in INTEGER_FORMATS else 0
    dtype = "bfloat16" if isinstance(x, jbs.QuantizedArray) else x.dtype.name
    return {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(dtype, 0)


class Product:
    """A `Product` holds a float64 matmul, and the documented bound on each element's error before its last rounding.

    Without `is_tight`, the bound is the looser one for FP8 and block-scaled tensor cores, and for rounding to bfloat16.
    """

    def __init__(self, x, w, bias=None, *, is_tight=True):
        both_quantized = isinstance(x, jbs.QuantizedArray) and isinstance(w, jbs.QuantizedArray)
        bias = 0.0 if bias is None else values(bias)
        self.exact, self.bound = _bounded(
            values(x), values(w), bias, is_tight, both_quantized, rounding=_weight_rounding(x, w)
        )

    def assert_is(self, result, note=""):
        exact, got = self.exact, values(result)
        assert result.shape == np.shape(exact)
        mantissa_bits, smallest = _ROUNDINGS[result.dtype.name]
        bound = self.bound + (np.abs(exact) + self.bound) * 2.0 ** -(mantissa_bits + 1) + smallest / 2
        right = np.where(np.isnan(exact), np.isnan(got), np.abs(got - exact) <= bound)
        at = tuple(np.argwhere(~right)[0]) if not right.all() else None
        assert at is None, f"{(~right).sum()} of {right.size} wrong; at {at}, {got[at]} for {exact[at]}. {note}"


class Einsum(Product):
    """An `Einsum` is the `Product` of any subscripts, within the tight bound for a K of up to 4096."""

    def __init__(self, subscripts, a, b, bias=None):
        eps, a, b = 2.0**-14 + _weight_rounding(a, b), values(a), values(b)
        self.exact = np.einsum(subscripts, a, b) + (0.0 if bias is None else values(bias))
        self.bound = eps * np.einsum(subscripts, np.abs(a), np.abs(b)) + 2.0**-24 * np.abs(self.exact)


def experts_of_rows(sizes, rows, experts, offset=0):
    """Returns each row's local expert, or -1 for a row that has none."""
    groups = [group for group, size in enumerate(np.asarray(sizes).tolist()) for _ in range(min(size, rows))]
    return np.array(
        [g - offset if 0 <= g - offset < experts else -1 for g in groups[:rows]] + [-1] * (rows - len(groups)), int
    )


class RaggedProduct(Product):
    """A `RaggedProduct` is the `Product` of an M-grouped matmul. Rows in no group must be exactly zero."""

    def __init__(self, x, w, sizes, bias=None, offset=0, *, is_tight=True):
        experts = experts_of_rows(sizes, x.shape[0], len(w), offset)
        both_quantized = isinstance(x, jbs.QuantizedArray) and isinstance(w, jbs.QuantizedArray)
        rounding, x, w = _weight_rounding(x, w), values(x), values(w)
        bias = np.broadcast_to(0.0 if bias is None else values(bias), (len(w), w.shape[-1]))
        self.exact, self.bound = np.zeros((2, len(x), w.shape[-1]))
        for expert in set(experts) - {-1}:
            rows = experts == expert
            self.exact[rows], self.bound[rows] = _bounded(
                x[rows], w[expert], bias[expert], is_tight, both_quantized, rounding=rounding
            )


# Each output dtype has its mantissa bits and its smallest subnormal.
_ROUNDINGS = {"bfloat16": (7, 2.0**-133), "float16": (10, 2.0**-24), "float32": (23, 0)}


def assert_product(result, x, w, bias=None, *, is_tight=True):
    Product(x, w, bias, is_tight=is_tight).assert_is(result)


def assert_same_bytes(a, b):
    assert (a.format, a.shape, a.axis, a.dtype) == (b.format, b.shape, b.axis, b.dtype)
    for left, right in zip(a.to_packed(), b.to_packed(), strict=True):
        assert (left is None) == (right is None)
        if left is not None:
            np.testing.assert_array_equal(left, right, strict=True)
