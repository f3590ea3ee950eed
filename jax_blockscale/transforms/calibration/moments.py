"""This module has `Moments`, which sums what rounding needs to know of a layer's inputs, and rounds the layer by it.

With the original's weights W and inputs X, and the inputs Y that the quantized model gives, the new weights Q should
make `Y Q - X W` small. That is `Y (Q - W) - drift`, where the drift `(X - Y) W` is what the earlier layers' errors do
to this layer's result. Least squares moves W so as to cancel the drift, and GPTQ rounds what it gives.

Weights here are `[K, rows]`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.transforms.calibration import gptq
from jax_blockscale.transforms.calibration.rows import values_of

# On a GPU, XLA would otherwise choose among kernels by timing them, and sum with atomics.
REPEATABLE = {"xla_gpu_deterministic_ops": True}

_FEWEST_TOKENS = 32  # with fewer, too few could be held out to tell a gain from chance
_CHUNKS = 256, 2048  # tokens are padded to one of these sizes, so that experts compile only two programs
_HELD_OUT = 256
_DAMPINGS = 0.1, 0.4, 1.6, 6.4  # less fits the calibration text better, and other subjects worse
# Language models give a few tokens, such as the first, activations that are hundreds of times as large as the rest. No
# token counts for more than this many typical ones.
_MOST_WEIGHT = 4


class _Sums(NamedTuple):
    hessian: jax.Array  # Yᵀ Y
    cross: jax.Array  # Yᵀ drift
    drift: jax.Array  # the squared drift of each row


class Rounded(NamedTuple):
    """`Rounded` holds a layer's new rows, and the sums of squares of its error and of the original's result."""

    packed: Packed
    before: jax.Array
    after: jax.Array
    result: jax.Array


class Moments:
    """`Moments` gathers the inputs of some `[rows, K]` original weights."""

    def __init__(self, original: jax.Array, format: Format) -> None:
        spec, (rows, self._length) = SPECS[format], original.shape
        size = -(-spec.capacity(self._length) // gptq.step_of(spec)) * gptq.step_of(spec)
        self._format, self._weights = format, pad_to(original.astype(jnp.float32), size).T
        self._sums = _Sums(*(jnp.zeros(shape, jnp.float32) for shape in ((size, size), (size, rows), rows)))
        self._held_out = np.zeros((2, 0, self._length), np.float32)
        self.unit = 0.0  # inputs are divided by their typical norm, so that no square overflows
        self.tokens = 0

    def add(self, quantized: np.ndarray, original: np.ndarray) -> None:
        """Adds `[tokens, K]` inputs. A token that is all zeros is padding."""
        chunks = [_chunks(quantized), _chunks(original)]
        norms = np.array([np.concatenate([*map(_norms, each)])[: len(quantized)] for each in chunks])
        if not np.isfinite(norms).all():
            raise ValueError("its inputs hold NaN or infinity")
        if not len(real := np.flatnonzero(norms[0])):
            return
        typical = float(np.median(norms[0, real]))
        self.unit, most = self.unit or typical, _MOST_WEIGHT**0.5 * typical
        scales = np.where(norms[0], most / np.maximum(norms.max(axis=0), most) / self.unit, 0).astype(np.float32)
        for chunk in zip(*chunks, _chunks(scales[:, None]), strict=True):
            self._sums = _added(self._sums, self._weights, *chunk)

        count = min(-(-len(real) // 4), _HELD_OUT - self._held_out.shape[1])
        held = np.random.default_rng(0).choice(real, count, replace=False)
        scaled = [x[held].astype(np.float32) * scales[held, None] for x in (quantized, original)]
        self._held_out, self.tokens = np.concatenate([self._held_out, scaled], axis=1), self.tokens + len(real)

    def rounded(self, nearest: Packed) -> Rounded:
        """Rounds the weights. A row stays as it is in `nearest` unless that has the larger error."""
        spare = _HELD_OUT - self._held_out.shape[1], len(self._weights) - self._length
        held_out = np.pad(self._held_out, [(0, 0), *((0, each) for each in spare)])
        is_enough = self.tokens >= _FEWEST_TOKENS
        rounded: Rounded = _rounded(self._sums, self._weights, held_out, nearest, is_enough, self._format, self._length)
        return rounded


def _chunks(x: np.ndarray) -> list[jax.Array]:
    size = _CHUNKS[len(x) > 4 * _CHUNKS[0]]
    whole = [x[start : start + size] for start in range(0, len(x), size)]
    whole[-1] = np.concatenate([whole[-1], np.zeros((-len(x) % size, x.shape[1]), x.dtype)])
    return [*map(jnp.asarray, whole)]


@functools.partial(jax.jit, compiler_options=REPEATABLE)
def _norms(x: jax.Array) -> jax.Array:
    largest = jnp.abs(x := x.astype(jnp.float32)).max(axis=1, keepdims=True)
    norms: jax.Array = largest[:, 0] * jnp.linalg.norm(x / jnp.where(largest > 0, largest, 1), axis=1)
    return norms


@functools.partial(jax.jit, donate_argnames="sums", compiler_options=REPEATABLE)
@jax.default_matmul_precision("highest")
def _added(sums: _Sums, weights: jax.Array, quantized: jax.Array, original: jax.Array, scales: jax.Array) -> _Sums:
    y, x = (pad_to(each.astype(jnp.float32) * scales, len(weights)) for each in (quantized, original))
    drift = (x - y) @ weights
    return _Sums(sums.hessian + y.T @ y, sums.cross + y.T @ drift, sums.drift + (drift**2).sum(axis=0))


@functools.partial(jax.jit, static_argnames=("format", "length"), compiler_options=REPEATABLE)
@jax.default_matmul_precision("highest")
def _rounded(
    sums: _Sums, weights: jax.Array, held_out: jax.Array, nearest: Packed, is_enough: bool, format: Format, length: int
) -> Rounded:
    def squares(change: jax.Array) -> jax.Array:
        """Returns each row's sum of the squares of `Y change - drift`."""
        return (change * (sums.hessian @ change - 2 * sums.cross)).sum(axis=0) + sums.drift

    def errors(packed: Packed) -> jax.Array:
        return squares(pad_to(values_of(packed, format, length), len(weights)).T - weights)

    spec = SPECS[format].with_scales(nearest.scales.dtype)
    new = gptq.rounded(*_fitted(sums, weights, *held_out, step=gptq.step_of(spec)), nearest, spec)
    before, after = errors(nearest), errors(new)
    is_better = is_enough & (after < before)  # and not NaN
    packed = jax.tree.map(functools.partial(jax.vmap(jnp.where), is_better), new, nearest)
    totals = before.sum(), jnp.where(is_better, after, before).sum(), squares(-weights).sum()
    return Rounded(packed, *totals)


