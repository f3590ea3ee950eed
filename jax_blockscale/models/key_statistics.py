"""Defines `KeyStatistics`, which conditions the keys of a model's 4-bit caches, and is saved beside its weights.

RoPE turns a key's slow channels very little over 512 positions, and all the way over 8192. So statistics that help a
short sequence would harm a long one, and each capacity of a cache has its own, over all its positions. Keys are not
centred, which gains little in a short sequence and loses more in a long one.
"""

import dataclasses
import functools
import io
import zipfile
from pathlib import Path

import jax
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.models.layers.columns import in_pairs
from jax_blockscale.models.layers.rope import Rope

FILE = "key_conditioning.npz"


@dataclasses.dataclass(frozen=True, eq=False)
class KeyStatistics:
    """`KeyStatistics` holds the keys' gains, `[capacities, layers, kv_heads, head_dim]`.

    It is no pytree, so that its array is not passed to every step of decoding.
    """

    gain: np.ndarray

    @classmethod
    def read(cls, folder: Path, shape: tuple[int, int, int]) -> "KeyStatistics | None":
        """Reads the statistics in a checkpoint's folder, if it has any."""
        if not (path := folder / FILE).exists():
            return None
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                gain = arrays["gain"].astype(np.float32)
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged ({error}); calibrate again, or remove it") from error
        if gain.shape[1:] != shape or not (np.isfinite(gain) & (gain > 0)).all():
            raise ValueError(f"{path} does not hold statistics for keys of {shape}; calibrate again, or remove it")
        return cls(gain)

    def conditioning(self, layer: int, capacity: int, is_in_pairs: bool = False) -> jbs.KeyConditioning:
        """Returns the statistics for a sequence of up to `capacity` tokens. Past the last capacity, it only rotates."""
        if (index := len(_capacities(capacity)) - 1) >= len(self.gain):
            return jbs.KeyConditioning()
        gain = self.gain[index, layer]
        return jbs.KeyConditioning(gain=in_pairs(gain, gain.shape[-1]) if is_in_pairs else gain)

    def files(self) -> dict[str, bytes]:
        np.savez(file := io.BytesIO(), gain=self.gain)
        return {FILE: file.getvalue()}


def fit(query: np.ndarray, key: np.ndarray, rope: Rope, context: int) -> np.ndarray:
    """Returns `[capacities, kv_heads, head_dim]` gains, from one layer's queries and keys before RoPE."""
    places = np.random.default_rng(0).permutation(key.shape[1])[None] / key.shape[1]
    turned = (_turned(rope, query, key, (places * capacity).astype(np.int32)) for capacity in _capacities(context))
    return np.array([jbs.KeyConditioning.fit([each]).gain for each in turned])


def _capacities(most: int) -> list[int]:
    """Returns 512 and its doublings, up to the first that holds `most` tokens."""
    return [512 << power for power in range(((most - 1) // 512).bit_length() + 1)]


@functools.partial(jax.jit, static_argnames="rope")
def _turned(rope: Rope, query: jax.Array, key: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    return rope(query, positions), rope(key, positions)
