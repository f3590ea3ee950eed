"""This module declares the types of cc/kernels/common/attention/rotation.cuh, which condition keys and queries."""

import jax

from jax_blockscale.backends.gpu.cpp import Object
from jax_blockscale.backends.gpu.kernel import Parameters

SIZES = (32, 64, 128, 256)  # a kernel rotates whole heads of these sizes


def declare(parameters: Parameters, gain: jax.Array | None, divides: bool) -> Object:
    if gain is None:
        return Object("NoRotation", "")
    return Object(f"Rotation<{gain.shape[-1]}, {int(divides)}>", parameters.operand(gain))
