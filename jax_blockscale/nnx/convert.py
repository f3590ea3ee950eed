"""`quantize_model`."""

import functools
from typing import Any, TypeVar

from flax import nnx

from jax_blockscale import layers
from jax_blockscale.formats import Format, as_format
from jax_blockscale.nnx.general import Einsum, LinearGeneral
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.nnx.linear import Linear

Model = TypeVar("Model", bound=nnx.Module)

_COUNTERPARTS: dict[type, type[Layer]] = {nnx.Linear: Linear, nnx.LinearGeneral: LinearGeneral, nnx.Einsum: Einsum}


def quantize_model(
    model: Model,
    format: Format | str,
    *,
    filter: nnx.filterlib.Filter | None = None,
    input_format: Format | str | None = None,
) -> Model:
    """A copy of `model` whose linear layers are quantized, prepared and frozen.

    It takes Flax's `Linear`, `LinearGeneral` and `Einsum`, their subclasses and this package's layers, also when they
    are stacked for `nnx.scan`. A layer that is quantized already stays as it is.

    Args:
        model: any NNX module. It is not changed, and shares its other arrays with the copy.
        format: a `Format` or its name.
        filter: which layers to take: an NNX filter, such as a function of a layer's path and the layer.
        input_format: quantizes those layers' inputs too, as in `matmul`.

    >>> model = nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), nnx.Linear(32, 2, rngs=nnx.Rngs(1)))
    >>> small = quantize_model(model, "nvfp4", filter=lambda path, layer: layer.out_features > 2)
    >>> [type(layer.kernel).__name__ for layer in small.layers]
    ['QuantizedParam', 'Param']
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, not {type(model).__name__}")
    formats = layers.Formats.checked(as_format(format), input_format, None)
    is_chosen = nnx.filterlib.to_predicate(True if filter is None else filter)
    model = nnx.clone(model)
    for path, module in list(nnx.iter_modules(model)):
        is_plain = module.format is None if isinstance(module, Layer) else isinstance(module, tuple(_COUNTERPARTS))
        if is_plain and is_chosen(path, module):
            try:
                adopt(module, formats)
            except ValueError as error:
                raise ValueError(f"cannot quantize {'/'.join(map(str, path)) or 'model'}: {error}") from error
    return model


def adopt(module: Any, formats: layers.Formats, rngs: nnx.Rngs | None = None) -> None:
    """Makes one of Flax's layers one of ours, in place."""
    epilogue = module.epilogue if isinstance(module, Layer) else None
    object.__setattr__(module, "__class__", _counterpart(module.__class__))
    module._configure(formats, epilogue, rngs)


@functools.cache
def _counterpart(cls: Any) -> type:
    """A subclass keeps its own methods, whose `super()` then reaches ours."""
    if issubclass(cls, Layer):
        return cls
    ours = next(ours for theirs, ours in _COUNTERPARTS.items() if issubclass(cls, theirs))
    return ours if cls in _COUNTERPARTS else type(cls)(cls.__name__, (cls, ours), {"__module__": cls.__module__})
