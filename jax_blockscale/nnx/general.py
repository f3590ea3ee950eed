"""Defines what Flax's `LinearGeneral` and `Einsum` become in `quantize_model` and `MultiHeadAttention`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.ops.epilogue.api import Epilogue
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.sharding.axes import as_spec, mesh_axes_of_spec


class _Contracting(Layer):
    """A `_Contracting` layer has one kernel of any rank, and runs its contraction as a `matmul`."""

    kernel: Any
    bias: Any
    preferred_element_type: Any

    def _contract(
        self,
        inputs: jax.Array,
        contracted: Sequence[int],
        batch: Sequence[int],
        out_sharding: Any,
        bias_order: Sequence[int] | None = None,
        epilogue: Epilogue | None = None,
    ) -> jax.Array:
        """Multiplies `inputs` by the kernel over the `contracted` axes of `inputs`, and adds the bias.

        `bias_order` has the kernel's axes in the order of the bias, if that is not batch and then free.
        """
        dtype, x, kernel, bias = self._promoted(inputs, self.kernel, self.bias)
        fold = self._folds()["kernel"]
        if bias is not None and bias_order is not None:
            bias = bias.reshape(fold.sizes(bias_order)).transpose([*map(bias_order.index, (*fold.batch, *fold.free))])
        multiply = functools.partial(
            matmul, epilogue=epilogue, out_dtype=self.preferred_element_type or dtype, **self._matmul_options(None)
        )
        matrix = kernel if isinstance(kernel, QuantizedArray) else fold.matrix(kernel)
        return fold.contract(multiply, x, matrix, contracted, batch, bias, out_sharding)


class LinearGeneral(_Contracting, nnx.LinearGeneral):
    """`LinearGeneral` is Flax's layer of that name, on `matmul`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None, *, epilogue: Epilogue | None = None) -> jax.Array:
        """Applies the layer. `epilogue` sees the output features as one axis, and must keep the shape."""
        contracted, batch = (sorted(axis % inputs.ndim for axis in axes) for axes in (self.axis, self.batch_axis))
        return self._contract(inputs, contracted, batch, out_sharding, epilogue=epilogue)

    def _folds(self) -> Mapping[str, Fold]:
        batch = len(self.batch_axis)
        shape = (*self.batch_axis.values(), *self.in_features, *self.out_features)
        return {"kernel": Fold(shape, tuple(range(batch, batch + len(self.in_features))), tuple(range(batch)))}


class Einsum(_Contracting, nnx.Einsum):
    """`Einsum` is Flax's layer of that name, on `matmul`. Its equation must be a matmul with the kernel."""

    def __call__(self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None) -> jax.Array:
        equation, fold = einsum_str or self.einsum_str, self._folds()["kernel"]
        if _fold_of(equation, fold.shape) != fold:
            raise ValueError(f"the kernel was quantized for {self.einsum_str!r}, so it cannot serve {equation!r}")
        left, right, result = _labels(equation, inputs.ndim)
        if alone := [axis for axis, label in enumerate(left) if label not in (*right, *result)]:
            inputs, left = inputs.sum(alone), [label for label in left if label in (*right, *result)]

        contracted, batch = ([left.index(right[axis]) for axis in axes] for axes in (fold.contracted, fold.batch))
        m_labels = [label for label in left if label not in right]
        order = [*(right[axis] for axis in fold.batch), *m_labels, *(right[axis] for axis in fold.free)]
        permutation = [*map(order.index, result)]
        if out_sharding is not None:
            mesh_axes = mesh_axes_of_spec(getattr(out_sharding, "spec", out_sharding), len(result))
            out_sharding = as_spec(mesh_axes[axis] for axis in np.argsort(permutation))
        bias_order = [right.index(label) for label in result if label in right]
        return jnp.transpose(self._contract(inputs, contracted, batch, out_sharding, bias_order), permutation)

    def _folds(self) -> Mapping[str, Fold]:
        return {"kernel": _fold_of(self.einsum_str, tuple(self.kernel_shape))}


def _labels(equation: str, rank: int | None = None) -> list[list[str]]:
    """Returns the axis labels of the input, the kernel and the result.

    Given the input's `rank`, digits stand for the axes of the ellipsis.
    """
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3:
        raise ValueError(f"{equation!r} must have two operands and a result")
    unnamed = [] if rank is None else [str(axis) for axis in range(rank - len(terms[0].replace("...", "")))]
    labels = [
        [*before, *(unnamed if dots else []), *after] for before, dots, after in (t.partition("...") for t in terms)
    ]
    if rank not in (None, len(labels[0])):
        raise ValueError(f"{equation!r} does not suit an input of {rank} axes")
    return labels


def _fold_of(equation: str, shape: tuple[int, ...]) -> Fold:
    left, right, result = _labels(equation)
    contracted = tuple(axis for axis, label in enumerate(right) if label not in result)
    repeats = any(len(set(term)) < len(term) for term in (left, right))
    if repeats or len(right) != len(shape) or not contracted or any(right[axis] not in left for axis in contracted):
        raise ValueError(f"{equation!r} is not a matrix product with a kernel of shape {shape}")
    return Fold(shape, contracted, tuple(axis for axis, label in enumerate(right) if label in left and label in result))
