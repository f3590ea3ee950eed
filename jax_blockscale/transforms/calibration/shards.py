"""This module replays a `shard_map` as one run for each shard, on unsharded arrays. `vmap` does their collectives."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale._compat import NamedAxisEffect
from jax_blockscale.fusion.graph import Equation
from jax_blockscale.sharding.axes import mesh_axes_of_spec
from jax_blockscale.sharding.types import gathered
from jax_blockscale.transforms.calibration import parts
from jax_blockscale.transforms.calibration.inputs import Inputs
from jax_blockscale.transforms.calibration.parts import Part
from jax_blockscale.transforms.calibration.runs import Pair, Run, Stop, Values, on_both, together

Sizes = dict[Hashable, int]  # of the manual mesh axes


@dataclasses.dataclass
class Message:
    """A `Message` is one shard's part in a collective. Its `values` are the inputs, until the outputs replace them."""

    equation: Equation
    values: Values


def collective_axes(equation: Equation) -> set[Hashable]:
    return {effect.name for effect in equation.source.effects if isinstance(effect, NamedAxisEffect)}


def run_shards(equation: Equation, inputs: Values, body: Callable[[Values], Run]) -> Run:
    """Runs a `shard_map`, whose `body` must return no `Part`. Its stops have the inputs of whole rows."""
    params = equation.params
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in params["newly_manual_axes"]}
    places = [dict(zip(sizes, place, strict=True)) for place in np.ndindex(*sizes.values())]

    def ranges(place: Sizes, spec: jax.P, shape: Sequence[int]) -> list[range]:
        own = [[name for name in names if name in sizes] for names in mesh_axes_of_spec(spec, len(shape))]
        steps = [size // math.prod(sizes[name] for name in names) for names, size in zip(own, shape, strict=True)]
        indices = [functools.reduce(lambda at, name: at * sizes[name] + place[name], names, 0) for names in own]
        return [range(index * step, (index + 1) * step) for index, step in zip(indices, steps, strict=True)]

    def shard(place: Sizes, value: Pair | Part, spec: jax.P, variable: Any) -> Pair | Part:
        taken = ranges(place, spec, variable.shape)
        if isinstance(value, Part):
            return value.sliced(taken, [*map(len, taken)])
        return on_both(lambda x: gathered(x)[parts.slices(taken)], [value])

    def whole(spec: jax.P, variable: Any, *shards: jax.Array) -> jax.Array:
        result = jnp.zeros(variable.shape, variable.aval.dtype)
        for place, each in zip(places, shards, strict=True):
            result = result.at[parts.slices(ranges(place, spec, variable.shape))].set(each)
        return result

    runs = (body([*map(functools.partial(shard, at), inputs, params["in_specs"], equation.inputs)]) for at in places)
    by_output = zip(*(yield from _served(together(runs), sizes)), strict=True)
    outputs = zip(params["out_specs"], equation.outputs, by_output, strict=True)
    return [on_both(functools.partial(whole, spec, variable), shards) for spec, variable, shards in outputs]


def _served(runs: Generator[Stop, None, list[Values]], sizes: Sizes) -> Generator[Stop, None, list[Values]]:
    """Does the collectives over these axes, and passes the other stops on."""
    while True:
        try:
            position, items = next(runs)
        except StopIteration as end:
            return list(end.value)
        if not items or isinstance(items[0], Inputs):
            yield Stop(position, _joined(items))
        elif collective_axes(items[0].equation) <= sizes.keys():
            count = len(items) // math.prod(sizes.values())  # each shard may be several runs itself
            for index in range(count):
                _exchange(items[index::count], sizes)
        else:
            yield Stop(position, items)


def _exchange(messages: Sequence[Message], sizes: Sizes) -> None:
    equation, shape = messages[0].equation, tuple(sizes.values())
    primitive = equation.source.primitive

    def collective(*inputs: Any) -> Any:
        outputs = primitive.bind(*inputs, **equation.params)
        return outputs if primitive.multiple_results else [outputs]

    for name, size in reversed(sizes.items()):
        collective = jax.vmap(collective, axis_name=name, axis_size=size)

    if any(isinstance(value, Part) for value in messages[0].values):  # the shards of a weight are gathered
        (senders,) = collective(np.arange(len(messages)).reshape(*shape, *[1] * len(equation.inputs[0].shape)))
        sent, axis = [message.values[0] for message in messages], equation.params["all_gather_dimension"]
        sent = sent if equation.params["tiled"] else [part.map(lambda x: np.expand_dims(x, axis)) for part in sent]
        for message, own in zip(messages, np.reshape(senders, (len(messages), -1)).tolist(), strict=True):
            message.values = [parts.concatenated([sent[index] for index in own], axis)]
        return

    def stacked(*shards: jax.Array) -> jax.Array:
        return jnp.stack(shards).reshape(*shape, *np.shape(shards[0]))

    inputs = [on_both(stacked, shards) for shards in zip(*(message.values for message in messages), strict=True)]
    outputs = [*map(Pair, *on_both(collective, inputs))]
    for message, place in zip(messages, np.ndindex(shape), strict=True):
        message.values = [on_both(lambda x, place=place: x[place], [output]) for output in outputs]


def _joined(inputs: Sequence[Inputs]) -> list[Inputs]:
    """Joins the shards of K and of N, and drops the inputs that several shards repeat."""
    groups: dict[Any, dict[bytes, list[Inputs]]] = {}
    for each in inputs:
        groups.setdefault((each.weight, each.rows.tobytes()), {}).setdefault(each.columns.tobytes(), []).append(each)
    distinct: dict[Any, Inputs] = {}
    for (weight, _), by_columns in groups.items():
        for pieces in itertools.zip_longest(*by_columns.values()):
            if len({piece and len(piece.values.quantized) for piece in pieces}) > 1:
                return list(inputs)
            columns, order = np.unique(np.concatenate([piece.columns for piece in pieces]), return_index=True)
            values = on_both(lambda *xs, order=order: np.hstack(xs)[:, order], [piece.values for piece in pieces])
            key = weight, columns.tobytes(), values.quantized.tobytes()
            rows = np.union1d(pieces[0].rows, distinct[key].rows if key in distinct else pieces[0].rows)
            distinct[key] = Inputs(weight, rows, columns, values)
    return list(distinct.values())
