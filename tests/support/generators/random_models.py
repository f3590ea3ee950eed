"""Draws small models that move a weight about, multiply by it inside some control flow, and go on element-wise."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIZES = (1, 2, 3, 4, 16, 32, 48, 64)
_MAX_ELEMENTS = 1 << 16


class RandomModel:
    """A `RandomModel` is called as `model(w, x)`, on arrays of `w_shape` and `x_shape`. `steps` describes it."""

    def __init__(self, rng):
        self._rng, self.steps = rng, []
        shape = self._shape(rng.integers(2, 5))
        self.w_shape, self._moves = shape, []
        for _ in range(rng.integers(4)):
            self._moves.append(move := self._move(shape))
            shape = jax.eval_shape(move, jax.ShapeDtypeStruct(shape, jnp.float32)).shape
        self._product, self.x_shape = self._contraction(shape)
        self._after = [self._pick(_AFTER) for _ in range(rng.integers(4))]
        self._outer, self._inner = self._pick(_CALLS), self._pick(_CALLS)

    def __call__(self, w, x):
        def multiply(w, x):
            return functools.reduce(lambda y, step: step(y), self._after, self._product(w, x))

        def moved(w, x):
            return self._inner(multiply)(functools.reduce(lambda w, move: move(w), self._moves, w), x)

        return self._outer(moved)(w, x)

    def _pick(self, table):
        self.steps.append(name := self._rng.choice(list(table)))
        return table[name]

    def _shape(self, rank):
        while math.prod(shape := tuple(self._rng.choice(_SIZES, rank).tolist())) > _MAX_ELEMENTS:
            pass
        return shape

    def _move(self, shape):
        rng, axis = self._rng, int(self._rng.integers(len(shape)))
        size, order = shape[axis], rng.permutation(len(shape))
        factor = int(rng.choice([each for each in range(1, size + 1) if size % each == 0]))
        start, position = factor * int(rng.integers(size // factor)), np.int32(rng.integers(size))
        moves = {
            f"transpose {order}": lambda w: w.transpose(order),
            f"split {axis} by {factor}": lambda w: w.reshape(*shape[:axis], factor, -1, *shape[axis + 1 :]),
            f"slice {axis} at {start} by {factor}": lambda w: lax.slice_in_dim(w, start, start + factor, axis=axis),
        }
        if len(shape) > 2:
            moves |= {
                f"merge at {axis}": lambda w: lax.collapse(w, min(axis, len(shape) - 2), min(axis + 2, len(shape))),
                f"index {axis}": lambda w: lax.index_in_dim(w, int(position), axis, keepdims=False),
                f"traced index {axis}": lambda w: lax.dynamic_index_in_dim(w, jnp.abs(position), axis, keepdims=False),
                f"take {axis}": lambda w: jnp.take(w, jnp.stack([position, 0 * position]), axis=axis),
            }
        return self._pick(moves)

    def _contraction(self, shape):
        rng = self._rng
        labels = "".join(rng.permutation(list("abcdefgh"[: len(shape)])))
        k, n, *others = labels
        roles = dict(zip(others, rng.choice(["k", "n", "n", "batch"], len(others)), strict=True)) | {k: "k", n: "n"}
        own = "tu"[: rng.integers(3)]
        x, result = ("".join(rng.permutation([*own, *(a for a in labels if roles[a] != left)])) for left in "nk")
        w, is_left = "".join(sorted(labels)), rng.random() < 0.3
        self.steps.append(f"{x},{w}->{result} of {self.w_shape} as {shape}" + " on the left" * is_left)

        def product(weight, activations):
            if is_left:
                return jnp.einsum(f"{w},{x}->{result}", weight, activations)
            return jnp.einsum(f"{x},{w}->{result}", activations, weight)

        sizes = dict(zip(w, shape, strict=True)) | {"t": 3, "u": 2}
        return product, tuple(sizes[label] for label in x)


def _ramp(y, axes):
    shape = [size if axis in axes else 1 for axis, size in enumerate(y.shape, -y.ndim)]
    return jnp.cos(jnp.arange(math.prod(shape), dtype=y.dtype)).reshape(shape)


def _with_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


def _with_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *args: jax.vjp(function, *args), lambda pullback, dy: pullback(dy))
    return wrapped


_AFTER = {
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "bias": lambda y: y + _ramp(y, [-1]),
    "gain": lambda y: y * _ramp(y, [-y.ndim]),
    "residual": lambda y: _ramp(y, range(-y.ndim, 0)) - y,
    "transpose": jnp.transpose,
    "flatten": jnp.ravel,
    "centre": lambda y: y - y.mean(keepdims=True) / 2,
    "twice": lambda y: jnp.stack([y, jnp.sin(y)]),
}
_CALLS = {
    "direct": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "custom_jvp": _with_jvp,
    "custom_vjp": _with_vjp,
    "cond": lambda f: lambda w, x: lax.cond(x.sum() != 0, f, lambda w, x: 2 * f(w, x), w, x),
    "map over x": lambda f: lambda w, x: lax.map(functools.partial(f, w), jnp.stack([x, -x])),
    "map over w": lambda f: lambda w, x: lax.map(lambda w: f(w, x), w[None])[0],
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x])),
}
