"""This module defines runs, which are generators that compute a model and stop before each product by a weight."""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

Position = tuple[int, ...]  # of an equation, after those of the calls and the iterations that it is in
Values = Sequence[Any]  # each is a `Pair` or a `Part`


class Pair(NamedTuple):
    """A `Pair` is one value, as the quantized model computes it and as the original does."""

    quantized: Any
    original: Any


class Stop(NamedTuple):
    """A `Stop` is an equation that is about to run, with a product's `Inputs`, or a collective's `Message`s."""

    position: Position
    items: list[Any]


Run = Generator[Stop, None, Values]


def together(runs: Iterable[Run]) -> Generator[Stop, None, list[Values]]:
    """Advances several runs in step, and stops once for all that have reached the same position."""
    waiting, results = dict(enumerate(runs)), {}
    stops: dict[int, Stop] = {}
    while True:
        for index in sorted(waiting.keys() - stops.keys()):
            try:
                stops[index] = next(waiting[index])
            except StopIteration as end:
                results[index] = end.value
                del waiting[index]
        if not stops:
            return [results[index] for index in sorted(results)]
        first = min(stop.position for stop in stops.values())
        arrived = [index for index in sorted(stops) if stops[index].position == first]
        yield Stop(first, [item for index in arrived for item in stops.pop(index).items])


def on_both(function: Callable[..., Any], values: Sequence[Pair]) -> Pair:
    """Applies a function in each model, or only once where the two do not differ yet."""
    result = function(*(value.quantized for value in values))
    are_same = all(value.quantized is value.original for value in values)
    return Pair(result, result if are_same else function(*(value.original for value in values)))
