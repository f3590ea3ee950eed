"""Implements `load`, which reads a checkpoint onto devices."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.contents import contents
from jax_blockscale.checkpoints.errors import about
from jax_blockscale.checkpoints.files.hub import Source
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.ops.placement import partition_specs, regrouped_for
from jax_blockscale.progress import progress_bar

ShardingOf = Callable[[str, tuple[int, ...]], Sharding | None]


def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    shardings: Sharding | Mapping[str, Sharding | None] | ShardingOf | None = None,
    progress: bool | None = None,
) -> dict[str, jax.Array | QuantizedArray]:
    """Reads a checkpoint one tensor at a time, keeping quantized weights packed, bit for bit.

    A quantized weight comes back with its scales as one `[..., N, K]` array, named `<module>.weight` (for gpt-oss,
    the name without `_blocks`; for GGUF, the tensor's name). Other tensors come back as stored, and GGUF's
    types other than MXFP4, NVFP4, Q4_0 and Q8_0 as bfloat16.

    Args:
        source: a folder, a `.safetensors` or `.gguf` file, an index, or a hub id such as "openai/gpt-oss-20b".
        revision: a hub repository's branch, tag or commit.
        subfolder: the checkpoint's folder within the repository or folder, such as "transformer".
        shardings: one for all tensors, a mapping from names, or a function of a name and a shape. They describe
            the shapes that are returned. A tensor that is given none goes to the default device.
        progress: whether to show a bar on stderr; by default, if that is a terminal.

    >>> import tempfile, jax_blockscale as jbs
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jbs.save(folder, {"up.weight": jbs.quantize(np.ones((8, 64), np.float32), "mxfp4")})
    ...     load(folder)
    {'up.weight': QuantizedArray(mxfp4, shape=(8, 64), axis=-1, dtype=float32, nbytes=272)}
    """
    if not (shardings is None or isinstance(shardings, Sharding | Mapping) or callable(shardings)):
        raise TypeError(f"shardings must be a Sharding, a mapping from names or a function, not {shardings!r}")
    entries = contents(Source(source, revision, subfolder).local_path(progress=progress))
    sharding_of = _as_function(shardings, entries)
    placements = {}
    for name, entry in entries.items():
        sharding = sharding_of(name, entry.type.shape)
        with about(name):
            entries[name] = _regrouped(entry, sharding)
            placements[name] = _leaf_shardings(entries[name].type, sharding)

    tensors = {}
    with progress_bar("Loading", sum(entry.nbytes for entry in entries.values()), progress) as advance:
        for name, entry in entries.items():
            with about(name):
                # Waiting frees this tensor's host memory before the next is read.
                tensors[name] = jax.block_until_ready(jax.tree.map(put, entry.read(), placements[name]))
            advance(entry.nbytes)
    return tensors


def _as_function(shardings: Any, entries: dict[str, Entry]) -> ShardingOf:
    if isinstance(shardings, Mapping):
        if unknown := [str(name) for name in shardings if name not in entries]:
            raise ValueError(f"shardings names tensors that the checkpoint does not have: {', '.join(unknown)}")
        return lambda name, shape: shardings.get(name)
    return shardings if callable(shardings) else lambda name, shape: shardings


def _regrouped(entry: Entry, sharding: Any) -> Entry:
    """Returns an entry whose leaves have the axes that `sharding` cuts, as `device_put` would store it."""
    if not (entry.is_quantized and storage.has_view(entry.type) and isinstance(sharding, NamedSharding)):
        return entry
    regroup = functools.partial(regrouped_for, sharding=sharding)
    return entry._replace(type=jax.eval_shape(regroup, entry.type), read=lambda: regroup(entry.read()))


def _leaf_shardings(type: Any, sharding: Sharding | None) -> Any:
    """Returns a tree like `type` of shardings, each of which divides its leaf."""
    if sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(f"its sharding must be a jax.sharding.Sharding or None, not {sharding!r}")
    if sharding is None or (sharding.is_fully_replicated and not isinstance(sharding, NamedSharding)):
        return jax.tree.map(lambda _: sharding, type)
    shardings = partition_specs(type, sharding)  # type: ignore[arg-type]
    jax.tree.map(lambda leaf, own: own.shard_shape(leaf.shape), type, shardings)
    return shardings


def put(array: np.ndarray, sharding: Sharding | None = None) -> jax.Array:
    """Moves one leaf of a tensor from the host to its shards, or else to the default device."""
    array = _with_canonical_dtype(array)
    if sharding is None:
        return jax.device_put(array)
    # Unlike `device_put`, this does not gather the processes' copies to compare them.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index], array.dtype)


def _with_canonical_dtype(array: np.ndarray) -> np.ndarray:
    """Narrows a 64-bit array to the dtype that JAX would give it, and raises if that changes a value."""
    if (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if not np.array_equal(narrow, array, equal_nan=True):
        raise ValueError(f"its {array.dtype} values do not fit in {dtype}; set JAX_ENABLE_X64=1 to load them")
    return narrow
