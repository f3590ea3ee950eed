"""Writes a model's weights as a checkpoint, under the names that it read them by."""

import json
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
from jax_blockscale.models.weights import format_of


def save_copy(decoder: Decoder, source: Path, folder: Path, **options: Any) -> None:
    """Writes the checkpoint `source` with the model's weights.

    A tensor that the model has not changed is copied from there, so it keeps its dtype and its scales of activations.
    """
    checkpoint = jbs.Checkpoint(source)
    changed = {
        name: jax.device_get(_with_square_blocks(tensor))
        for name, tensor in _tensors(decoder)
        if not _is_as_stored(tensor, checkpoint.get(name))
    }
    checkpoint.save(folder, changed, **options)


def save_new(decoder: Decoder, config: str, folder: Path, **options: Any) -> None:
    """Writes a model that came from no checkpoint, with its config."""
    jbs.save(folder, {name: jax.device_get(_with_square_blocks(each)) for name, each in _tensors(decoder)}, **options)
    scheme = Settings.read(folder / "config.json").get("quantization_config")
    settings = {key: value for key, value in json.loads(config).items() if key != "quantization_config"}
    settings |= {"quantization_config": scheme} if scheme else {}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def on_host(variable: nnx.Variable) -> Any:
    """Returns a variable's whole value, unprepared. It reads a copy, since an array keeps its host value for life."""
    return jax.tree.map(lambda leaf: np.asarray(leaf.copy()), jbs.unprepare(variable.get_value()))


def _tensors(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    for root, part in decoder.parts():
        for _, node in nnx.iter_graph(part):
            if isinstance(node, Linear | Experts):
                yield from ((root + name, tensor) for name, tensor in node.tensors(on_host))
            elif isinstance(node, nnx.Variable) and (name := node.get_metadata("tensor", None)):
                yield root + name, on_host(node)


def _is_as_stored(tensor: Tensor, stored: Tensor | None) -> bool:
    if stored is None or tensor.shape != stored.shape or bool(format_of(tensor)) != bool(format_of(stored)):
        return False
    if not isinstance(stored, jbs.QuantizedArray):
        return np.array_equal(np.asarray(stored).astype(tensor.dtype), np.asarray(tensor))
    tensor = _with_square_blocks(tensor) if stored.format == "fp8_128x128" else tensor
    pairs = zip(jax.tree.leaves(tensor), jax.tree.leaves(stored), strict=True)
    return format_of(tensor) == stored.format and all(np.array_equal(*pair) for pair in pairs)


def _with_square_blocks(tensor: Tensor) -> Tensor:
    """Restores `fp8_128x128`, which joining weights turns into `fp8_1x128` by repeating each row of scales."""
    if not isinstance(tensor, jbs.QuantizedArray) or tensor.format != "fp8_1x128":
        return tensor
    data, by_row, _ = jax.device_get(tensor.to_packed())
    scales = by_row[..., ::128, :]
    if not np.array_equal(np.repeat(scales, 128, axis=-2)[..., : by_row.shape[-2], :], by_row):
        return tensor
    return jbs.from_packed(data, scales, "fp8_128x128", length=tensor.shape[-1], dtype=tensor.dtype)
