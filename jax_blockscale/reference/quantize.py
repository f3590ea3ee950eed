"""This module defines quantization in plain JAX. Every back end matches it byte for byte."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.packed import Packed, merge_last, pack_codes, pad_to, scales_by_row
from jax_blockscale.formats import E4M3, E4M3_NAN, E8M0_BIAS, E8M0_NAN, Encoding, Spec
from jax_blockscale.reference import elements, exact, integers
from jax_blockscale.reference.exact import Magnitude

# The rule "mse" tries these offsets from the nearest E4M3 scale byte. An offset of 7 puts a block's amax on 3, not 6.
E4M3_CANDIDATES = (0, -1, 1, -2, 2, 3, 4, 5, 6, 7)


@jax.numpy_dtype_promotion("standard")
def quantize(
    x: jax.Array, spec: Spec, rule: str, tensor_scale: jax.Array | str | None, seeds: jax.Array | None
) -> Packed:
    """Quantizes `x` in blocks along its last axis.

    `tensor_scale` is a `[..., rows]` array, "row" to compute one for each row, or None to compute one for each matrix.
    Rows that share blocks need equal tensor scales. With `seeds`, `[..., rows, 2]`, elements round stochastically.
    """
    check_shared_scales(spec, rule, tensor_scale)
    bits, amax = _blocks(x, spec)
    noise = None if seeds is None else elements.noise(seeds, spec.capacity(x.shape[-1])).reshape(bits.shape)
    if spec.is_integer:
        return integers.quantize(bits, spec.with_scales(x.dtype), rule, noise)

    blocks, row_scales = Magnitude.of(bits), None
    if spec.is_mx:
        scales, scaled, finite = _scale_e8m0(blocks, amax, spec.element, rule)
    elif spec.has_tensor_scale:
        row_scales = choose_tensor_scale(amax[..., 0], spec.element, tensor_scale)
        scales, scaled, finite = _scale_e4m3(blocks, amax, row_scales[..., None, None], spec.element, rule)
    else:
        scales, scaled, finite = _scale_float32(blocks, amax, spec.element)
    scales = scales[..., 0] if spec.block_rows == 1 else scales[..., :: spec.block_rows, :, 0]

    codes = elements.with_sign(elements.round_magnitude(scaled, spec.element, noise), bits < 0, spec.element)
    return Packed(pack_codes(merge_last(jnp.where(finite, codes, 0)), spec.element.bits), scales, row_scales)


def check_shared_scales(spec: Spec, rule: str, tensor_scale: jax.Array | str | None) -> None:
    """Refuses the options that would give different scales to rows that share a block."""
    is_by_row = rule == "mse" or (spec.has_tensor_scale and isinstance(tensor_scale, str))
    if spec.block_rows > 1 and is_by_row:
        raise ValueError(f"blocks of {spec.block_rows} rows take neither scale_rule='mse' nor tensor_scale='row'")


@jax.numpy_dtype_promotion("standard")
def default_tensor_scale(x: jax.Array, spec: Spec, choice: str | None) -> jax.Array:
    """Returns the tensor scale that `quantize` computes for each row, where `choice` is "row" or None."""
    return choose_tensor_scale(block_maxima(x, spec), spec.element, choice)


def block_maxima(x: jax.Array, spec: Spec) -> jax.Array:
    """Returns the float32 bits of each block's amax, which is its largest magnitude."""
    return _blocks(x, spec)[1][..., 0]


def _blocks(x: jax.Array, spec: Spec) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 bits of each block's values, and of its amax, which is repeated in each of its rows."""
    *rows_shape, length = x.shape
    bits = pad_to(exact.to_bits(x), spec.capacity(length))
    bits = bits.reshape(*rows_shape, spec.blocks(length), spec.block_length(length))
    amax = jnp.max(bits & exact.MAGNITUDE, axis=-1, initial=0)
    if spec.block_rows > 1:
        *leading, groups, blocks = spec.scales_shape(x.shape)
        grouped = pad_to(amax, groups * spec.block_rows, blocks).reshape(*leading, groups, spec.block_rows, blocks)
        amax = scales_by_row(grouped.max(axis=-2), spec.block_rows, rows_shape[-1])
    return bits, amax[..., None]


# Each `_scale_*` function returns the scales, the magnitudes divided by them, and which blocks are finite.
_Scaled = tuple[jax.Array, jax.Array, jax.Array]


