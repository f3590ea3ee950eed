"""Calibrates a model block by block, so that only one block's original weights are ever in memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models import key_statistics, progress, scoring
from jax_blockscale.models.checks import (
    check_length,
    checked_count,
    checked_ids,
    is_chat,
    is_list,
    is_one_prompt,
    is_text,
)
from jax_blockscale.models.decoder import Block, Decoder, run_block
from jax_blockscale.models.key_statistics import KeyStatistics
from jax_blockscale.models.layers.attention import Attention
from jax_blockscale.models.layers.columns import in_halves
from jax_blockscale.models.layers.experts import Experts
from jax_blockscale.models.layers.linear import Linear
from jax_blockscale.models.layers.table import Table
from jax_blockscale.models.text.tokenizer import Tokenizer
from jax_blockscale.models.weights import Weights

TOKENS = 16384
_ROW = 512
_KEYS = 2048  # enough to tell each channel's size


@dataclasses.dataclass(frozen=True)
class Samples:
    """`Samples` holds calibration data: rows of ids that are used as they are, or one text to take rows from."""

    ids: np.ndarray
    start: Sequence[int]  # what the tokenizer puts before every text
    most: int  # tokens to take from a text

    @classmethod
    def of(cls, data: Any, tokenizer: Tokenizer | None, most: int) -> "Samples":
        def ids_of(each: Any) -> np.ndarray:
            if not is_text(each):
                return checked_ids(each, np.iinfo(np.int32).max)
            if tokenizer is None:
                raise ValueError("the model has no tokenizer.json, so calibration must be token ids")
            variables = {"add_generation_prompt": False}
            return np.array(tokenizer.encode_chat(each, variables) if is_chat(each) else tokenizer.encode(each), int)

        if not (isinstance(data, str) or is_list(data)):
            raise TypeError(f"calibration must be a text, or a list of texts, chats or ids, not {type(data).__name__}")
        parts = [*map(ids_of, [data] if is_one_prompt(data) else data)]
        if (count := sum(map(len, parts))) < 32:
            raise ValueError(f"calibration has {count} tokens, but needs at least 32, and works best with thousands")
        are_rows = not is_one_prompt(data) and not any(map(is_text, data)) and len(set(map(len, parts))) == 1
        most = checked_count(most, "calibration_tokens", 32)
        return cls(np.stack(parts) if are_rows else np.concatenate(parts), tokenizer.start if tokenizer else [], most)

    def rows(self, decoder: Decoder) -> list[np.ndarray]:
        """Returns the rows. Those from a long text are spread evenly over it."""
        ids = checked_ids(self.ids.ravel(), decoder.vocab_size).reshape(self.ids.shape)
        if ids.ndim == 2:
            check_length(len(ids[0]), decoder.context)
            return list(ids)
        rows = scoring.windows(ids, length := min(_ROW, decoder.context, self.most), self.start)
        count = min(len(rows), self.most // length)
        return [rows[index * len(rows) // count] for index in range(count)]


def calibrate(decoder: Decoder, weights: Weights, samples: Samples, shows_progress: bool) -> tuple[jbs.LayerError, ...]:
    """Rounds again what `weights` has quantized, and fits the statistics of each layer's keys."""
    batches, errors, fitted = [decoder.embed(row[None]) for row in samples.rows(decoder)], [], []
    plain = dataclasses.replace(weights, format={})
    stride = -(-sum(x.shape[1] for x, _ in batches) // _KEYS)
    with progress.bar("Calibrating", len(decoder.blocks), shows_progress) as advance:
        for index, block in enumerate(decoder.blocks):
            own = plain.at_root(decoder.root_of(index))
            errors += _calibrate(block, own, lambda block, *batch: run_block(block, *batch, None)[0], batches)
            if isinstance(block.attention, Attention):
                sampled = zip(*(_queries_and_keys(block, x, stride) for x, _ in batches), strict=True)
                query, key = (np.concatenate(each, axis=1) for each in sampled)
                fitted.append(key_statistics.fit(query, key, block.attention.rope, decoder.context))
            batches = [(run_block(block, x, step, None)[0], step) for x, step in batches]
            advance()
        if decoder.head is not None:
            hidden = [(x,) for x, _ in batches]
            errors += _calibrate(decoder.head, plain, lambda head, x: head.scores(decoder.norm(x)), hidden)
    decoder.key_statistics = KeyStatistics(np.stack(fitted, axis=1)) if fitted else None
    return tuple(errors)


def _calibrate(
    module: nnx.Module, weights: Weights, call: Callable[..., Any], batches: Sequence[tuple[Any, ...]]
) -> list[jbs.LayerError]:
    """Calibrates the kernels in `module` that loading has quantized, and reads their originals from `weights`."""
    variables, originals = {}, {}
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, Linear | Experts | Table):
            for name, variable, original in layer.originals(weights):
                if isinstance(variable.get_value(), jbs.QuantizedArray):
                    variables[name], originals[name] = variable, original
    if not variables:
        return []
    kernels = {name: variable.get_raw_value() for name, variable in variables.items()}
    names = {id(kernel): name for name, kernel in kernels.items()}

    def with_kernels(kernels: dict[str, Any], *batch: Any) -> Any:
        def replaced(leaf: Any) -> Any:
            return kernels[names[id(leaf)]] if id(leaf) in names else leaf

        return call(jax.tree.map(replaced, module, is_leaf=lambda leaf: id(leaf) in names), *batch)

    kernels, errors = jbs.calibrate(with_kernels, kernels, originals, batches, progress=False)
    for name, kernel in kernels.items():
        variables[name].set_value(kernel)
    return errors


@functools.partial(jax.jit, static_argnames="stride")
def _queries_and_keys(block: Block, x: jax.Array, stride: int) -> list[jax.Array]:
    """Returns those of every few tokens of a row, before RoPE, with their channels in the checkpoint's order."""
    attention = block.attention
    assert isinstance(attention, Attention)
    sampled = [each[:, ::-stride] for each in attention.project(block.attention_norm(x))[:2]]
    return [in_halves(each, attention.head_dim) for each in sampled] if attention.is_in_pairs else sampled
