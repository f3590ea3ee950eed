"""Defines the rotary position embedding (RoPE), and the ways in which configs stretch it for long contexts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.models.settings import Settings

_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
# Within the context, "dynamic" scaling changes nothing.
_OWN_KEYS = {
    "default": {"factor"},
    "dynamic": {"factor"},
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",
    },
}


@dataclasses.dataclass(frozen=True)
class Rope:
    """A `Rope` rotates channel i of a head with channel i + size / 2, by an angle that grows with the position."""

    frequencies: tuple[float, ...]
    context: int  # the most positions that the model was made for
    gain: float = 1.0  # on the rotated channels
    softmax_gain: float = 1.0  # on the attention logits, which only DeepSeek applies

    @classmethod
    def of(cls, settings: Settings, size: int, own: Settings | None = None) -> Self:
        """Reads RoPE's `own` keys, which by default are `rope_scaling`, or else `rope_parameters`."""
        own = own or settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
        kind = own.choice("rope_type" if "rope_type" in own.values else "type", _OWN_KEYS, "default")
        for key in sorted(own.values.keys() - _COMMON_KEYS - _OWN_KEYS[kind]):
            own.refuse(key, f"{kind} RoPE does not apply that")
        for each in settings, own:
            each.require(partial_rotary_factor=1)
        if size % 2:
            settings.refuse("head_dim", f"RoPE needs an even number of channels, not {size}")

        theta = own.number("rope_theta", settings.get("rope_theta", 10000.0))
        frequencies, context = theta ** (-np.arange(0, size, 2) / size), settings.integer("max_position_embeddings")
        if kind == "default":
            own.require(factor=1)
        if kind in ("default", "dynamic"):
            return cls(tuple(frequencies.tolist()), context)
        if kind == "linear":
            return cls(tuple((frequencies / own.number("factor")).tolist()), context)

        # Both other kinds slow down the channels that rotate few times in the context that the model first had.
        key = "original_max_position_embeddings"
        original = settings.integer(key) if settings.get(key) else own.integer(key, context)
        factor = own.number("factor", context / original if kind == "yarn" else None)
        rotations = original * frequencies / (2 * math.pi)
        if kind == "llama3":
            slowed = np.interp(rotations, [own.number("low_freq_factor"), own.number("high_freq_factor")], [1, 0])
            gains = 1.0, 1.0
        else:
            slowed, gains = _yarn_ramp(own, rotations[0], theta, size), _yarn_gains(own, factor)
            context = max(context, int(original * factor))
        return cls(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), context, *gains)

    def __call__(self, x: jax.Array, positions: jax.Array, in_pairs: bool = False) -> jax.Array:
        """Rotates `[batch, tokens, heads, size]` by `[batch, tokens]` positions. `in_pairs`, neighbours go together."""
        frequencies = np.outer([-1, 1], self.frequencies).astype(np.float32)  # the sign of the sine, for each half
        frequencies, axis = (frequencies.T, -1) if in_pairs else (frequencies, -2)
        angles = positions[..., None, None, None].astype(jnp.float32) * frequencies[None, None, None]
        halves = x.reshape(*x.shape[:-1], *frequencies.shape)
        return self.gain * (halves * jnp.cos(angles) + jnp.flip(halves, axis) * jnp.sin(angles)).reshape(x.shape)

    def epilogue(self, positions: jax.Array, heads: int, other_heads: int) -> Callable[[jax.Array], jax.Array]:
        """Returns the epilogue that rotates neighbouring columns of the first `heads`, and leaves the others."""
        is_rotated = np.arange(heads + other_heads)[:, None] < heads
        frequencies = (is_rotated * np.array(self.frequencies, np.float32)).reshape(1, 1, -1)
        gains = np.where(is_rotated, np.float32(self.gain), 1).repeat(len(self.frequencies)).reshape(1, 1, -1)
        angles = positions[..., None].astype(jnp.float32) * frequencies
        cos, sin = gains * jnp.cos(angles), gains * jnp.sin(angles)

        def rotate(y: jax.Array) -> jax.Array:
            a, b = y[..., ::2], y[..., 1::2]
            return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(y.shape)

        return rotate


def _yarn_ramp(own: Settings, most_rotations: float, theta: float, size: int) -> np.ndarray:
    """Returns how far YaRN slows each pair of channels, from 0 to 1."""
    limits = own.number("beta_fast", 32), own.number("beta_slow", 1)
    first, last = (size / 2 * math.log(most_rotations / limit, theta) for limit in limits)
    if own.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_gains(own: Settings, factor: float) -> tuple[float, float]:
    """Returns YaRN's gain on the rotated channels, and that on the attention logits."""

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    rotated, every = (own.number(key) if own.get(key) else 0 for key in ("mscale", "mscale_all_dim"))
    default = gain(rotated) / gain(every) if rotated and every else gain(1)
    return own.number("attention_factor", default), gain(every) ** 2
