"""Defines `Layer`, the base of the NNX layers that multiply by weights."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

from jax_blockscale import checks, flax_common
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.variables import QuantizedParam
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable


class Layer(nnx.Module):
    """A `Layer` holds its kernels plain, in Flax's shapes, or else quantized, prepared and folded to `[..., K, N]`."""

    dtype: Any
    precision: Any
    promote_dtype: Any
    input_format: Format | None = None
    epilogue: Epilogue | None = None

    def _folds(self) -> Mapping[str, Fold]:
        """Returns how each kernel folds to `[..., K, N]`, by the name of its attribute."""
        raise NotImplementedError

    def _configure(self, formats: flax_common.Formats, epilogue: Epilogue | None, rngs: nnx.Rngs | None) -> None:
        """Sets the formats, the epilogue and the stream of rounding keys, and freezes the kernels to be quantized."""
        check_callable(epilogue)
        self.format, self.input_format, self.recipe = formats
        self.epilogue = epilogue
        stream = None
        if flax_common.needs_key(formats.recipe):
            assert rngs is not None
            stream = rngs[flax_common.ROUNDING if flax_common.ROUNDING in rngs else "params"].fork()
        self.rounding = nnx.data(stream)
        found = [self._store(name, fold, formats) for name, fold in self._folds().items()]
        self.format = next(filter(None, found), None)
        if self.format is not None and self.promote_dtype is not dtypes.promote_dtype:
            self._check_only_casts()

    def _check_only_casts(self) -> None:
        """Checks a custom `promote_dtype`, which takes the inputs, the kernels and then the biases."""
        count = len(self._folds())
        flax_common.check_only_casts(self._promote, [False, *[True] * count, *[False] * count])

    def _store(self, name: str, fold: Fold, formats: flax_common.Formats) -> Format | None:
        """Freezes a kernel that is quantized or is to be, and returns its format. A plain one gives None."""
        variable = getattr(self, name)
        if not isinstance(variable, QuantizedParam):
            if formats.format is None and not isinstance(variable.get_value(), QuantizedArray):
                return None
            setattr(self, name, variable := QuantizedParam._from_kernel(variable, fold, formats))
        return variable.get_value().format

    def _promoted(self, inputs: jax.Array, *variables: nnx.Variable | None) -> tuple[Any, ...]:
        """Returns the result's dtype, and then the inputs and the variables' values after Flax's dtype promotion."""
        weights: list[Operand | None] = [None if variable is None else variable.get_value() for variable in variables]
        x = checks.array(inputs, "inputs")
        is_frozen = [isinstance(variable, QuantizedParam) for variable in variables]
        return flax_common.promoted(self._promote, x, weights, is_frozen, self.promote_dtype is dtypes.promote_dtype)

    def _promote(self, arrays: tuple[Any, ...], **options: Any) -> Any:
        return self.promote_dtype(arrays, dtype=self.dtype, **options)

    def _matmul_options(self, key: jax.Array | None) -> dict[str, Any]:
        """Returns the options that `matmul` and `moe` share. It draws a rounding key if one is needed and not given."""
        return {
            "input_format": self.input_format,
            "recipe": self.recipe,
            "key": self.rounding() if key is None and self.rounding is not None else key,
            "precision": self.precision,
        }
