"""Defines where a model's tensors come from: a checkpoint, or random numbers."""

import functools
import re
import zlib
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp

import jax_blockscale as jbs

Shape = tuple[int, ...]
Tensor = jax.Array | jbs.QuantizedArray

# A model computes RoPE's frequencies itself, and takes the scales of activations and caches from their values.
_UNUSED = re.compile(
    r"rotary_emb\.|(in|out)put_\w*(scale|zero_point)|\b([qkv]|kv|prob|act|activation)_(scale|zero_point)|\.[kv]_bias$"
)
_OTHER_NAMES_OF_SCALES = ("qscale_act", "scale_input", "weight_shape")


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: Shape, is_transposed: bool = False) -> Tensor:
        """Returns a tensor of this shape. With `is_transposed`, a plain one is stored with its last axes swapped."""


class Stored:
    """`Stored` reads a checkpoint's tensors, checks their shapes, and notes which it has read."""

    def __init__(self, checkpoint: jbs.Checkpoint, advance: Callable[[], None]) -> None:
        self._checkpoint, self._advance, self._unread = checkpoint, advance, dict.fromkeys(checkpoint)

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def read(self, name: str, shape: Shape, is_transposed: bool = False) -> Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint has no {name}, which its config calls for")
        tensor = self._checkpoint[name]
        is_transposed &= not isinstance(tensor, jbs.QuantizedArray)
        if tensor.shape != (expected := (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape):
            raise ValueError(f"{name} has the shape {tensor.shape}, but the config calls for {expected}")
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(f"{name} is {tensor.dtype}, and has no scales")
        if name in self._unread:  # calibration reads tensors again
            del self._unread[name]
            self._advance()
        return tensor.mT if is_transposed else tensor

    def check_nothing_is_left(self, layers: int) -> None:
        """Refuses a tensor that the model would leave out of its result, such as a bias that the config denies.

        Layers past the last are for multi-token prediction, and a vision tower has no part in text.
        """
        for name in self._unread:
            layer = re.search(r"\blayers\.(\d+)\.", name)
            is_elsewhere = re.search("vision_tower|multi_modal_projector", name) or (layer and int(layer[1]) >= layers)
            if not (is_elsewhere or _UNUSED.search(name) or name.endswith(_OTHER_NAMES_OF_SCALES)):
                raise ValueError(f"the checkpoint has {name}, which its config gives no place in the model")


class Random:
    """`Random` draws each tensor from the seed and its name, at a size that keeps the activations near 1."""

    def __init__(self, seed: int) -> None:
        self._key = jax.random.key(seed)

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Shape, is_transposed: bool = False) -> Tensor:
        if name.endswith("norm.weight"):
            return jnp.ones(shape, jnp.bfloat16)
        deviation = 0.01 if name.endswith("bias") else 1.0 if "embed" in name else shape[-1] ** -0.5
        return _normal(jax.random.fold_in(self._key, zlib.crc32(name.encode())), shape, deviation)


@functools.partial(jax.jit, static_argnames="shape")
def _normal(key: jax.Array, shape: Shape, deviation: float) -> jax.Array:
    return (deviation * jax.random.normal(key, shape, jnp.float32)).astype(jnp.bfloat16)
