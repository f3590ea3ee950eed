"""This module declares the types of cc/kernels/common/attention/row_writers.cuh, which store new keys and values."""

import jax

from jax_blockscale.array.packed import pad_to
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention import rotation
from jax_blockscale.backends.gpu.kernel import Parameters
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.formats import SPECS
from jax_blockscale.problems.attention import KVArray

_WARP = 32
_SHORT_RUN, _LONG_RUN = 8, 16  # a lane's channels: it has a long run only where a warp's short ones would not do
MAX_WIDTH = _WARP * _LONG_RUN


def width(kv: KVArray) -> int:
    """Returns the number of codes that one head of a token takes."""
    return SPECS[kv.format].capacity(kv.shape[-1]) if isinstance(kv, QuantizedArray) else kv.shape[-1]


def lanes(keys: KVArray, values: KVArray) -> int:
    """Returns the number of lanes that share one head of a token, which is a power of two."""
    runs = ceil_div(max(width(keys), width(values)), _SHORT_RUN)
    return min(1 << (runs - 1).bit_length(), _WARP)


def new_rows(
    parameters: Parameters,
    name: str,
    lanes: int,
    kv: KVArray,
    x: jax.Array,
    channels: slice = slice(None),
    gain: jax.Array | None = None,
) -> str:
    """Returns the `NewRows` that stores some `channels` of `x` in `kv`, whose leaves become the kernel's results.

    With a `gain`, the rows are keys that it conditions.
    """
    start, end, _ = channels.indices(x.shape[-1])
    if any(n % _LONG_RUN for n in (start, end, x.shape[-1])):
        x = pad_to(x[..., channels], round_up(end - start, _LONG_RUN))
        start, end = 0, x.shape[-1]
    leaves = ", ".join(parameters.updated(leaf, f"{name}{i}")[1] for i, leaf in enumerate(jax.tree.leaves(kv)))
    if isinstance(kv, QuantizedArray):
        writer = f"QuantizedWriter<{width(kv)}, {cpp.default_quantizing(SPECS[kv.format])}>"
    else:
        writer = f"PlainWriter<{width(kv)}, {kv.dtype.name}>"
    (tokens, heads, size), rotating = x.shape[-3:], rotation.declare(parameters, gain, divides=True)
    type = f"NewRows<{lanes}, {x.dtype.name}, {heads}, {start}, {end - start}, {size}, {writer}, {rotating.type}>"
    members = parameters.pitched_operand(x, heads * size), f"{{{leaves}}}", str(rotating), parameters.integer(tokens)
    return f"{type}{{{', '.join(members)}}}"
