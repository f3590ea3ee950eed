"""This module quantizes to the integer formats, in arithmetic that gives the same bits on every platform.

A block's *span* is the scale under which its values just fit the codes. By the rule "rceil", its scale is that span
rounded up to 16 bits, so nothing clips, and no value moves by more than half a scale. The rule "mse" also tries scales
near that one, and negative ones where there are no zero points.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_blockscale.array.exponents import exponent_of, power_of_two
from jax_blockscale.array.packed import Packed, merge_last, pack_codes
from jax_blockscale.formats import Spec
from jax_blockscale.reference import elements, exact
from jax_blockscale.reference.exact import Magnitude

# The rule "mse" tries the scales that put a block's extremes about this many codes beyond the last one. More would
# lower a block's squared error, but raise a language model's perplexity, which depends most on its largest weights.
_OVERSHOOTS = (0, -0.4, -0.2, 0.2, 0.4, 0.6)
# A smaller bfloat16 scale would lose bits in the GPU's decoders, and in the CPU's arithmetic, which flushes subnormals.
_SMALLEST_SCALE = 2.0**-112


def quantize(bits: jax.Array, spec: Spec, rule: str, noise: jax.Array | None) -> Packed:
    """Quantizes blocks, `[..., rows, blocks, block]`, which are given as their float32 bits."""
    finite = (bits & exact.MAGNITUDE).max(axis=-1, keepdims=True) < exact.INFINITY
    bits = jnp.where(finite, bits, 0)
    candidates, zero_points = candidate_scales(bits, spec, rule)
    scales = _least_error(bits, candidates, zero_points, spec) if rule == "mse" else candidates[0]
    codes = in_range(_rounded(_quotient(bits, scales), noise), zero_points, spec) + zero_points
    return Packed.of(
        pack_codes(merge_last(as_codes(codes, spec)), spec.element.bits),
        jnp.where(finite, scales, np.float32(np.nan))[..., 0].astype(spec.scale.value),
        zero_points=zero_points[..., 0].astype(jnp.uint8) if spec.has_zero_points else None,
    )


def as_codes(whole_numbers: jax.Array, spec: Spec) -> jax.Array:
    """Returns the uint8 codes of whole numbers that are in the elements' range."""
    return (whole_numbers.astype(jnp.int32) & (1 << spec.element.bits) - 1).astype(jnp.uint8)


def candidate_scales(bits: jax.Array, spec: Spec, rule: str) -> tuple[jax.Array, jax.Array]:
    """Returns the scales that `rule` chooses from, along a new first axis, and the zero point that goes with them.

    `bits` are finite blocks. The results are float32, with a last axis of size one. The first scale is positive
    and clips nothing.
    """
    lowest, highest = spec.element.values.min().item(), spec.element.largest
    # A subnormal counts as zero, as it would on a CPU.
    magnitudes = jnp.where((bits & exact.MAGNITUDE) < 2 * exact.SMALLEST_NORMAL, 0, bits & exact.MAGNITUDE)
    below, above = (
        exact.from_bits(jnp.max(magnitudes, axis=-1, keepdims=True, initial=0, where=side))
        for side in (bits < 0, bits >= 0)
    )
    if spec.has_zero_points:
        below, above = (jnp.minimum(side, np.finfo(np.float32).max / 2) for side in (below, above))  # for a finite sum
        span = searched = (below + above) * (1 / highest)
    else:
        span = jnp.maximum(below * (1 / -lowest), above * (1 / highest))
        # The codes reach one further below zero than above. A negative scale gives that reach to the positive values.
        mirrored = jnp.maximum(above * (1 / -lowest), below * (1 / highest))
        searched = jnp.where(mirrored < span, -mirrored, span)

    # XLA may merge scalar factors, which would round otherwise, but it leaves an array of them alone.
    half_range, overshoots = (highest - lowest) / 2, np.array(_OVERSHOOTS if rule == "mse" else ())
    factors = np.expand_dims(np.float32(half_range / (half_range + overshoots)), tuple(range(1, span.ndim + 1)))
    spans = jnp.concatenate([span[None], searched[None] * factors])
    scales = jnp.where(jnp.maximum(below, above) > 0, jnp.copysign(_rounded_up(jnp.abs(spans), spec), spans), 1)
    if not spec.has_zero_points:
        return scales, jnp.zeros_like(span)
    # A scale falls short of its span only at the end of its dtype's range. Both signs then clip alike.
    return scales, jnp.round(_quotient(exact.to_bits(below), jnp.maximum(scales[0], span)))


def _rounded_up(spans: jax.Array, spec: Spec) -> jax.Array:
    """Returns the least scales that are at least `spans`, short of those under which a code would overflow."""
    info = ml_dtypes.finfo(spec.scale.value)
    least, most = max(float(info.smallest_subnormal), _SMALLEST_SCALE), float(info.max) / 2 ** (spec.element.bits - 1)
    # Computing a span may have raised it by its last bits, which must not push an exact scale to the next.
    spans = exact.from_bits(exact.to_bits(jnp.clip(spans, least, most / (1 + spec.has_zero_points))) & ~3)
    last_bit = jnp.maximum(exponent_of(spans), info.minexp) - info.nmant
    return jnp.ceil(spans * power_of_two(-last_bit)) * power_of_two(last_bit)


def _quotient(bits: jax.Array, scales: jax.Array) -> jax.Array:
    magnitudes = exact.quotient(Magnitude.of(bits), Magnitude.of(exact.to_bits(scales)))
    return jnp.where((bits < 0) != (scales < 0), -magnitudes, magnitudes)


def _rounded(scaled: jax.Array, noise: jax.Array | None) -> jax.Array:
    return jnp.copysign(elements.round_to_whole(jnp.abs(scaled), noise), scaled)


def in_range(steps: jax.Array, zero_points: jax.Array, spec: Spec) -> jax.Array:
    """Clamps whole numbers of scales to those that a code can stand for."""
    return jnp.clip(steps, spec.element.values.min() - zero_points, spec.element.largest - zero_points)


def _least_error(bits: jax.Array, candidates: jax.Array, zero_points: jax.Array, spec: Spec) -> jax.Array:
    """Returns each block's first candidate scale that has the least squared error."""
    first = candidates[0]
    by_first = _quotient(bits, first)

    def error(candidate: jax.Array) -> jax.Array:
        # One exact division of each value serves all candidates. Clearing the last bit prevents an FMA.
        scaled = exact.from_bits(exact.to_bits(by_first * _quotient(exact.to_bits(first), candidate)) & ~1)
        miss = scaled - in_range(jnp.round(scaled), zero_points, spec)
        return exact.sum_of_squares(miss, _quotient(exact.to_bits(candidate), first))

    return jnp.take_along_axis(candidates, jnp.argmin(jax.lax.map(error, candidates), axis=0, keepdims=True), axis=0)[0]
