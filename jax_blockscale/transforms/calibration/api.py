"""This module defines `calibrate`, which rounds the weights of a quantized model again, by sample inputs."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.progress import progress_bar
from jax_blockscale.transforms import tracing
from jax_blockscale.transforms.calibration.inputs import NOT_ALONG_ROWS, Inputs
from jax_blockscale.transforms.calibration.moments import Moments
from jax_blockscale.transforms.calibration.parts import Part
from jax_blockscale.transforms.calibration.replay import Replay
from jax_blockscale.transforms.calibration.rows import Rows
from jax_blockscale.transforms.calibration.runs import Pair, Position, Run, Stop, together

Params = TypeVar("Params")
Batches = Iterable[tuple[Any, ...]]

_LOGGER = logging.getLogger("jax_blockscale")


class LayerError(NamedTuple):
    """A `LayerError` has the relative RMS error of one layer's result on the calibration data, against the original's.

    Both figures include what the layers before it have lost. `before` is with this layer as it was given.

    >>> print(LayerError("layers/up[3]", tokens=16384, before=0.0812, after=0.0477))
    layers/up[3]: 8.12% before and 4.77% after, on 16,384 tokens
    """

    name: str
    tokens: int
    before: float
    after: float

    def __str__(self) -> str:
        return f"{self.name}: {self.before:.2%} before and {self.after:.2%} after, on {self.tokens:,} tokens"


def calibrate(
    fn: Callable[..., Any], params: Params, original: Any, calibration: Batches, *, progress: bool | None = None
) -> tuple[Params, list[LayerError]]:
    """Rounds the quantized weights in `params` again, so that each layer's result stays near the original's.

    It returns the new tree, whose arrays differ only in their codes, block scales and zero points, and each layer's
    error, which it also logs. The `calibration=` of `quantize_params` and its like calls this.

    Args:
        fn: the model, as `intercept` takes it. It runs eagerly, so call this outside `jit`.
        params: a pytree with `QuantizedArray`s. It is not changed.
        original: the same tree before it was quantized, on the host or on devices. A leaf that both trees share stays
            as it is.
        calibration: tuples of the other arguments of `fn`, one for each batch.
        progress: whether to show a bar on stderr; by default, if that is a terminal.

    >>> import jax_blockscale as jbs
    >>> rng = np.random.default_rng(0)
    >>> w, x = rng.normal(size=(64, 8)), rng.normal(size=(512, 4)) @ rng.normal(size=(4, 64))
    >>> q, (error,) = calibrate(lambda w, x: x @ w, jbs.quantize(w, "mxfp4", axis=0), w, [(x,)])
    >>> q.shape, error.after < error.before / 2
    ((64, 8), True)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    model, errors = _Model(fn, params, original, checked_batches(calibration)), []
    weights = [weight for weight in model.weights.values() if not weight.is_done.all()]
    if not weights:
        raise ValueError("params has no QuantizedArray that differs from its leaf in original")

    with progress_bar("Calibrating", sum(weight.array.nbytes for weight in weights), progress) as advance:
        is_reused, last = _survey(model)
        replay = model.replay(compares=True)
        for stop in model.stops(replay):
            for weight, by_rows in _open_rows(stop.items).items():
                done = weight.is_done.sum()
                with checks.naming(f"cannot calibrate {weight.name}"):
                    errors.append(_calibrate_layer(model, weight, by_rows, is_reused[weight]))
                _LOGGER.info("calibrated %s", errors[-1])
                advance(int(weight.array.nbytes * (weight.is_done.sum() - done) / len(weight.is_done)))
            replay.weights_changed()
            if stop.position >= last:
                break
        advance(sum(math.ceil(weight.array.nbytes * np.mean(~weight.is_done)) for weight in weights))

    for weight in weights:
        if weight.other_use or not weight.is_done.any():
            reason = weight.other_use or "meets no input in the calibration data"
            _LOGGER.warning("%s stays rounded to nearest, since it %s", weight.name, reason)
    results = {key: weight.result() for key, weight in model.weights.items()}
    return jax.tree.map(lambda leaf: results.get(id(leaf), leaf), params, is_leaf=tracing.is_leaf), errors


def checked_batches(calibration: Batches) -> list[tuple[Any, ...]]:
    advice = "calibration must hold a tuple of the model's arguments for each batch, as in [(tokens,)]"
    if not isinstance(calibration, Iterable):
        raise TypeError(f"{advice}, but it is {type(calibration).__name__}")
    batches = []
    for batch in calibration:
        if not isinstance(batch, tuple):
            raise TypeError(f"{advice}, but it holds {type(batch).__name__}")
        batches.append(batch)
    if not batches:
        raise ValueError(f"{advice}, but it is empty")
    check_has_values(batches)
    return batches


def check_has_values(tree: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree)):
        raise TypeError("calibration needs the values of the weights and of the data, so it must run outside jit")


