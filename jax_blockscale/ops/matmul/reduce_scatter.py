"""Defines `matmul_reduce_scatter`, which overlaps a matmul over shards of K with the ring that sums its results."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_blockscale import checks
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import FLOAT32
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.matmul.api import multiply
from jax_blockscale.ops.matmul.recipe import Recipe, Training
from jax_blockscale.precision import PrecisionLike

# With fewer rows a matmul's time goes to reading the weight, which two halves would do twice.
_ROWS_FOR_TWO_RINGS = 256


def matmul_reduce_scatter(
    x: ArrayLike | QuantizedArray,
    w: ArrayLike | QuantizedArray,
    axis_name: Hashable,
    *,
    bias: ArrayLike | None = None,
    epilogue: Epilogue | None = None,
    input_format: Format | str | None = None,
    out_dtype: DTypeLike | None = None,
    out_format: Format | str | None = None,
    out_tensor_scale: ArrayLike | str | None = None,
    recipe: Recipe | str | None = None,
    key: jax.Array | None = None,
    precision: PrecisionLike = None,
    split_k: int | None = None,
    implementation: str | None = None,
) -> Any:
    """Inside `shard_map`, sums `x @ w` over shards of K, and leaves each device its own chunk of the rows.

    Float32 partial sums go round a ring, and each is added in the epilogue of the next chunk's matmul.

    Args:
        x: `[..., M, K]`: this device's shard of K. The number of devices must divide M.
        w: `[..., K, N]`: the same shard of K.
        axis_name: the mapped axis over which K is sharded.
        bias: added once, to the summed local rows, `[..., M / devices, N]`.
        epilogue: applied once, to those rows.

    The other arguments are `matmul`'s.

    >>> import jax_blockscale as jbs
    >>> x, w = jnp.ones((2, 32)), jbs.quantize(jnp.ones((32, 1)), "mxfp4", axis=0)
    >>> specs = jax.P(None, "k"), jbs.partition_specs(w, jax.P("k", None))
    >>> mesh = jax.make_mesh((1,), ("k",), (jax.sharding.AxisType.Auto,))
    >>> layer = functools.partial(matmul_reduce_scatter, axis_name="k")
    >>> jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=jax.P("k")))(x, w).tolist()
    [[32.0], [32.0]]
    """
    x, w = arguments.operand(x, "x", contracted=-1), arguments.operand(w, "w", contracted=-2)
    bias = None if bias is None else checks.coefficients(bias, "bias")
    options = arguments.options(x, input_format, precision, split_k, implementation)
    output_spec = OutputSpec.checked(x.dtype, out_dtype, out_format, out_tensor_scale)
    training = Training.checked(recipe, key, {"x": x, "w": w}, input_format)
    check_callable(epilogue)
    devices, own = lax.axis_size(axis_name), lax.axis_index(axis_name)
    if x.ndim < 2 or w.ndim < 2 or x.shape[-2] % devices:
        raise ValueError(
            f"x must be [..., M, K] with M a multiple of the {devices} devices of {axis_name!r}, and w [..., K, N], "
            f"but their shapes are {x.shape} and {w.shape}"
        )
    rows = x.shape[-2] // devices

    def ring(direction: int, first: int, count: int) -> jax.Array | None:
        """Returns the sum of the other devices' partial results for `count` of the local rows, from row `first`."""
        partial, hops = None, [(device, (device + direction) % devices) for device in range(devices)]
        for step in range(1, devices):
            chunk = _rows(x, (own - direction * step) % devices * rows + first, count)
            stream = training and training.with_stream(step, first)
            total = multiply(
                chunk, w, None, functools.partial(_after, partial, None), OutputSpec(FLOAT32), options, stream
            )
            partial = lax.ppermute(total, axis_name, hops)
        return partial

    # A matmul waits for its own ring's hop, so it can overlap only the other ring's.
    half = rows // 2
    rings = [ring(1, 0, rows)] if rows < _ROWS_FOR_TWO_RINGS else [ring(1, 0, half), ring(-1, half, rows - half)]
    others = jnp.concatenate([part for part in rings if part is not None], axis=-2) if devices > 1 else None
    last = functools.partial(_after, others, epilogue)
    return multiply(_rows(x, own * rows, rows), w, bias, last, output_spec, options, training)


def _rows(x: Operand, start: jax.Array, count: int) -> Operand:
    if isinstance(x, QuantizedArray):
        return x[..., start + jnp.arange(count), :]
    return lax.dynamic_slice_in_dim(x, start, count, axis=-2)


def _after(partial: jax.Array | None, epilogue: Epilogue | None, y: jax.Array) -> Any:
    """Adds the other devices' partial sum to `y`, and then applies the user's epilogue."""
    y = y if partial is None else y + partial
    return y if epilogue is None else epilogue(y)
