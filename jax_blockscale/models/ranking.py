"""Measures what each quantized layer costs a model, by putting it alone into the original."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_blockscale.models import progress, scoring
from jax_blockscale.models.checks import not_finite
from jax_blockscale.models.decoder import Block, Decoder, run_block
from jax_blockscale.models.layers.experts import Experts
from jax_blockscale.models.layers.linear import Linear, Unjoined
from jax_blockscale.nnx import QuantizedParam

Layer = Linear | Unjoined | Experts
Path = tuple[Any, ...]
Patterns = tuple[str, ...]


def rank(decoder: Decoder, original: Decoder, rows: Sequence[np.ndarray], show: bool) -> list[tuple[Patterns, float]]:
    """Returns the patterns of each layer's tensors with the mean KL divergence that it causes, the largest first."""
    if [*map(_outline, decoder.blocks)] != [*map(_outline, original.blocks)]:
        raise ValueError("against must be the same model before it was quantized, but it has other layers")
    layers = [
        {path: layer for path, layer in _layers(block).items() if nnx.state(layer, QuantizedParam)}
        for block in decoder.blocks
    ]
    if not any(layers):
        raise ValueError("the model's blocks have no quantized layer to rank")

    sums: dict[Patterns, float] = collections.defaultdict(float)
    tokens = sum(map(len, rows))
    with progress.bar("Ranking", len(rows) * sum(map(len, layers)), show) as advance:
        for row in rows:
            for patterns, divergence in _divergences(decoder, original, layers, row[None]):
                sums[patterns] += divergence / tokens
                advance()
    if not np.isfinite([*sums.values()]).all():
        raise not_finite()
    return sorted(sums.items(), key=lambda item: -item[1])


def _divergences(
    decoder: Decoder, original: Decoder, layers: Sequence[dict[Path, Layer]], tokens: np.ndarray
) -> Iterator[tuple[Patterns, float]]:
    """Yields each layer's KL divergence, summed over one row. The blocks before a layer are not run again."""
    (x, step), blocks = original.embed(tokens), list(original.blocks)
    expected = original.logits(original.hidden(tokens)[0])
    for index, block in enumerate(blocks):
        for path, layer in layers[index].items():
            hidden = x
            for each in (_with_layer(block, path, layer), *blocks[index + 1 :]):
                hidden, _ = run_block(each, hidden, step, None)
            _, divergence, _ = np.asarray(scoring.by_token(original.logits(hidden), expected, tokens))
            patterns = tuple(decoder.root_of(index) + pattern for pattern in _patterns(layer))
            yield patterns, float(divergence.sum(dtype=np.float64))
        x, _ = run_block(block, x, step, None)


def _layers(block: Block) -> dict[Path, Layer]:
    """Returns a block's layers. Matrices that take one input are one layer, since servers need them in one format."""
    found = {path: module for path, module in nnx.iter_modules(block) if isinstance(module, Layer)}
    return {path: layer for path, layer in found.items() if path[:-2] not in found}  # and not those in an `Unjoined`


def _patterns(layer: Layer) -> list[str]:
    if isinstance(layer, Unjoined):
        return [pattern for each in layer.layers for pattern in _patterns(each)]
    return [f"{layer.path}*"] if isinstance(layer, Experts) else [f"{name}.weight" for name in layer.names]


def _outline(block: Block) -> tuple[Any, ...]:
    widths = [leaf.shape for leaf in jax.tree.leaves(block.attention_norm)]
    return widths, [_patterns(layer) for layer in _layers(block).values()]


def _with_layer(block: Block, path: Path, layer: nnx.Module) -> Block:
    copy = nnx.clone(block)
    setattr(functools.reduce(getattr, path[:-1], copy), path[-1], layer)
    return copy
