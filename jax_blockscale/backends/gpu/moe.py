"""This module writes the MoE kernels of cc/kernels/common/moe, which take tokens to their experts and back."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters

MAX_EXPERTS = 4096  # the experts' counts must fit in static shared memory
# Each CTA counts every choice, so there are only enough CTAs to keep memory busy.
_DISPATCH_BLOCKS, _DISPATCH_THREADS = 256, 512
_COMBINE_THREADS, _RUN = 128, 8  # a run is the adjacent features that one thread takes
_VECTOR_BYTES = 16


def dispatch(x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int) -> Kernel:
    """Returns the kernel that sorts the tokens' choices by expert, and copies each token to its choices' rows."""
    (batch, tokens, top_k), features = ids.shape, x.shape[-1]
    vector_bytes = math.gcd(features * x.dtype.itemsize, _VECTOR_BYTES)
    row_vectors, block_tokens = (
        features * x.dtype.itemsize // vector_bytes,
        -(-tokens // max(_DISPATCH_BLOCKS // batch, 1)),
    )
    if experts > MAX_EXPERTS or max(tokens * top_k, block_tokens * row_vectors) > MAX_SIZE:
        raise ValueError(
            f"moe on a GPU takes up to {MAX_EXPERTS} experts and {MAX_SIZE} choices, not {experts} and "
            f"{tokens * top_k} of {features} values each; split the layer"
        )
    blocks, parameters = -(-tokens // block_tokens), Parameters()
    results = (((batch, tokens * top_k, features), x.dtype), ((batch, experts), jnp.int32), (ids.shape, jnp.int32))
    arguments = (
        *map(parameters.operand, (x, ids, offsets)),
        *(parameters.result(jax.ShapeDtypeStruct(*result)) for result in results),
        parameters.struct(
            "Dispatching",
            tokens=tokens,
            top_k=top_k,
            experts=experts,
            row_vectors=row_vectors,
            blocks=blocks,
            block_tokens=block_tokens,
        ),
    )
    unit = f"Word<Vector<u8, {vector_bytes}>>"
    body = f"Dispatch<{MAX_EXPERTS + 1}, {_DISPATCH_THREADS}, {unit}>::run({', '.join(arguments)});"
    return Kernel("jbs_dispatch", ["common/moe/dispatch.cuh"], body, batch * blocks, _DISPATCH_THREADS, parameters)


def combine(rows: jax.Array, row_indices: jax.Array, weights: jax.Array, dtype: np.dtype) -> Kernel:
    """Returns the kernel that gives each token the weighted sum of its experts' results."""
    (batch, tokens, top_k), features, parameters = row_indices.shape, rows.shape[-1], Parameters()
    run = math.gcd(features, _RUN)
    row_blocks = -(-features // run // _COMBINE_THREADS)
    arguments = (
        *map(parameters.operand, (rows, row_indices, weights)),
        parameters.result(jax.ShapeDtypeStruct((batch, tokens, features), dtype)),
        parameters.struct("Combining", tokens=tokens, row_runs=features // run, row_blocks=row_blocks),
    )
    body = f"combine<{top_k}, {run}, {_COMBINE_THREADS}>({', '.join(arguments)});"
    return Kernel(
        "jbs_combine", ["common/moe/combine.cuh"], body, batch * tokens * row_blocks, _COMBINE_THREADS, parameters
    )