def _fitted(
    sums: _Sums, weights: jax.Array, y: jax.Array, x: jax.Array, *, step: int
) -> tuple[jax.Array, gptq.Factors]:
    """Returns the weights to aim at, and the damped Hessian.

    With few tokens, both could fit those and harm all others. So the tokens `y` and `x` are left out of a trial, and
    choose the damping, and how much of the drift to cancel.
    """

    def damped(hessian: jax.Array, damping: jax.Array) -> gptq.Factors:
        power = jnp.diag(hessian)
        typical = jnp.nanmedian(jnp.where(power > 0, power, jnp.nan))  # this keeps a dead input's weights in place
        return gptq.Factors.of(hessian + jnp.diag(damping * (power + typical)), step)

    drift, dampings = (x - y) @ weights, jnp.array(_DAMPINGS, jnp.float32)
    hessian, cross = sums.hessian - y.T @ y, sums.cross - y.T @ drift
    costs = lax.map(lambda damping: (damped(hessian, damping).whiten(y.T) ** 2).sum(), dampings)
    damping = dampings[jnp.argmin(jnp.nan_to_num(costs, nan=jnp.inf))]
    predicted = damped(hessian, damping).solve(y.T).T @ cross
    share = jnp.clip(jnp.nan_to_num(jnp.vdot(predicted, drift) / jnp.vdot(predicted, predicted)), 0, 1)
    factors = damped(sums.hessian, damping)
    return weights + share * factors.solve(sums.cross), factors
