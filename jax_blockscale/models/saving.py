"""Writes a model's weights as a checkpoint, under the names that it read them by."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.decoder import Decoder
from jax_blockscale.models.layers.experts import Experts
from jax_blockscale.models.layers.linear import Linear
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.sources import Tensor
from jax_blockscale.models.weights import format_of, have_one_order


@dataclasses.dataclass(frozen=True)
class Origin:
    """An `Origin` says what a model was made from, and where it has been saved."""

    config: str  # as JSON
    name: str | None = None  # a folder or a hub id, as the user gave it
    path: Path | None = None
    saved_in: set[Path] = dataclasses.field(default_factory=set, compare=False)


def save(
    decoder: Decoder, origin: Origin, folder: Path, overwrite: bool, max_shard_size: int | str | None, progress: bool
) -> None:
    """Writes a copy of the model's checkpoint with the model's weights.

    A tensor that the model has not changed is copied from there, so it keeps its dtype and its scales of activations.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if origin.path is None:
            Path(scratch, "config.json").write_text(origin.config, "utf-8")
            jbs.save(scratch, {name: as_saved(tensor) for name, tensor in tensors_of(decoder)}, progress=False)
            checkpoint, changed = jbs.Checkpoint(scratch), {}
        else:
            checkpoint = jbs.Checkpoint(origin.path)
            if Settings.read(checkpoint.folder / "config.json").values != json.loads(origin.config):
                raise ValueError(
                    f"the config in {checkpoint.folder} has changed since the model was loaded; restore it"
                )
            tensors = tensors_of(decoder)
            changed = {name: as_saved(x) for name, x in tensors if not _is_as_stored(x, checkpoint.get(name))}
        overwrite |= folder.resolve() in origin.saved_in
        checkpoint.save(
            folder,
            changed,
            files=files_of(decoder),
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            progress=progress,
        )
    origin.saved_in.add(folder.resolve())


def on_host(variable: nnx.Variable) -> Any:
    """Returns a variable's whole value, unprepared. It reads a copy, since an array keeps its host value for life."""
    return jax.tree.map(lambda leaf: np.asarray(leaf.copy()), jbs.unprepare(variable.get_value()))


def tensors_of(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights on the host, under the names and in the shapes of a checkpoint."""
    for root, part in decoder.parts():
        for _, node in nnx.iter_graph(part):
            if isinstance(node, Linear | Experts):
                yield from ((root + name, tensor) for name, tensor in node.tensors(on_host))
            elif isinstance(node, nnx.Variable) and (name := node.get_metadata("tensor", None)):
                yield root + name, on_host(node)


def files_of(decoder: Decoder) -> dict[str, bytes]:
    """Returns the contents of the files that go beside the weights."""
    return decoder.key_statistics.files() if decoder.key_statistics else {}


def as_saved(tensor: Tensor) -> Any:
    return jax.device_get(_with_square_blocks(tensor))


def _is_as_stored(tensor: Tensor, stored: Tensor | None) -> bool:
    if stored is None or tensor.shape != stored.shape or bool(format_of(tensor)) != bool(format_of(stored)):
        return False
    if not isinstance(stored, jbs.QuantizedArray):
        return np.array_equal(np.asarray(stored).astype(tensor.dtype), np.asarray(tensor))
    tensor = _with_square_blocks(tensor) if stored.format == "fp8_128x128" else tensor
    assert isinstance(tensor, jbs.QuantizedArray)
    pairs = zip(jax.tree.leaves(tensor.to_packed()), jax.tree.leaves(stored.to_packed()), strict=True)
    return tensor.format == stored.format and have_one_order(tensor, stored) and all(np.array_equal(*x) for x in pairs)


def _with_square_blocks(tensor: Tensor) -> Tensor:
    """Restores `fp8_128x128`, which joining weights turns into `fp8_1x128` by repeating each row of scales."""
    if not isinstance(tensor, jbs.QuantizedArray) or tensor.format != "fp8_1x128":
        return tensor
    data, by_row, _ = jax.device_get(tensor.to_packed())
    scales = by_row[..., ::128, :]
    if not np.array_equal(np.repeat(scales, 128, axis=-2)[..., : by_row.shape[-2], :], by_row):
        return tensor
    return jbs.from_packed(data, scales, "fp8_128x128", length=tensor.shape[-1], dtype=tensor.dtype)
