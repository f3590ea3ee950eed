"""Draws seeded nestings of JAX's transformations around a function of named arguments."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_blockscale as jbs
from support.generators.random_operands import on_host

MAPS = ("vmap", "scan", "pmap", "shard_map")


class Case(NamedTuple):
    """A `Case` passes if `check(function(arguments))` does not raise."""

    description: Any
    function: Callable
    arguments: Any
    check: Callable


class Layer(NamedTuple):
    """A `Layer` is one transformation of a `Stack`."""

    kind: str
    size: int | None = None  # of the leading axis that a map gives the results
    mapped: tuple[str, ...] = ()
    inner_axis: bool = False  # `vmap` takes plain arguments by their last axis


class Stack:
    """A `Stack` is a random nesting of transformations. Its layers are listed from the outside in.

    A `derivative` is one of them: "jvp" gives the tangent for `dx`, and "grad" the gradient of the results' sum, both
    with respect to `x`. Without one, the values may be those that "linearize" gives on its way.
    """

    def __init__(self, draw, names, derivative=None, is_differentiable=True, together=()):
        """Draws the layers. Any of the arguments in `names` may be mapped, and those in `together` are mapped alike."""
        self.devices = jax.devices(jax.config.jax_default_device.platform)
        kinds = ["jit", "checkpoint", "cond", "vmap", "vmap", "vmap", "scan", "scan"]
        kinds += ["linearize"] * (is_differentiable and not derivative)
        kinds = [draw.one(*kinds) for _ in range(draw.between(0, 3))]
        if derivative:
            kinds.insert(draw.between(0, len(kinds)), derivative)
        if draw.spans_devices:
            kinds.insert(*draw.one((0, "pmap"), *[(draw.between(0, len(kinds)), "shard_map")] * 3))
        self.layers = [self._layer(draw, kind, names, together) for kind in kinds]
        self.maps = [layer for layer in self.layers if layer.kind in MAPS]

    def _layer(self, draw, kind, names, together):
        if kind not in MAPS:
            return Layer(kind)
        size, mapped = draw.one(1, 2, 2, 3), {draw.one(*names), *(name for name in names if draw.chance(0.35))}
        mapped |= {*together} if mapped & {*together} else set()
        size = size if kind in ("vmap", "scan") else min(size, len(self.devices))
        return Layer(kind, size, tuple(sorted(mapped)), kind == "vmap" and draw.chance(0.3))

    def __repr__(self):
        return " of ".join(f"{kind}[{size}]{mapped}" if size else kind for kind, size, mapped, _ in self.layers)

    def leading(self, name):
        """Returns the sizes of the leading axes that an argument has for the maps."""
        return tuple(layer.size for layer in self.maps if name in layer.mapped)

    def indices(self):
        return np.ndindex(*(layer.size for layer in self.maps))

    def take(self, arguments, index):
        """Returns what the innermost function is given for one index of the maps."""
        return {
            name: _at(value, tuple(i for i, layer in zip(index, self.maps, strict=True) if name in layer.mapped))
            for name, value in arguments.items()
        }

    def place_in_gradient(self, index):
        """Returns the gradient's index for `index`. Inside "grad", the maps that share x add to one gradient."""
        outside = sum(layer.kind in MAPS for layer in self.layers[: self.layers.index(Layer("grad"))])
        return tuple(i for depth, i in enumerate(index) if depth < outside or "x" in self.maps[depth].mapped)

    def around(self, function):
        """Returns `function` inside the layers, as a function of one dict of its arguments."""
        wrapped = functools.partial(_with_keywords, function)
        for layer in reversed(self.layers):
            wrapped = functools.partial(getattr(self, f"_{layer.kind}"), wrapped, layer)
        return wrapped

    def checking_each(self, check, arguments):
        """Turns a check of one result of the innermost function into a check of them all."""

        def check_all(results):
            results, sizes = on_host(jbs.unprepare(results)), tuple(layer.size for layer in self.maps)
            assert all(leaf.shape[: len(sizes)] == sizes for leaf in jax.tree.leaves(results))
            for index in self.indices():
                check(_at(results, index), **self.take(arguments, index))

        return check_all

    def _jit(self, function, _, arguments):
        return jax.jit(function)(arguments)

    def _checkpoint(self, function, _, arguments):
        return jax.checkpoint(function)(arguments)

    def _cond(self, function, _, arguments):
        def other(arguments):
            return jax.tree.map(jnp.zeros_like, function(arguments))

        return jax.lax.cond(jnp.ones(()) > 0, function, other, arguments)

    def _linearize(self, function, _, arguments):
        return jax.linearize(lambda x: function(arguments | {"x": x}), arguments["x"])[0]

    def _jvp(self, function, _, arguments):
        return jax.jvp(lambda x: function(arguments | {"x": x}), (arguments["x"],), (arguments["dx"],))[1]

    def _grad(self, function, _, arguments):
        # Make x vary as the other arguments do, so that `shard_map` does not sum its gradient over the devices.
        varying = {axis for leaf in jax.tree.leaves(arguments) for axis in jax.typeof(leaf).manual_axis_type.varying}
        x = arguments["x"]
        x = jax.lax.pcast(x, tuple(varying - jax.typeof(x).manual_axis_type.varying), to="varying")
        return jax.grad(lambda x: function(arguments | {"x": x}).sum())(x)

    def _vmap(self, function, layer, arguments):
        axes = dict.fromkeys(arguments) | dict.fromkeys(layer.mapped, 0)
        # Under `jit`, JAX fails to map a `custom_jvp` over a NumPy array.
        arguments = jax.tree.map(jnp.asarray, arguments)
        for name in layer.mapped if layer.inner_axis else ():
            if isinstance(arguments[name], jax.Array):
                arguments, axes[name] = arguments | {name: jnp.moveaxis(arguments[name], 0, -1)}, -1
        return jax.vmap(function, (axes,))(arguments)

    def _scan(self, function, layer, arguments):
        return jax.lax.map(lambda own: function(arguments | own), {name: arguments[name] for name in layer.mapped})

    def _pmap(self, function, layer, arguments):
        axes = dict.fromkeys(arguments) | dict.fromkeys(layer.mapped, 0)
        return jax.pmap(function, in_axes=(axes,), devices=self.devices[: layer.size])(arguments)

    def _shard_map(self, function, layer, arguments):
        def on_shard(arguments):
            results = function(arguments | {name: _at(arguments[name], 0) for name in layer.mapped})
            return jax.tree.map(lambda leaf: leaf[None], results)

        specs = dict.fromkeys(arguments, P()) | dict.fromkeys(layer.mapped, P("devices"))
        mesh = jax.sharding.Mesh(self.devices[: layer.size], "devices")
        return jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=(specs,), out_specs=P("devices")))(arguments)


def _with_keywords(function, arguments):
    return function(**arguments)


def _at(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)
