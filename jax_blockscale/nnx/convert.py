"""Implements `quantize_model`, which turns Flax's layers in a copy of a model into this package's."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts
from jax import lax

from jax_blockscale import checks, flax_common
from jax_blockscale.array import trees
from jax_blockscale.formats import SPECS, Format, as_format
from jax_blockscale.nnx import norms
from jax_blockscale.nnx.converted import ConvertedParam
from jax_blockscale.nnx.embed import Embed
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.general import Einsum, LinearGeneral
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.nnx.linear import Linear
from jax_blockscale.ops.matmul import dot_general
from jax_blockscale.ops.quantize.api import checked_rule
from jax_blockscale.transforms.calibration.api import Batches, calibrate, checked_batches
from jax_blockscale.transforms.calibration.rows import on_host

Model = TypeVar("Model", bound=nnx.Module)

_COUNTERPARTS: dict[type, type[Layer]] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.Einsum: Einsum,
    nnx.Embed: Embed,
}
_MATMUL_ATTRIBUTES = ("dot_general", "dot_general_cls", "einsum_op")
_SETTINGS = ("format", "input_format", "recipe", "epilogue", "rounding")  # what `Layer._configure` sets


class _Use(NamedTuple):
    """A `_Use` is one layer's use of a kernel, which the layer holds as the attribute `name`."""

    path: PathParts
    layer: Layer
    name: str
    fold: Fold

    @property
    def kernel(self) -> nnx.Variable:
        return getattr(self.layer, self.name)


