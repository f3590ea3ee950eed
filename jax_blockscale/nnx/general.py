"""Defines what Flax's `LinearGeneral` and `Einsum` become in `quantize_model` and `MultiHeadAttention`."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jax_blockscale.array.quantized import Operand
from jax_blockscale.array.view import View
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.nnx.variables import QuantizedParam
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.matmul.contraction import NotBlockedAlongK
from jax_blockscale.ops.matmul.dot_general import dot_general
from jax_blockscale.ops.matmul.einsum import einsum
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue


class _Contracting(Layer):
    """A `_Contracting` layer has one kernel of any rank."""

    kernel: Any
    bias: Any
    preferred_element_type: Any

    def _arguments(
        self, inputs: jax.Array, options: dict[str, Any]
    ) -> tuple[jax.Array, Operand, jax.Array | None, dict[str, Any]]:
        """Returns the promoted inputs, the kernel in Flax's shape, the bias, and the options of their contraction."""
        dtype, x, kernel, bias = self._promoted(inputs, self.kernel, self.bias)
        if isinstance(self.kernel, QuantizedParam):
            kernel = self._folds()["kernel"].weight(kernel)
        return x, kernel, bias, {"out_dtype": self.preferred_element_type or dtype, **options}


class LinearGeneral(_Contracting, nnx.LinearGeneral):
    """`LinearGeneral` is Flax's layer of that name, on `dot_general`."""

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        prologue: PrologueFunction | None = None,
        epilogue: Epilogue | None = None,
    ) -> jax.Array:
        """Applies the layer. `epilogue` sees the output features as one axis, and must keep the shape."""
        check_callable(epilogue)
        options = self._matmul_options(None)
        return after_prologue(prologue, inputs, lambda x: self._apply(x, options, out_sharding, epilogue))

    def _apply(
        self, inputs: jax.Array, options: dict[str, Any], out_sharding: Any, epilogue: Epilogue | None
    ) -> jax.Array:
        (x, kernel, bias, options), fold = self._arguments(inputs, options), self._folds()["kernel"]
        contracted, batch = (sorted(axis % x.ndim for axis in axes) for axes in (self.axis, self.batch_axis))
        kept = x.ndim - len(contracted)  # the result's axes before the features
        if bias is not None:
            bias = bias.reshape(*self.batch_axis.values(), *[1] * (kept - len(batch)), *self.out_features)

        def on_merged_features(y: jax.Array) -> jax.Array:
            assert epilogue is not None
            m = [[axis] for axis in range(len(batch), kept)] or [[]]
            view = View.merging(y.shape, [*([axis] for axis in range(len(batch))), *m, range(kept, y.ndim)])
            return view.inverse().apply(epilogue(view.apply(y)))

        options |= {"bias": bias, "epilogue": None if epilogue is None else on_merged_features}
        dimensions = (contracted, fold.contracted), (batch, fold.batch)
        return dot_general(x, kernel, dimensions, out_sharding=out_sharding, **options)

    def _folds(self) -> Mapping[str, Fold]:
        batch = len(self.batch_axis)
        shape = (*self.batch_axis.values(), *self.in_features, *self.out_features)
        return {"kernel": Fold(shape, tuple(range(batch, batch + len(self.in_features))), tuple(range(batch)))}


class Einsum(_Contracting, nnx.Einsum):
    """`Einsum` is Flax's layer of that name, on `einsum`. Its equation must be a matmul with the kernel."""

    def __call__(
        self,
        inputs: jax.Array,
        einsum_str: str | None = None,
        out_sharding: Any = None,
        *,
        prologue: PrologueFunction | None = None,
    ) -> jax.Array:
        equation = (einsum_str or self.einsum_str).replace(" ", "")
        self._einsum_str_check(equation)
        options = self._matmul_options(None)
        return after_prologue(prologue, inputs, lambda x: self._apply(equation, x, options, out_sharding))

    def _apply(self, equation: str, inputs: jax.Array, options: dict[str, Any], out_sharding: Any) -> jax.Array:
        x, kernel, bias, options = self._arguments(inputs, options)
        if bias is not None:
            bias = bias.reshape(self._infer_broadcasted_bias_shape(equation, x, kernel))  # type: ignore[arg-type]
        try:
            return einsum(equation, x, kernel, bias=bias, out_sharding=out_sharding, **options)
        except NotBlockedAlongK:
            message = f"the kernel was quantized for {self.einsum_str!r}, so it cannot serve {equation!r}"
            raise ValueError(message) from None

    def _folds(self) -> Mapping[str, Fold]:
        equation, shape = self.einsum_str, tuple(self.kernel_shape)
        left, right, result = equation.replace(" ", "").replace("...", "").replace("->", ",").split(",")
        contracted = tuple(axis for axis, label in enumerate(right) if label not in result)
        repeats = any(len(set(term)) < len(term) for term in (left, right))
        if repeats or len(right) != len(shape) or not contracted or any(right[axis] not in left for axis in contracted):
            raise ValueError(f"{equation!r} is not a matrix product with a kernel of shape {shape}")
        batch = tuple(axis for axis, label in enumerate(right) if label in left and label in result)
        return {"kernel": Fold(shape, contracted, batch)}
