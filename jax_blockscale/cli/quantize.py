"""`jax-blockscale quantize`."""

import dataclasses
import fnmatch
import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints import files
from jax_blockscale.checkpoints.contents import contents
from jax_blockscale.checkpoints.entries import Entry, quantized_type
from jax_blockscale.checkpoints.hub import local_path
from jax_blockscale.checkpoints.save import write
from jax_blockscale.cli import text
from jax_blockscale.formats import Format
from jax_blockscale.ops.quantize import dequantize, quantize

# Embeddings, heads, routers and norms, as transformers and GGUF name them.
_SENSITIVE = re.compile(
    r"embed|embd|norm|router|^output\.|"
    r"(^|\.)(wte|wpe|shared|(\w+_)?head|classifier|score|gate|\w+_gate_inp\w*|shared_expert_gate)\.weight$"
)
_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "spiece.model"),
    *("*.tiktoken", "chat_template.*", "generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),
)


@dataclasses.dataclass(frozen=True)
class Error:
    """Sums of squares."""

    of_error: float = 0.0
    of_values: float = 0.0

    def __add__(self, other: "Error") -> "Error":
        return Error(self.of_error + other.of_error, self.of_values + other.of_values)

    def __str__(self) -> str:
        return f"{math.sqrt(self.of_error / self.of_values) if self.of_values else 0:.2%}"


def run(
    source: str,
    destination: Path,
    format: Format,
    scale_rule: str | None,
    include: Sequence[str],
    exclude: Sequence[str],
    overwrite: bool,
) -> None:
    if not overwrite and files.names_in(destination, "*"):
        raise FileExistsError(f"{destination} is not empty; give another folder, or --overwrite")
    path = local_path(source, _COMPANIONS)
    folder = path if path.is_dir() else path.parent
    _check_apart(destination, path, folder)
    before = contents(path)
    chosen = _choose(before, format, include, exclude)
    errors: dict[str, Error] = {}

    def read(name: str) -> QuantizedArray:
        q, errors[name] = _quantize(before[name].read(), format, scale_rule)
        return q

    after = dict(before)
    for name in chosen:
        old = before[name].type
        axis, shape = (old.axis, old._stored_shape) if before[name].is_quantized else (-1, old.shape)
        type = quantized_type(format, shape, old.dtype, axis)
        after[name] = Entry(type, functools.partial(read, name), has_one_tensor_scale=old.ndim == 2)
    companions = sorted({folder / name for pattern in _COMPANIONS for name in files.names_in(folder, pattern)})
    write(destination, after, files.read_json(folder / files.CONFIG), [each for each in companions if each.is_file()])

    def sizes(names: Sequence[str]) -> list[str]:
        return [text.size(sum(entries[name].nbytes for name in names)) for entries in (before, after)]

    rows = [(name, text.shape(before[name].type.shape), *sizes([name]), errors[name]) for name in chosen]
    total = ("total", "", *sizes(chosen), sum(errors.values(), Error()))
    text.print_table([("tensor", "shape", "before", "after", "relative RMS error"), *rows, total], "<>>>>")
    was, now = sizes(list(before))
    print(f"\nQuantized {len(chosen)} of {len(before)} tensors to {format}; the checkpoint went from {was} to {now}.")


def _check_apart(destination: Path, source: Path, folder: Path) -> None:
    """The source may be a link to the file that would be replaced."""
    weights = destination / files.WEIGHTS
    read = list(source.glob("*.safetensors")) if source.is_dir() else [source]
    if destination.resolve() == folder.resolve() or weights.resolve() in [path.resolve() for path in read]:
        raise ValueError(f"{destination} holds the source; give another folder")


def _choose(entries: dict[str, Entry], format: Format, include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    """Of the names. What is in `format` already is copied."""
    possible = [
        name for name, entry in entries.items() if entry.type.ndim >= 2 and entry.type.dtype in checks.FLOAT_DTYPES
    ]
    if include:
        wanted = _matching(possible, include, "--include", "floating-point matrix")
    else:
        # A plain tensor of more axes may be a convolution, or experts that are stored either way round.
        linear = (
            name
            for name in possible
            if entries[name].is_quantized or (name.endswith(".weight") and entries[name].type.ndim == 2)
        )
        wanted = {name for name in linear if not _SENSITIVE.search(name)}
    wanted -= _matching(list(entries), exclude, "--exclude", "tensor")
    chosen = [name for name in possible if name in wanted and getattr(entries[name].type, "format", None) != format]
    if not chosen:
        raise ValueError(f"there is nothing to quantize to {format}; see what inspect lists, and choose with --include")
    return chosen


def _matching(names: list[str], patterns: Sequence[str], option: str, kind: str) -> set[str]:
    matching: set[str] = set()
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"{option} {pattern!r} matches no {kind}; it must match a whole name, as '*.mlp.*' does")
        matching.update(matches)
    return matching


def _quantize(x: Any, format: Format, scale_rule: str | None) -> tuple[QuantizedArray, Error]:
    """One matrix at a time, since a stack of experts is too large to expand."""
    if x.ndim > 2:
        parts, errors = zip(*(_quantize(matrix, format, scale_rule) for matrix in x), strict=True)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *parts), sum(errors, Error())
    q, by_row = jax.device_get(_quantize_matrix(x, format, scale_rule))
    error = Error(*(float(np.square(norms, dtype=np.float64).sum()) for norms in by_row))
    if not math.isfinite(error.of_error + error.of_values):
        raise ValueError(
            "it holds NaN or infinity, which would spread to the rest of a block; leave it out with --exclude"
        )
    return q, error


@functools.partial(jax.jit, static_argnames=("format", "scale_rule"))
def _quantize_matrix(x: Any, format: Format, scale_rule: str | None) -> tuple[QuantizedArray, list[jax.Array]]:
    """And the norms of the rows of its error and of its values."""
    values, axis = (dequantize(x, np.float32), x.axis) if isinstance(x, QuantizedArray) else (x, -1)
    q = quantize(values, format, axis=axis, scale_rule=scale_rule)
    values = values.astype(np.float32)
    return q, [jax.numpy.linalg.norm(each, axis=-1) for each in (dequantize(q, np.float32) - values, values)]
