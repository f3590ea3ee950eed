"""The base of the layers that multiply by weights."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding

from jax_blockscale import checks, layers
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.nnx.variables import QuantizedParam
from jax_blockscale.ops import arguments
from jax_blockscale.ops.call import Operand
from jax_blockscale.ops.contraction import Fold
from jax_blockscale.ops.epilogue import Epilogue, check_callable


class Layer(nnx.Module):
    """It holds its kernels plain, in Flax's shapes, or else quantized, prepared and folded to `[..., K, N]`."""

    dtype: Any
    precision: Any
    promote_dtype: Any

    def _folds(self) -> Mapping[str, Fold]:
        """By the names of its kernels."""
        raise NotImplementedError

    def _configure(self, formats: layers.Formats, epilogue: Epilogue | None, rngs: nnx.Rngs | None) -> None:
        check_callable(epilogue)
        self.format, self.input_format, self.recipe = formats
        self.epilogue = epilogue
        stream = None
        if layers.needs_key(formats.recipe):
            assert rngs is not None
            stream = rngs[layers.ROUNDING if layers.ROUNDING in rngs else "params"].fork()
        self.rounding = nnx.data(stream)
        found = [self._store(name, fold) for name, fold in self._folds().items()]
        self.format = next(filter(None, found), None)

    def _store(self, name: str, fold: Fold) -> Format | None:
        """Gives the kernel's format."""
        variable = getattr(self, name)
        kernel = variable.get_value()
        if not isinstance(kernel, QuantizedArray):
            if self.format is None:
                return None
            if kernel.shape[-len(fold.shape) :] != fold.shape:
                raise ValueError(f"{name} has shape {kernel.shape}; only axes before its {fold.shape} can be stacked")
            kernel = fold.matrix(kernel)
        kernel = layers.stored(kernel, self.format, self.input_format)
        assert isinstance(kernel, QuantizedArray)
        setattr(self, name, QuantizedParam(kernel, **_folded_metadata(variable.get_metadata(), fold)))
        return kernel.format

    def _promoted(self, inputs: jax.Array, *variables: nnx.Variable | None) -> tuple[Any, ...]:
        weights: list[Operand | None] = [None if variable is None else variable.get_value() for variable in variables]
        x = checks.array(inputs, "inputs")
        return layers.promoted(lambda arrays: self.promote_dtype(arrays, dtype=self.dtype), x, *weights)

    def _product_options(self, key: jax.Array | None) -> dict[str, Any]:
        """Those that `matmul` and `moe` share."""
        return {
            "input_format": self.input_format,
            "recipe": self.recipe,
            "key": self.rounding() if key is None and self.rounding is not None else key,
            "precision": arguments.one_precision(self.precision),
        }


def _folded_metadata(metadata: dict[str, Any], fold: Fold) -> dict[str, Any]:
    if isinstance(names := metadata.get("out_sharding"), NamedSharding):
        metadata, names = metadata | {"mesh": names.mesh}, names.spec
    return metadata | {"out_sharding": fold.names(tuple(names))} if names else metadata
