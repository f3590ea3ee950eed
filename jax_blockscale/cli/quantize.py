"""Implements `jax-blockscale quantize`, which writes a quantized copy of a checkpoint one tensor at a time."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.checkpoint import check_is_elsewhere, with_replaced, write_copy
from jax_blockscale.checkpoints.contents import contents
from jax_blockscale.checkpoints.files import companions
from jax_blockscale.checkpoints.files.folder import CONFIG, folder_of, names_in, read_json
from jax_blockscale.checkpoints.files.hub import Source
from jax_blockscale.checkpoints.layouts import layers
from jax_blockscale.checkpoints.layouts.conventions import Model
from jax_blockscale.checkpoints.layouts.entries import Entry, packed_type
from jax_blockscale.cli import text
from jax_blockscale.cli.calibrated import Calibrated
from jax_blockscale.cli.selection import Selection, names_of, select, with_types
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.quantize.api import dequantize, quantize


@dataclasses.dataclass(frozen=True)
class Error:
    """An `Error` holds the sums of squares of a tensor's error and of its values. It prints as a relative RMS error."""

    squared_error: float = 0.0
    squared_values: float = 0.0

    def __add__(self, other: "Error") -> "Error":
        return Error(self.squared_error + other.squared_error, self.squared_values + other.squared_values)

    def __str__(self) -> str:
        return f"{math.sqrt(self.squared_error / self.squared_values) if self.squared_values else 0:.2%}"


def run(
    source: str,
    revision: str | None,
    subfolder: str | None,
    destination: Path,
    format: Mapping[str, Format | None],
    scale_rule: str | None,
    calibrate: Path | None,
    calibrate_tokens: int | None,
    include: Sequence[str],
    exclude: Sequence[str],
    max_shard_size: int | None,
    overwrite: bool,
) -> None:
    if not overwrite and names_in(destination, "*"):
        raise FileExistsError(f"{destination} is not empty; give another folder, or --overwrite")
    path = Source(source, revision, subfolder).local_path(companions.is_companion)
    check_is_elsewhere(path, destination)
    model = Model(contents(path), read_json(folder_of(path) / CONFIG))
    selection = select(model, format, include, exclude)
    calibrated = Calibrated({}, {}, ())
    if calibrate is not None:
        calibrated = Calibrated.of(path, selection, scale_rule, calibrate, calibrate_tokens)
    quantizer = _Quantizer(model.entries, selection, scale_rule, calibrated.tensors)

    typed = with_types(selection.chosen, model).entries
    quantized = {name: typed[name]._replace(read=functools.partial(quantizer.read, name)) for name in selection.chosen}
    for name, q in calibrated.tensors.items():  # the model that was calibrated chose the dtype of their scales
        quantized[name] = quantized[name]._replace(type=storage.with_dtype(packed_type(q), typed[name].type.dtype))
    after = model._replace(entries=with_replaced(model.entries, quantized))
    is_private = write_copy(path, destination, after, quantized, max_shard_size, files=calibrated.files).is_private
    if calibrate is not None:
        calibrated.report(selection)
    _report(model.entries, after.entries, selection, quantizer.errors, is_private)


class _Quantizer:
    """A `_Quantizer` quantizes tensors as they are written, unless they are `calibrated`, and keeps their errors."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        selection: Selection,
        scale_rule: str | None,
        calibrated: Mapping[str, QuantizedArray],
    ) -> None:
        self._entries, self._chosen, self._scale_rule = entries, selection.chosen, scale_rule
        self._calibrated = calibrated
        self._fused = collections.defaultdict(list)
        for name, choice in selection.chosen.items():
            if choice.type.format is Format.NVFP4 and choice.type.ndim == 2:
                self._fused[layers.fused_group(name)].append(name)
        self._tensor_scales: dict[str, np.ndarray] = {}
        self.errors: dict[str, Error] = {}

    def read(self, name: str) -> QuantizedArray:
        (type, is_transposed), q = self._chosen[name], self._calibrated.get(name)
        is_shared = q is None and type.format is Format.NVFP4
        tensor_scale = self._shared_tensor_scale(layers.fused_group(name)) if is_shared else None
        x = self._entries[name].read()  # only now, since finding that scale reads other tensors
        if q is not None:
            self.errors[name] = _error(q, x.mT if is_transposed else x)
            return q
        if storage.has_view(type):
            q, self.errors[name] = self._quantize(storage.matrices(x), type.format, -1, tensor_scale)
            return storage.with_view(q, storage.view(x))
        q, self.errors[name] = self._quantize(x.mT if is_transposed else x, type.format, type.axis, tensor_scale)
        return q

    def _shared_tensor_scale(self, group: str) -> np.ndarray | None:
        """Returns the tensor scale that a fused group's matrices would have if joined. It reads them an extra time."""
        if len(self._fused[group]) > 1 and group not in self._tensor_scales:
            amax = max(float(_finite_amax(self._entries[name].read())) for name in self._fused[group])
            self._tensor_scales[group] = np.asarray(
                quantize(np.array([amax], np.float32), Format.NVFP4).to_packed().tensor_scale
            )
        return self._tensor_scales.get(group)

    def _quantize(self, x: Any, format: Format, axis: int, tensor_scale: Any) -> tuple[QuantizedArray, Error]:
        """Quantizes one matrix at a time, since a stack of experts is too large to expand."""
        if x.ndim > 2:
            parts, errors = zip(*(self._quantize(matrix, format, axis, tensor_scale) for matrix in x), strict=True)
            return jax.tree.map(lambda *leaves: np.stack(leaves), *parts), sum(errors, Error())
        x = jax.device_put(x)  # once, for quantizing and for the error
        q = _quantize_matrix(x, tensor_scale, format, axis, self._scale_rule or SPECS[format].scale.best_rule)
        return jax.device_get(q), _error(q, x)


