"""These functions check a caller's NVFP4 tensor scale, and broadcast it to one value for each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale import checks
from jax_blockscale.formats import SPECS, Format


def refuse_unused_tensor_scale(tensor_scale: Any, format: Format) -> None:
    if tensor_scale is not None and not SPECS[format].has_tensor_scale:
        raise ValueError(f"tensor_scale is for nvfp4 only, but the format is {format}")


def is_given(tensor_scale: Any) -> bool:
    """Tells whether `tensor_scale` holds values, as opposed to None or "row", which ask to compute them."""
    return tensor_scale is not None and not isinstance(tensor_scale, str)


def check_tensor_scale(tensor_scale: Any, argument: str = "tensor_scale") -> None:
    """Checks a tensor scale to quantize with: None, "row", or positive finite values to divide by."""
    if isinstance(tensor_scale, str) and tensor_scale != "row":
        raise ValueError(f'{argument}={tensor_scale!r} must be "row", a number, an array or None')
    if is_given(tensor_scale) and not isinstance(tensor_scale, jax.core.Tracer):
        checks.array(tensor_scale, argument)
        values = np.asarray(tensor_scale, np.float32)
        if not np.all((values > 0) & np.isfinite(values)):
            raise ValueError(f"{argument} must be positive and finite, not {tensor_scale}")


def tensor_scale_per_row(tensor_scale: Any, rows_shape: tuple[int, ...], argument: str = "tensor_scale") -> jax.Array:
    """Broadcasts a scalar, a value for each matrix or a value for each row to `rows_shape`, `[..., rows]`."""
    scale = checks.array(tensor_scale, argument).astype(jnp.float32)
    given = scale.shape
    if scale.size == 1:
        scale = scale.reshape((1,) * len(rows_shape))
    elif scale.ndim == len(rows_shape) - 1:
        scale = scale[..., None]
    elif scale.ndim == len(rows_shape) + 1 and given[-1] == 1:
        scale = scale[..., 0]
    if scale.ndim != len(rows_shape) or any(n not in (1, m) for n, m in zip(scale.shape, rows_shape, strict=True)):
        raise ValueError(
            f"{argument} has shape {given}; give a scalar, one for each matrix {rows_shape[:-1]} "
            f"or one for each row {rows_shape}"
        )
    return jnp.broadcast_to(scale, rows_shape)