def quantize_model(
    model: Model,
    format: Format | str,
    *,
    filter: nnx.filterlib.Filter | None = None,
    input_format: Format | str | None = None,
    scale_rule: str | None = None,
    calibration: Batches | None = None,
) -> Model:
    """Returns a copy of `model` whose linear layers are quantized, prepared and frozen.

    It takes Flax's `Linear`, `LinearGeneral` and `Einsum`, their subclasses and this package's layers, also when they
    are stacked for `nnx.scan`. A layer that is quantized already stays as it is, and tied kernels stay tied.

    Args:
        model: any NNX module. It is not changed, and shares its other arrays with the copy.
        format: a `Format` or its name.
        filter: which layers to take: an NNX filter, such as a function of a layer's path and the layer. It is asked
            about each `Embed` too. Without one, an `Embed` stays plain, and so does a layer that is tied to it.
        input_format: quantizes those layers' inputs too, as in `matmul`.
        scale_rule: as in `quantize`, but by default the most accurate: "mse", for the formats that have it.
        calibration: tuples of the model's arguments, one for each batch of sample data, by which `calibrate` then
            rounds the kernels. The model runs in the mode that it is in, and its state does not change.

    Raises:
        ValueError: if there is no layer to take, or if one would no longer do what it did. The error names its path.

    >>> model = nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), nnx.Linear(32, 2, rngs=nnx.Rngs(1)))
    >>> small = quantize_model(model, "nvfp4", filter=lambda path, layer: path != ("layers", 1))
    >>> [isinstance(layer.kernel, nnx.Param) for layer in small.layers]
    [False, True]
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, not {type(model).__name__}")
    format = as_format(format)
    formats = flax_common.Formats.checked(format, input_format, None)
    scale_rule = checked_rule(SPECS[format].scale.best_rule if scale_rule is None else scale_rule, format)
    calibration = None if calibration is None else checked_batches(calibration)
    model = nnx.clone(model, graph=True)
    chosen = _chosen(model, filter)

    uses: dict[int, list[_Use]] = {}  # by the identity of each kernel
    for path, layer in chosen.items():
        with _naming(path):
            if not isinstance(layer, Layer):
                _check_convertible(layer)
                _become_ours(layer)
            for name, fold in layer._folds().items():
                uses.setdefault(id(getattr(layer, name)), []).append(_Use(path, layer, name, fold))
    _check_ties(model, uses)
    _apply_norms(model, uses)

    def formats_of(layer: Layer) -> flax_common.Formats:
        return formats._replace(input_format=formats.input_format or layer.input_format)

    originals: dict[int, Any] = {}  # by the identity of each quantized array
    for first, *others in uses.values():
        with _naming(first.path):
            kernel = ConvertedParam._from_kernel(first.kernel, first.fold, formats_of(first.layer), scale_rule)
        if calibration is not None:
            originals[id(kernel.get_raw_value())] = first.fold.matrix_on_host(on_host(first.kernel.get_value()))
        for use in (first, *others):
            setattr(use.layer, use.name, kernel)
    for path, layer in chosen.items():
        with _naming(path):
            layer._configure(formats_of(layer), layer.epilogue, None)
    if calibration is not None:
        _calibrate(model, originals, calibration)
    return model


def adopt(module: Any, formats: flax_common.Formats, rngs: nnx.Rngs | None = None) -> None:
    """Turns one of Flax's layers into this package's counterpart, in place."""
    _become_ours(module)
    module._configure(formats, None, rngs)


def _calibrate(model: nnx.Module, originals: Mapping[int, Any], calibration: Batches) -> None:
    graphdef, state = nnx.split(model, graph=True)
    original = jax.tree.map(lambda leaf: originals.get(id(leaf), leaf), state, is_leaf=trees.is_leaf)
    state, _ = calibrate(
        lambda state, *args: nnx.merge(graphdef, state, copy=True)(*args), state, original, calibration
    )
    nnx.update(model, nnx.filter_state(state, ConvertedParam))


def _chosen(model: nnx.Module, filter: nnx.filterlib.Filter | None) -> dict[PathParts, Any]:
    """Returns the unquantized layers to take, by their paths."""
    plain = {
        path: module
        for path, module in nnx.iter_modules(model, graph=True)
        if (module.format is None if isinstance(module, Layer) else isinstance(module, tuple(_COUNTERPARTS)))
    }
    if not plain:
        raise ValueError("model has no Linear, LinearGeneral, Einsum, Experts or Embed that is not quantized already")
    embeds = {path for path, layer in plain.items() if isinstance(layer, nnx.Embed)}
    tied = {embed: _holders(model, (*embed, "embedding")) for embed in embeds}

    if filter is None:
        left_out = embeds.union(*tied.values())
        if chosen := {path: layer for path, layer in plain.items() if path not in left_out}:
            return chosen
        raise ValueError(
            "model has no Linear, LinearGeneral, Einsum or Experts to quantize, and an Embed and the layers that are "
            "tied to it are taken only by a filter; give filter=True to take them"
        )

    is_chosen = nnx.filterlib.to_predicate(filter)
    taken = {path for path, layer in plain.items() if is_chosen(path, layer)}
    if not taken:
        raise ValueError(f"filter takes none of the model's plain layers, whose paths are like {next(iter(plain))}")
    # A filter that leaves a head plain leaves its table plain. If that leaves nothing, `_check_ties` says why.
    taken = {path for path in taken if tied.get(path, set()) <= taken} or taken
    return {path: layer for path, layer in plain.items() if path in taken}


def _holders(model: nnx.Module, path: PathParts) -> set[PathParts]:
    """Returns the paths of all that hold the variable at `path`, if several do."""
    duplicates = nnx.find_duplicates(model, only=nnx.Variable)
    return {each[:-1] for paths in duplicates if path in paths for each in paths}


def _check_convertible(layer: nnx.Module) -> None:
    """Raises if converting a layer would drop its custom matmul, or overwrite one of its attributes."""
    for name in _MATMUL_ATTRIBUTES:
        function = getattr(layer, name, None)
        # A recipe is for training, and the format takes its place, as it does in our own layers.
        is_recipe = getattr(function, "__module__", None) == dot_general.__name__
        if function not in (None, lax.dot_general, jnp.einsum) and not is_recipe:
            raise ValueError(f"its own {name} would no longer be called; leave it out by filter, or reset that")
    if taken := [name for name in _SETTINGS if hasattr(layer, name)]:
        raise ValueError(f"its own {taken[0]} would be overwritten; leave it out by filter, or rename that")


def _check_ties(model: nnx.Module, uses: Mapping[int, list[_Use]]) -> None:
    """Raises unless one quantized kernel can serve everything that holds the plain one."""
    by_path = {(*use.path, use.name): use for each in uses.values() for use in each}
    for paths in nnx.find_duplicates(model, only=nnx.Variable):
        if first := next(filter(None, map(by_path.get, paths)), None):
            for path in paths:
                if path not in by_path or by_path[path].fold != first.fold:
                    how = "would be blocked along other axes" if path in by_path else "is not being quantized"
                    with _naming(first.path):
                        raise ValueError(
                            f"its {first.name} is tied to {_joined(path)}, which {how}; leave both out by filter, or "
                            "give each a parameter of its own"
                        )


def _apply_norms(model: nnx.Module, uses: Mapping[int, list[_Use]]) -> None:
    """Applies each `WeightNorm` and `SpectralNorm` to the kernels in `uses`: the outermost first, as in a call."""
    for _, norm in sorted(nnx.iter_modules(model, graph=True), key=lambda item: len(item[0])):
        if isinstance(norm, norms.Norm):
            for path, kernel in nnx.to_flat_state(nnx.state(norm.layer_instance, graph=True)):
                for use in uses.get(id(kernel), [])[:1]:
                    with _naming(use.path):
                        if kernel.shape != use.fold.shape:
                            raise ValueError(f"it is stacked inside a {type(norm).__name__}; convert it under nnx.vmap")
                        norms.apply_permanently(norm, path, kernel)


def _become_ours(module: nnx.Module) -> None:
    object.__setattr__(module, "__class__", _counterpart(module.__class__))


@functools.cache
def _counterpart(cls: Any) -> type:
    """Returns this package's class for a Flax layer's. A subclass keeps its methods, whose `super()` reaches ours."""
    ours = next(ours for theirs, ours in _COUNTERPARTS.items() if issubclass(cls, theirs))
    return ours if cls in _COUNTERPARTS else type(cls)(cls.__name__, (cls, ours), {"__module__": cls.__module__})


def _naming(path: PathParts) -> contextlib.AbstractContextManager[None]:
    return checks.naming(f"cannot quantize {_joined(path)}")


def _joined(path: PathParts) -> str:
    return "/".join(map(str, path)) or "model"
