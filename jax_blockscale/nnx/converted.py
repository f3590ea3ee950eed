"""Defines `ConvertedParam`, the variable that takes a kernel's place in `quantize_model`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from flax import nnx

from jax_blockscale import flax_common
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.variables import QuantizedParam
from jax_blockscale.ops.quantize.api import dequantize


def _on_values(name: str) -> Callable[..., Any]:
    """Returns a method that calls the method `name` of the dequantized values."""
    return lambda self, *arguments: getattr(self.__jax_array__(), name)(*arguments)


class ConvertedParam(QuantizedParam):
    """A `ConvertedParam` is a quantized kernel in a model whose own code may still read it as Flax's array.

    Such a read gives the dequantized values in Flax's shape. `get_value` gives the folded `QuantizedArray`, or
    the folded values after `dequantize` of the model's state.
    """

    @classmethod
    def _from_kernel(
        cls,
        variable: nnx.Variable,
        fold: Fold,
        formats: flax_common.Formats,
        scale_rule: str | None = None,
        /,
        **metadata: Any,
    ) -> Self:
        return super()._from_kernel(variable, fold, formats, scale_rule, fold=dataclasses.astuple(fold), **metadata)

    @property
    def shape(self) -> tuple[int, ...]:
        fold = Fold(*self.fold)
        return (*self.get_value().shape[: -2 - len(fold.batch)], *fold.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __jax_array__(self) -> jax.Array:
        kernel = Fold(*self.fold).weight(self.get_value())
        return dequantize(kernel) if isinstance(kernel, QuantizedArray) else kernel

    def _set_values(self, kernel: Operand) -> None:
        """Takes a plain kernel in Flax's shape, or a quantized one as `get_value` gives it."""
        self.set_value(kernel if isinstance(kernel, QuantizedArray) else Fold(*self.fold).matrix(kernel))

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        """Folds a plain model's kernel, which would otherwise be read transposed if it is square."""
        if isinstance(variable_state, QuantizedParam):
            super().update_from_state(variable_state)
        else:
            self._set_values(variable_state.get_value())

    value = property(__jax_array__, _set_values)
    T = property(lambda self: self[...].T)
    mT = property(lambda self: self[...].mT)


# Flax's variables would forward these methods to `get_value()`, which is the folded array.
for _name in (
    *("astype", "reshape", "swapaxes", "transpose", "__getitem__", "__iter__", "__neg__", "__pow__"),
    *(f"__{side}{operator}__" for operator in ("add", "sub", "mul", "truediv", "matmul") for side in ("", "r")),
):
    setattr(ConvertedParam, _name, _on_values(_name))