class _Model:
    """A `_Model` is a function, its weights, and its jaxpr for each batch."""

    def __init__(self, fn: Callable[..., Any], params: Any, original: Any, batches: Sequence[tuple[Any, ...]]) -> None:
        check_has_values((params, original))
        self.weights = _weights(params, original)  # by the identity of each leaf, so that tied leaves stay tied
        self._wholes = {key: Part.whole(weight) for key, weight in self.weights.items()}
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves((params, batches)))
        self._meshes: set[Any] = {sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)}
        self._batches: list[tuple[Any, list[Any]]] = []
        jaxprs: dict[Any, Any] = {}  # batches of one type share a trace, and so their compiled equations
        for batch in batches:
            leaves, tree = jax.tree.flatten((params, *batch), tracing.is_leaf)
            key = tree, *(jax.typeof(leaf) if _is_array(leaf) else id(leaf) for leaf in leaves)
            if key not in jaxprs:
                jaxprs[key] = tracing.trace(fn, (params, *batch), _is_input).jaxpr
            self._batches.append((jaxprs[key], [self._value(leaf) for leaf in leaves if _is_input(leaf)]))

    def replay(self, compares: bool) -> Replay:
        return Replay(compares, self._meshes)

    def stops(self, replay: Replay) -> Iterator[Stop]:
        def run(jaxpr: Any, inputs: list[Any]) -> Run:
            yield from replay.run(jaxpr, inputs)
            return []  # all batches' logits would not fit

        return together(run(*batch) for batch in self._batches)

    def _value(self, leaf: Any) -> Pair | Part:
        if not isinstance(leaf, QuantizedArray):
            return Pair(leaf, leaf)
        return self._wholes.get(id(leaf)) or Part.whole(Rows("an argument", leaf, None))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU")


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, QuantizedArray) or _is_array(leaf)


def _weights(params: Any, original: Any) -> dict[int, Rows]:
    named: list[tuple[str, Any]] = []
    tracing.map_named(lambda path, leaf: named.append((path or "the weight", leaf)), params)
    if len(named) != len(originals := jax.tree.leaves(original, tracing.is_leaf)):
        raise ValueError(f"original must be a tree like params, but it has {len(originals)} leaves, not {len(named)}")
    weights: dict[int, Rows] = {}
    for (path, leaf), was in zip(named, originals, strict=True):
        if isinstance(leaf, QuantizedArray):
            if getattr(was, "shape", None) != leaf.shape:
                raise ValueError(f"{path} has the shape {leaf.shape}, but {np.shape(was)} in original")
            weights.setdefault(id(leaf), Rows(path, leaf, None if was is leaf else was))
    return weights


def _survey(model: _Model) -> tuple[dict[Rows, np.ndarray], Position]:
    """Runs the model as it is, and returns which rows several products read, and the last product's position.

    The run also notes the weights that have another use, which errors that cancel only in a product would harm.
    """
    reads = {weight: np.zeros(len(weight.is_done), np.int32) for weight in model.weights.values()}
    last: Position = ()
    for stop in model.stops(model.replay(compares=False)):
        for weight, by_rows in _open_rows(stop.items).items():
            reads[weight][np.concatenate([each[0].rows for each in by_rows])] += 1
            last = stop.position
    return {weight: count > 1 for weight, count in reads.items()}, last


def _open_rows(inputs: Iterable[Inputs]) -> dict[Rows, list[list[Inputs]]]:
    """Groups the inputs of the rows that are still to be rounded: by weight, and then by expert or layer."""
    groups: dict[Rows, dict[bytes, list[Inputs]]] = {}
    for each in inputs:
        if len(each.columns) < each.weight.shape[-1]:
            each.weight.other_use = NOT_ALONG_ROWS
        if not (each.weight.other_use or each.weight.is_done[each.rows].all()):
            groups.setdefault(each.weight, {}).setdefault(each.rows.tobytes(), []).append(each)
    return {weight: list(by_rows.values()) for weight, by_rows in groups.items()}


def _calibrate_layer(model: _Model, weight: Rows, by_rows: list[list[Inputs]], is_reused: np.ndarray) -> LayerError:
    """Rounds the rows that one product reads, with the moments of one expert at a time."""
    totals, tokens = np.zeros(3), 0
    for inputs in by_rows:
        if not len(rows := inputs[0].rows[~weight.is_done[inputs[0].rows]]):
            continue
        moments = Moments(weight.original_values(rows), weight.format)
        for group in _all_inputs(model, weight, rows) if is_reused[rows].any() else [inputs]:
            moments.add(*map(np.concatenate, zip(*(each.values for each in group), strict=True)))
        packed, *squares = jax.device_get(moments.rounded(weight.packed(rows)))
        weight.update(rows, packed)
        weight.is_done[rows] = True
        totals, tokens = totals + np.multiply(squares, moments.unit**2, dtype=np.float64), tokens + moments.tokens
    before, after = np.sqrt(totals[:2].clip(0) / (totals[2] or 1)).tolist()
    return LayerError(weight.name_of(np.concatenate([each[0].rows for each in by_rows])), tokens, before, after)


def _all_inputs(model: _Model, weight: Rows, rows: np.ndarray) -> Iterator[list[Inputs]]:
    """Runs the whole model again, and yields the inputs of each product that reads some of these rows."""
    for stop in model.stops(model.replay(compares=True)):
        if own := [each for each in stop.items if each.weight is weight and np.isin(each.rows, rows).any()]:
            yield own