def _error(q: QuantizedArray, x: Any) -> Error:
    if x.ndim > 2:
        return sum(map(_error, q, x), Error())
    error = Error(*(float(np.square(norms, dtype=np.float64).sum()) for norms in jax.device_get(_norms(q, x))))
    if not math.isfinite(error.squared_error + error.squared_values):
        raise ValueError(
            "it holds NaN or infinity, which would spread to the rest of a block; leave it out with --exclude"
        )
    return error


def _values(x: Any) -> jax.Array:
    return dequantize(x, np.float32) if isinstance(x, QuantizedArray) else x


@jax.jit
def _finite_amax(x: Any) -> jax.Array:
    magnitudes = jnp.abs(_values(x))
    return jnp.max(magnitudes, where=jnp.isfinite(magnitudes), initial=0)


@functools.partial(jax.jit, static_argnames=("format", "axis", "scale_rule"))
def _quantize_matrix(
    x: Any, tensor_scale: jax.Array | None, format: Format, axis: int, scale_rule: str
) -> QuantizedArray:
    return quantize(_values(x), format, axis=axis, scale_rule=scale_rule, tensor_scale=tensor_scale)


@jax.jit
def _norms(q: QuantizedArray, x: Any) -> list[jax.Array]:
    """Returns the norms of the rows of a matrix's error, and of its values."""
    values = _values(x).astype(np.float32)
    return [jnp.linalg.norm(each, axis=-1) for each in (dequantize(q, np.float32) - values, values)]


def _report(
    before: Mapping[str, Entry],
    after: Mapping[str, Entry],
    selection: Selection,
    errors: dict[str, Error],
    is_private: bool,
) -> None:
    def sizes(names: Sequence[str]) -> list[str]:
        return [text.size(sum(each[name].nbytes for name in names if name in each)) for each in (before, after)]

    chosen = list(selection.chosen)
    formats = [choice.type.format for choice in selection.chosen.values()]
    squares = [choice.type for choice in selection.chosen.values() if choice.type.format is Format.FP8_128X128]
    rows = [(name, text.shape(before[name].type.shape), *sizes([name]), errors[name]) for name in chosen]
    total = ("total", "", *sizes(chosen), sum(errors.values(), Error()))
    text.print_table([("tensor", "shape", "before", "after", "relative RMS error"), *rows, total], "<>>>>")
    if selection.left:
        print()
        text.print_table([("left plain", "because it is"), *selection.left.items()], "<<")

    was, now = sizes(list(before))
    print(
        f"\nQuantized {len(chosen)} of {len(before)} tensors to {names_of(formats)}; the checkpoint went from {was} to "
        f"{now}."
    )
    if dropped := [name for name in before if name not in after]:
        print(f"Dropped {len(dropped)} tensors that went with the former format, such as {text.printable(dropped[0])}.")
    if is_private:
        print("Only jax_blockscale can read this checkpoint: no scheme of other tools holds all its tensors.")
    elif Format.FP8_1X128 in formats:
        print("transformers can read this checkpoint, but vLLM has no scheme for fp8_1x128.")
    elif any(size % 128 for type in squares for size in type.shape[-2:]):
        print("Some matrices end inside a block. transformers 5.27 misreads those when it dequantizes them.")
