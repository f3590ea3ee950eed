"""Makes seeded random epilogues, each with a bound on how far two right answers may differ."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.generators.epilogue_cases import eighths

# These functions have a slope of at most two, so they at most double an error.
SMOOTH = [jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jax.nn.mish, jax.nn.hard_silu, jax.nn.sigmoid]
SMOOTH += [jnp.tanh, jnp.sin, jnp.arctan, jax.lax.erf, jnp.abs, jnp.negative, jax.nn.soft_sign]
# These functions may jump, so they take only values without an error.
EXACT = [jnp.floor, jnp.round, jnp.sign, jax.nn.relu, lambda a: a % 1.5, lambda a: jnp.clip(a, -1, 2)]
EXACT += [
    lambda a, t=t: jnp.nan_to_num(a, posinf=3, neginf=-3).astype(t).astype(jnp.float32)
    for t in (jnp.bfloat16, jnp.int16)
]
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8]


class Bounded(NamedTuple):
    """A `Bounded` is an intermediate value of an epilogue, with a bound on its error."""

    value: jax.Array
    error: jax.Array | None = None  # None where every back end gives the same bits


def _error(term):
    return 0.0 if term.error is None else term.error


def _inexact(value, carried, own=2.0**-22):
    """Returns `value` with the error that its inputs `carried`, plus the operation's `own` relative error."""
    return Bounded(value, jnp.nan_to_num(carried, nan=0.0) + own * jnp.maximum(1, jnp.abs(value)))


def _prime_factors(size):
    """Returns the prime factors of `size`, with the twos last."""
    prime = next((prime for prime in range(2, size + 1) if size % prime == 0), None)
    return [] if prime is None else [*_prime_factors(size // prime), prime]


class Digit(NamedTuple):
    """A `Digit` is one prime factor of an axis of the matmul's result. Moves regroup and reorder whole digits."""

    axis: int  # counted from the end
    place: int  # 0 for the axis's minor digit
    size: int


class RandomEpilogue:
    """A `RandomEpilogue` is an epilogue for a matmul whose result has `shape`, which is drawn if not given.

    Every call draws the same operations and operands again.
    """

    def __init__(self, seed, shape=None):
        self.seed, rng = seed, np.random.default_rng(seed)
        m, n = rng.choice([1, 3, 16, 70, 130]), rng.choice([2, 18, 64, 136, 256])
        self.shape = shape or (*rng.choice([1, 2, 3], rng.integers(3)).tolist(), int(m), int(n))

    def __call__(self, y):
        return tuple(term.value for term in self.bounded(y))

    def bounded(self, y):
        """Returns the epilogue's results, each as a `Bounded`."""
        self.rng = np.random.default_rng(self.seed)
        self.digits = [  # those of each axis of the latest term
            [Digit(axis, place, size) for place, size in enumerate(_prime_factors(y.shape[axis])[::-1])][::-1]
            for axis in range(-y.ndim, 0)
        ]
        terms = [(self.digits, Bounded(y))]
        for _ in range(self.rng.integers(3, 12)):
            last, peers = terms[-1][1], [term for digits, term in terms if digits == self.digits]
            term = self._move(last) if self.rng.random() < 0.25 else self._step(last, peers)
            terms.append((self.digits, term))
        results = [terms[-1][1], *(self._choose(terms)[1] for _ in range(self.rng.integers(2)))]
        return [jax.tree.map(jnp.matrix_transpose, term) if self.rng.random() < 0.2 else term for term in results]

    def _move(self, a):
        """Transposes `a`, or reshapes it to between two and five axes."""
        if self.rng.random() < 0.4:
            order = self.rng.permutation(a.value.ndim).tolist()
            self.digits = [self.digits[axis] for axis in order]
            return jax.tree.map(lambda x: x.transpose(order), a)
        flat = [*itertools.chain(*self.digits)]
        cuts = sorted(self.rng.integers(len(flat) + 1, size=self.rng.integers(1, 5)))
        self.digits = [flat[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(flat)])]
        return jax.tree.map(lambda x: x.reshape([math.prod(digit.size for digit in axis) for axis in self.digits]), a)

    def _choose(self, options):
        return options[self.rng.integers(len(options))]

    def _step(self, a, peers):
        kind = self._choose(["smooth", "exact", "add", "add", "multiply", "multiply", "where", "pair"])
        b = self._choose(peers) if self.rng.random() < 0.3 else Bounded(self._operand(a.value.shape))
        if kind == "exact" and a.error is None:
            return Bounded(self._choose(EXACT)(a.value))
        if kind == "add":
            total = self._choose([jnp.add, jnp.subtract, jnp.maximum, jnp.minimum])(a.value, b.value)
            return _inexact(total, _error(a) + _error(b) + 2.0**-22 * (jnp.abs(a.value) + jnp.abs(b.value)))
        if kind == "multiply":
            return _inexact(a.value * b.value, _error(a) * jnp.abs(b.value) + _error(b) * jnp.abs(a.value))
        if kind == "where":
            exact_peers = [term for term in peers if term.error is None]
            tested = self._choose(exact_peers or [Bounded(self._iota(a.value.shape))])
            compare = self._choose([jnp.less, jnp.greater_equal, jnp.not_equal])
            mask = compare(tested.value, self._operand(a.value.shape))
            error = None if a.error is None and b.error is None else jnp.where(mask, _error(a), _error(b))
            return Bounded(jnp.where(mask, a.value, b.value), error)
        if kind == "pair" and self.digits[-1][-1:] == [Digit(axis=-1, place=0, size=2)]:
            self.digits = [*self.digits[:-1], self.digits[-1][:-1]]
            even, odd = (jax.tree.map(lambda x, i=i: x[..., i::2], a) for i in range(2))
            gate_error = 2 * _error(even) + 1e-5 * jnp.abs(even.value)
            carried = gate_error * jnp.abs(odd.value) + _error(odd) * jnp.abs(even.value)
            return _inexact(self._choose([jbs.swiglu, jbs.geglu])(a.value), carried)
        return _inexact(self._choose(SMOOTH)(a.value), 2 * _error(a), own=1e-5)

    def _iota(self, shape):
        return jax.lax.broadcasted_iota(jnp.float32, shape, self.rng.integers(len(shape))) / 16

    def _operand(self, shape):
        kind = self._choose(["constant", "iota", "array", "array", "full", "special"])
        if kind == "constant":
            return self.rng.integers(-16, 17).item() / 8
        if kind == "iota":
            return self._iota(shape)
        if kind == "special":
            return self.rng.choice([np.nan, np.inf, -np.inf, 1.0], shape, p=[0.02, 0.02, 0.02, 0.94]).astype(np.float32)
        sizes = [size if kind == "full" or self.rng.random() < 0.5 else 1 for size in shape]
        with jax.ensure_compile_time_eval():
            array = eighths(self.rng, *sizes, dtype=self._choose(DTYPES))
        return array.astype(jnp.float32)