def _scale_e8m0(blocks: Magnitude, amax: jax.Array, element: Encoding, rule: str) -> _Scaled:
    def divided_by(exponent: jax.Array) -> jax.Array:
        return exact.from_bits(blocks.times_two_to(-exponent).bits())

    def in_range(exponent: jax.Array) -> jax.Array:
        """Clamps a scale's exponent, so that no code under that scale overflows float32."""
        return jnp.clip(exponent, -E8M0_BIAS, E8M0_BIAS - element.max_exponent)

    block_amax = Magnitude.of(amax)
    exponent = block_amax.exponent - element.max_exponent
    if rule == "even":
        exponent += block_amax.mantissa >= (1 << 24) - (1 << (22 - element.mantissa_bits))
    elif rule != "floor":
        exponent += block_amax.mantissa > int(element.largest * 2.0 ** (23 - element.max_exponent))
    exponent = in_range(exponent)
    if rule == "mse":
        lower = in_range(exponent - 1)
        exponent = _least_error([exponent, lower], divided_by, lambda e: jnp.where(e == exponent, 1.0, 0.5), element)

    finite = amax < exact.INFINITY
    return jnp.where(finite, exponent + E8M0_BIAS, E8M0_NAN).astype(jnp.uint8), divided_by(exponent), finite


def _scale_e4m3(blocks: Magnitude, amax: jax.Array, row_scales: jax.Array, element: Encoding, rule: str) -> _Scaled:
    row_bits = exact.to_bits(row_scales)
    row_scale = Magnitude.of(row_bits)

    def divided_by(byte: jax.Array) -> jax.Array:
        return exact.quotient(blocks, row_scale, elements.decode(byte, E4M3))

    def in_range(byte: jax.Array) -> jax.Array:
        """Clamps a scale byte to be finite and not zero. Zero would lose values that the smallest scale keeps."""
        return jnp.clip(byte, 1, E4M3_NAN - 1)

    byte = in_range(elements.round_magnitude(exact.quotient(Magnitude.of(amax), row_scale, element.largest), E4M3))
    if rule == "mse":
        candidates = [in_range(byte + offset) for offset in E4M3_CANDIDATES]
        byte = _least_error(candidates, divided_by, lambda byte: elements.decode(byte, E4M3), element)

    finite = (amax < exact.INFINITY) & (row_bits > 0) & (row_bits < exact.INFINITY)
    return jnp.where(finite, byte * (amax > 0), E4M3_NAN).astype(jnp.uint8), divided_by(byte), finite


def _scale_float32(blocks: Magnitude, amax: jax.Array, element: Encoding) -> _Scaled:
    scales = jnp.where(amax < exact.INFINITY, _float_scale(amax, element.largest), jnp.nan)
    return scales, exact.quotient(blocks, Magnitude.of(exact.to_bits(scales))), jnp.isfinite(scales)


@jax.numpy_dtype_promotion("standard")
def choose_tensor_scale(amax: jax.Array, element: Encoding, given: jax.Array | str | None) -> jax.Array:
    """Returns `given` if it is an array, or else each row's tensor scale from the `amax` bits, `[..., rows, any]`."""
    if given is not None and not isinstance(given, str):
        return given
    axes = -1 if given == "row" or amax.ndim == 1 else (-2, -1)
    largest_amax = jnp.max(amax, axis=axes, keepdims=True, initial=0, where=amax < exact.INFINITY)[..., 0]
    return jnp.broadcast_to(_float_scale(largest_amax, element.largest * E4M3.largest), amax.shape[:-1])


def _float_scale(amax: jax.Array, largest: float) -> jax.Array:
    """Returns `amax / largest`, raised to be at least a normal number, or one where `amax` is zero."""
    bits = jnp.maximum(exact.divide_by_constant(Magnitude.of(amax), largest), exact.SMALLEST_NORMAL)
    return jnp.where(amax > 0, exact.from_bits(bits), np.float32(1))


def _least_error(
    candidates: Sequence[jax.Array],
    divided_by: Callable[[jax.Array], jax.Array],
    scale_value: Callable[[jax.Array], jax.Array],
    element: Encoding,
) -> jax.Array:
    """Returns each block's first candidate scale that has the least squared error.

    `divided_by` gives the block's magnitudes over a candidate, and `scale_value` that candidate's relative size.
    """

    def error(candidate: jax.Array) -> jax.Array:
        scaled = divided_by(candidate)
        miss = scaled - elements.decode(elements.round_magnitude(scaled, element), element)
        return exact.sum_of_squares(miss, scale_value(candidate))

    stacked = jnp.stack(candidates)
    return jnp.take_along_axis(stacked, jnp.argmin(jax.lax.map(error, stacked), axis=0, keepdims=True), axis=0)[0]
