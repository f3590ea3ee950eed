"""This module rounds rows of weights by GPTQ (Frantar et al., 2022), with a search for each block's scale.

The channels are rounded one after another, and each one's error is passed on to those that follow. With the Hessian
factored as `U D Uᵀ`, where U is upper triangular with ones on its diagonal, channel k aims at its weight plus
`sum(error[j] * U[j, k] for j < k)`, and missing that by r adds `D[k] * r**2` to the squared error of the outputs.
A block is rounded in this way under each candidate for its scale, and keeps the cheapest.

Arrays here are `[K, rows]`, so that a channel is contiguous.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.exponents import power_of_two
from jax_blockscale.array.packed import Packed, pack_codes
from jax_blockscale.formats import E4M3, E4M3_NAN, E8M0_BIAS, Spec
from jax_blockscale.reference import elements, exact, integers
from jax_blockscale.reference.quantize import E4M3_CANDIDATES

_STEP = 32  # the channels that are rounded together, where the scales stay as they are
_RUN = 32  # the channels of a block that pass their errors on one at a time; a matmul passes them to the others


class Factors(NamedTuple):
    """`Factors` holds a Hessian's `U` and `D`, with its channels in the `order` in which they are rounded."""

    order: jax.Array
    upper: jax.Array
    diagonal: jax.Array

    @classmethod
    def of(cls, hessian: jax.Array, step: int) -> "Factors":
        """Puts first the blocks with the largest inputs, and such channels in each, as others can repair those."""
        sizes = jnp.diag(hessian).reshape(-1, step)
        blocks = jnp.argsort(-sizes.sum(axis=1))
        order = (jnp.argsort(-sizes[blocks], axis=1) + step * blocks[:, None]).ravel()
        root = lax.linalg.cholesky(hessian[order[::-1]][:, order[::-1]], symmetrize_input=False)[::-1, ::-1]
        return cls(order, root / jnp.diag(root)[None], jnp.diag(root) ** 2)

    def solve(self, right: jax.Array) -> jax.Array:
        """Returns the inverse of the Hessian times `right`."""
        scaled = self.whiten(right) / self.diagonal[:, None]
        result = lax.linalg.triangular_solve(self.upper, scaled, left_side=True, transpose_a=True, unit_diagonal=True)
        return result[jnp.argsort(self.order)]

    def whiten(self, inputs: jax.Array) -> jax.Array:
        """Returns how much of each channel's miss reaches the output for these inputs, once the others repair it."""
        return lax.linalg.triangular_solve(self.upper, inputs[self.order], left_side=True, unit_diagonal=True)


class _Candidates(NamedTuple):
    """`_Candidates` holds the ways to scale one block. Each array is `[candidates, rows]`."""

    stored: jax.Array  # the scales as `Packed` holds them
    scales: jax.Array
    zero_points: jax.Array | None = None

    def nearest(self, targets: jax.Array, spec: Spec) -> tuple[jax.Array, jax.Array]:
        """Returns the codes that are nearest to `targets`, and their values."""
        if self.zero_points is not None:
            steps = integers.in_range(jnp.round(targets / self.scales), self.zero_points, spec)
            return integers.as_codes(steps + self.zero_points, spec), steps * self.scales
        magnitudes = elements.round_magnitude(jnp.abs(targets) / self.scales, spec.element)
        codes = elements.with_sign(magnitudes, targets < 0, spec.element)
        return codes, elements.decode(codes, spec.element) * self.scales


def step_of(spec: Spec) -> int:
    """Returns how many channels are rounded together. The Hessian's size must be a multiple of that."""
    return _STEP if spec.has_float_scales else spec.block_length(1)


