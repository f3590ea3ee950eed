"""This module writes the MoE kernels of cc/kernels/common/moe, which take tokens to their experts and back."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel, Parameters
from jax_blockscale.reference.routing import TopK

MAX_EXPERTS = 4096  # the experts' counts must fit in static shared memory
# Each CTA counts every choice, so there are only enough CTAs to keep memory busy.
_DISPATCH_BLOCKS, _DISPATCH_THREADS = 256, 512
_COMBINE_THREADS, _RUN = 128, 8  # a run is the adjacent features that one thread takes
_VECTOR_BYTES = 16
_MAX_ROUTED_TOKENS, _MAX_ROUTED_EXPERTS, _MAX_ROUTED_TOP_K = 64, 1024, 32  # a warp holds one token's logits and choices


def routing_unsupported_reason(logits: jax.Array, choice: TopK) -> str | None:
    """Returns why the dispatch kernel is not to choose the experts for these `[batch, tokens, E]` logits, or None."""
    batch, tokens, experts = logits.shape
    if batch > 1 or tokens > _MAX_ROUTED_TOKENS or experts > _MAX_ROUTED_EXPERTS or choice.count > _MAX_ROUTED_TOP_K:
        return "each CTA routes every token, which suits only a few"
    return None


def dispatch(x: jax.Array, ids: jax.Array, offsets: jax.Array, experts: int, choice: TopK | None = None) -> Kernel:
    """Returns the kernel that sorts the tokens' choices by expert, and copies each token to its choices' rows.

    With a `choice`, `ids` are a router's logits instead, and the ids and the weights are two more results.
    """
    (batch, tokens, features), top_k = x.shape, ids.shape[-1] if choice is None else choice.count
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
    choices = (batch, tokens, top_k)
    results = (((batch, tokens * top_k, features), x.dtype), ((batch, experts), jnp.int32), (choices, jnp.int32))
    arguments = [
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
    ]
    headers = ["common/moe/dispatch.cuh"]
    if choice is not None:
        outputs = (parameters.result(jax.ShapeDtypeStruct(choices, dtype)) for dtype in (jnp.int32, jnp.float32))
        sizes = f"{ids.shape[-1]}, {top_k}, {int(choice.normalizes)}, {_MAX_ROUTED_TOKENS * top_k}, {_DISPATCH_THREADS}"
        arguments[1] = f"choose_experts<{sizes}>({arguments[1]}, {', '.join(outputs)}, {parameters.integer(tokens)})"
        headers.append("common/moe/top_k.cuh")
    unit = f"Word<Vector<u8, {vector_bytes}>>"
    body = f"Dispatch<{MAX_EXPERTS + 1}, {_DISPATCH_THREADS}, {unit}>::run({', '.join(arguments)});"
    return Kernel("jbs_dispatch", headers, body, batch * blocks, _DISPATCH_THREADS, parameters).overlapping()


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
    ).overlapping()
