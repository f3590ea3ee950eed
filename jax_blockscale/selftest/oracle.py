"""Computes expected results in NumPy float64, with the error bounds that the documentation promises."""

from typing import Any, NamedTuple

import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray


class Expected(NamedTuple):
    """An `Expected` holds the exact values, and a bound on each element's absolute error."""

    values: np.ndarray
    bound: np.ndarray | float = 0.0

    def fraction_of_bound(self, result: Any) -> float:
        """Returns the worst element's error as a fraction of its bound, and raises if any element exceeds its bound."""
        got = values(result)
        if got.shape != self.values.shape:
            raise AssertionError(f"the shape is {got.shape} and not {self.values.shape}")
        error = np.abs(got - self.values)
        if (is_wrong := ~(error <= self.bound)).any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            raise AssertionError(
                f"{is_wrong.sum()} of {got.size} wrong; at {at}, {got[at]:.7g} for {self.values[at]:.7g}"
            )
        return float(np.divide(error, self.bound, out=np.zeros_like(error), where=error > 0).max())


def values(array: Any) -> np.ndarray:
    """Returns an array's values in float64. A quantized array is decoded from its bytes, with no kernel."""
    if not isinstance(array, QuantizedArray):
        return np.asarray(array).astype(np.float64)
    spec, length, packed = storage.spec(array), array.shape[array.axis], array.to_packed()
    bits = np.unpackbits(np.asarray(packed.data), axis=-1, bitorder="little")
    codes = np.packbits(bits.reshape(*bits.shape[:-1], -1, spec.element.bits), axis=-1, bitorder="little")[
        ..., :length, 0
    ]
    scales = np.asarray(packed.scales).view(spec.scale.value).astype(np.float64)
    scales = scales.repeat(spec.block_rows, -2)[..., : codes.shape[-2], :].repeat(spec.block_length(length), -1)
    elements = spec.element.values[codes]
    if packed.zero_points is not None:
        elements -= np.asarray(packed.zero_points).repeat(spec.block_length(length), -1)[..., :length]
    decoded = elements * scales[..., :length]
    if packed.tensor_scale is not None:
        decoded *= np.asarray(packed.tensor_scale)[..., None]
    return decoded if array.axis == -1 else decoded.swapaxes(-1, -2)


def matmul(x: Any, w: Any) -> Expected:
    """Returns `x @ w`, with the bound for bfloat16 or quantized activations and a float32 result."""
    tolerance = 2.0**-7 if isinstance(x, QuantizedArray) else max(2.0**-14, x.shape[-1] * 2.0**-26)
    if isinstance(w, QuantizedArray) and storage.spec(w).is_integer:  # a kernel may round it to bfloat16
        tolerance += 2.0**-8
    x, w = values(x), values(w)
    return Expected(x @ w, tolerance * (np.abs(x) @ np.abs(w)))


def causal_attention(query: Any, key: Any, value: Any, tolerance: float) -> Expected:
    """Returns causal attention for queries that are the last tokens.

    `tolerance` is a fraction of the attention-weighted mean of the values' magnitudes.
    """
    q, k, v = (values(x).repeat(query.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (query, key, value))
    queries, keys = q.shape[2], k.shape[2]
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])) * np.tri(queries, keys, keys - queries)
    weights /= weights.sum(-1, keepdims=True)
    return Expected((weights @ v).swapaxes(1, 2), tolerance * (weights @ np.abs(v)).swapaxes(1, 2))