def rounded(weights: jax.Array, factors: Factors, nearest: Packed, spec: Spec) -> Packed:
    """Rounds `[K, rows]` weights, and returns them as packed rows, with the float32 scales of `nearest`.

    Other rows may share those: a tensor scale in NVFP4, and a square block's scale in FP8.
    """
    step, (length, rows) = step_of(spec), weights.shape
    weights = weights[factors.order]

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        def own(x: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, step, axis)

        def best(x: jax.Array) -> jax.Array:
            return jnp.take_along_axis(x, lax.expand_dims(cheapest, range(x.ndim - 1)), axis=-2)[..., 0, :]

        feedback = own(factors.upper, 1)
        targets = own(weights) + feedback.T @ errors  # the errors of this block and of later ones are still zero
        candidates = _candidates(targets, factors.order[start], nearest, spec)
        codes, values, costs = _under_each(
            candidates, own(weights), targets, own(feedback), own(factors.diagonal), spec
        )
        cheapest = jnp.argmin(jnp.nan_to_num(costs, nan=jnp.inf), axis=0)
        errors = lax.dynamic_update_slice_in_dim(errors, own(weights) - best(values), start, 0)
        return errors, jax.tree.map(best, (codes, candidates))

    _, (codes, chosen) = lax.scan(round_block, jnp.zeros_like(weights), jnp.arange(0, length, step))
    codes = codes.reshape(length, rows)[jnp.argsort(factors.order)].T
    data = pack_codes(codes, spec.element.bits)[:, : nearest.data.shape[1]]
    if spec.has_float_scales:
        return nearest._replace(data=data)
    chosen = jax.tree.map(lambda x: x[jnp.argsort(factors.order[::step])].T, chosen)
    zero_points = chosen.zero_points.astype(jnp.uint8) if spec.has_zero_points else None
    return Packed.of(data, chosen.stored, nearest.tensor_scale, zero_points)


def _candidates(targets: jax.Array, channel: jax.Array, nearest: Packed, spec: Spec) -> _Candidates:
    """Returns the scales to try for the block that has `channel`."""
    if spec.has_float_scales:
        scales = nearest.scales[None, :, channel // spec.block if spec.block else 0]
        return _Candidates(scales, scales)
    if spec.is_integer:
        scales, zero_points = (x[..., 0] for x in integers.candidate_scales(exact.to_bits(targets.T), spec, "mse"))
        return _Candidates(scales.astype(spec.scale.value), scales, jnp.broadcast_to(zero_points, scales.shape))
    fitting = jnp.abs(targets).max(axis=0, keepdims=True) / spec.element.largest
    if nearest.tensor_scale is not None:
        offsets, tensor_scale = jnp.array(E4M3_CANDIDATES)[:, None], nearest.tensor_scale[None]
        codes = jnp.clip(elements.round_magnitude(fitting / tensor_scale, E4M3) + offsets, 1, E4M3_NAN - 1)
        return _Candidates(codes.astype(jnp.uint8), elements.decode(codes, E4M3) * tensor_scale)
    # No candidate is subnormal, and under none does a code overflow.
    exponents = jnp.frexp(fitting)[1] - jnp.arange(2)[:, None]
    exponents = jnp.clip(exponents, 1 - E8M0_BIAS, E8M0_BIAS - spec.element.max_exponent)
    return _Candidates((exponents + E8M0_BIAS).astype(jnp.uint8), power_of_two(exponents))


def _under_each(
    candidates: _Candidates, weights: jax.Array, targets: jax.Array, upper: jax.Array, diagonal: jax.Array, spec: Spec
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rounds one block under each candidate. It returns `[channels, candidates, rows]` codes and values, and costs."""

    def round_run(run: slice, targets: jax.Array) -> Any:
        def round_channel(targets: jax.Array, channel: jax.Array) -> tuple[jax.Array, Any]:
            codes, values = candidates.nearest(target := targets[channel], spec)
            passed_on = upper[run, run][channel][:, None, None] * (weights[run][channel][None] - values)[None]
            return targets + passed_on, (codes, values, diagonal[run][channel] * (target - values) ** 2)

        return lax.scan(round_channel, targets, jnp.arange(len(targets)))[1]

    runs, each = [], jnp.broadcast_to(targets[:, None], (len(targets), *candidates.scales.shape))
    for start in range(0, len(targets), _RUN):
        run = slice(start, start + _RUN)
        codes, values, costs = round_run(run, each[:_RUN])
        runs.append((codes, values, costs))
        each = each[_RUN:] + jnp.tensordot(upper[run, run.stop :].T, weights[run, None] - values, 1)
    codes, values, costs = map(jnp.concatenate, zip(*runs, strict=True))
    return codes, values, costs.sum(axis=0)
