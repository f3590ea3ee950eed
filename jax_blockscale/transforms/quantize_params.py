"""Defines `quantize_params`, which finds a model's weights by tracing it, and quantizes them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import NamedSharding

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.formats import RULES, SPECS, Format, as_activation_format, as_format
from jax_blockscale.ops.placement import device_put
from jax_blockscale.ops.quantize.api import QuantizeOptions, checked_rule, quantize_matrices
from jax_blockscale.ops.quantize.prepare import prepare
from jax_blockscale.transforms import tracing
from jax_blockscale.transforms.calibration.api import Batches, calibrate, check_has_values, checked_batches
from jax_blockscale.transforms.uses import Uses

Params = TypeVar("Params")
ChooseFormat = Callable[[str, Any], Format | str | None]


class _Found(NamedTuple):
    """A `_Found` is a leaf that the model multiplies by."""

    matrices: View
    is_sensitive: bool  # it is also gathered from, or feeds a `top_k`


def quantize_params(
    fn: Callable[..., Any],
    params: Params,
    *args: Any,
    format: Format | str | ChooseFormat,
    input_format: Format | str | None = None,
    scale_rule: str | None = None,
    calibration: Batches | None = None,
) -> Params:
    """Returns `params` with each weight that `fn(params, *args)` multiplies by quantized and prepared, for `intercept`.

    A weight is a leaf that reaches a `dot_general` or a `ragged_dot` unchanged, but for casts, transposes, reshapes and
    slices. It keeps its shape and its sharding, and is blocked along the axes that are contracted.

    Args:
        fn: the model. Without `calibration`, it is only traced.
        params: any pytree, on the host or on devices. It is not changed, and shares its other leaves with the result.
        *args: the other arguments of `fn`, or `jax.ShapeDtypeStruct`s in their place.
        format: a `Format` or its name, which leaves plain a weight that is also gathered from (a tied embedding) or
            that feeds a `top_k` (a router). Or a function that gives a format or None for each weight, those too, from
            its path, such as "layers/3/mlp/up", and its array.
        input_format: the one that `intercept` will be given, as in `prepare`.
        scale_rule: as in `quantize`, but by default each format's most accurate: "mse", where it has that.
        calibration: tuples like `args`, one for each batch of sample data, by which `calibrate` then rounds the
            weights. With it, `args` may be left out.

    Raises:
        ValueError: if there is no weight to quantize, or one cannot be. The error names its path.

    >>> import jax.numpy as jnp
    >>> params = {"w": jnp.ones((32, 2, 4)), "gain": jnp.ones(4)}
    >>> model = lambda params, x: jnp.einsum("d,dhs->hs", x, params["w"]) * params["gain"][None]
    >>> packed = quantize_params(model, params, jnp.ones(32), format="nvfp4")
    >>> packed["w"].shape, packed["w"].axis, packed["gain"] is params["gain"]
    ((32, 2, 4), -3, True)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    named = None if callable(format) else as_format(format)
    input_format = None if input_format is None else as_activation_format(input_format, "input_format")
    if scale_rule not in (None, *RULES):
        raise ValueError(f"scale_rule={scale_rule!r} must be None or one of {', '.join(RULES)}")
    if calibration is not None:
        check_has_values(params)
        calibration = checked_batches(calibration)
        args = args or calibration[0]

    # Every choice is made and checked first, so that a mistake does not wait for the weights before it.
    found = _find(fn, params, args)
    chosen: list[QuantizeOptions | None] = []

    def choose(path: str, leaf: Any) -> None:
        weight = found[len(chosen)]
        with checks.naming(f"cannot quantize {path}"):
            own = weight and (format(path, leaf) if callable(format) else None if weight.is_sensitive else named)
            chosen.append(_options(as_format(own), scale_rule) if own is not None else None)

    tracing.map_named(choose, params)
    if not any(chosen):
        raise ValueError(_nothing_to_quantize(any(found), callable(format)))

    plans = iter(zip(found, chosen, strict=True))
    done: dict[tuple[int, View, QuantizeOptions], QuantizedArray] = {}  # so that tied leaves stay tied

    def convert(path: str, leaf: Any) -> Any:
        weight, options = next(plans)
        if weight is None or options is None:
            return leaf
        if (key := (id(leaf), weight.matrices, options)) not in done:
            with checks.naming(f"cannot quantize {path}"):
                done[key] = _quantized(leaf, weight.matrices, options, input_format)
        return done[key]

    converted: Params = tracing.map_named(convert, params)
    return converted if calibration is None else calibrate(fn, converted, params, calibration)[0]


def _find(fn: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> list[_Found | None]:
    """Returns what the model does with each leaf of `params`, or None for one that is no weight."""
    leaves, structure = jax.tree.flatten(params, tracing.is_leaf)
    parameters = [index for index, leaf in enumerate(leaves) if tracing.is_float_array(leaf)]
    # The parameters stay where they are, and whatever else has values keeps them.
    abstract = {index: _abstract(leaves[index]) for index in parameters}
    tree = jax.tree.unflatten(structure, [abstract.get(*each) for each in enumerate(leaves)])
    traced = tracing.trace(fn, (tree, *args), lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct | QuantizedArray))

    leaf_of = {id(type): index for index, type in abstract.items()}
    inputs = [leaf_of.get(id(leaf)) for leaf in traced.inputs]
    uses = Uses.of(traced.jaxpr, [index is not None for index in inputs])
    # One array at two paths is a tied weight.
    sensitive = {id(leaves[index]) for i in uses.tables | uses.routers if (index := inputs[i]) is not None}
    matrices = {inputs[i]: view for i, view in uses.matrices.items()}
    return [
        _Found(matrices[index], id(leaf) in sensitive) if index in matrices else None
        for index, leaf in enumerate(leaves)
    ]


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=None if aval.sharding.mesh.empty else aval.sharding)


def _options(format: Format, scale_rule: str | None) -> QuantizeOptions:
    return QuantizeOptions(format, -1, checked_rule(scale_rule or SPECS[format].scale.best_rule, format), False, None)


def _quantized(leaf: Any, matrices: View, options: QuantizeOptions, input_format: Format | None) -> QuantizedArray:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(lambda x: _quantized(x, matrices, options, input_format), leaf)
    if jax.typeof(leaf).memory_space is jax.memory.Space.Host:
        leaf = jax.device_put(leaf, leaf.sharding.with_memory_kind("device"))
    weight = checks.float_array(leaf, "it")
    sharding = None if isinstance(weight, jax.core.Tracer) else weight.sharding

    def placed(q: QuantizedArray) -> QuantizedArray:
        return device_put(q, sharding) if isinstance(sharding, NamedSharding) else q

    q = placed(prepare(placed(quantize_matrices(weight, None, None, matrices, options)), input_format=input_format))
    # Waiting keeps the host from sending the next weights while this one's plain copy is still on the device.
    return q if sharding is None else jax.block_until_ready(q)


def _nothing_to_quantize(has_weights: bool, is_function: bool) -> str:
    if not has_weights:
        return (
            "fn multiplies by no plain leaf of params, which must be its first argument. A weight must reach its "
            "dot_general or ragged_dot unchanged, but for casts, transposes, reshapes and slices"
        )
    if is_function:
        return "format gives None for every weight"
    return "every weight is a tied embedding or a router, which a format's name leaves plain; pass a function instead"
