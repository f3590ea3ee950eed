"""This module emits the custom call that runs compiled kernels through a generic launcher in cc/launcher."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_blockscale.backends.gpu.kernel import Buffer, Kernel, Result


class CompiledKernel(NamedTuple):
    kernel: Kernel
    binary: bytes  # a cubin, or AMD's code object


def custom_call(target: str, compiled: Sequence[CompiledKernel], uses_pdl: bool) -> Sequence[jax.Array]:
    """Runs the kernels in order, in one call, and returns the results of the one that `has_outputs`.

    By default that is the last that has any results. A kernel may go on writing an earlier one's. With `uses_pdl`, each
    kernel may start before the one before it ends, by programmatic dependent launch (PDL).
    """
    kernels = [each.kernel for each in compiled]
    arrays = [x for kernel in kernels for x in kernel.parameters.operands.values() if not isinstance(x, Result)]
    results = [result for kernel in kernels for result in kernel.results]

    attributes: dict[str, Any] = {"kernels": np.int64(len(kernels))}
    aliases: dict[int, int] = {}
    array_indices = iter(range(len(arrays)))
    for order, (kernel, binary) in enumerate(compiled):
        # The launcher numbers the call's buffers: first its operands, and then its results.
        buffers = [
            len(arrays) + results.index(x) if isinstance(x, Result) else next(array_indices)
            for x in (*kernel.parameters.operands.values(), *kernel.results)
        ]
        for operand, result in kernel.parameters.aliases.items():
            aliases[buffers[operand]] = results.index(kernel.results[result])
        own = _attributes(kernel, binary, buffers, uses_pdl)
        attributes |= {f"{name}{order}": value for name, value in own.items()}

    every_buffer: list[Buffer] = [*arrays, *results]
    sizes = np.array([x.size * x.dtype.itemsize for x in every_buffer], np.int64)
    call = jax.ffi.ffi_call(target, [result.type for result in results], input_output_aliases=aliases)
    written = call(*arrays, buffer_bytes=sizes, **attributes)
    returned = max(reversed(kernels), key=lambda kernel: (kernel.has_outputs, bool(kernel.results))).results
    # Without the barrier, XLA runs the kernel twice, once on a copy of the weight, where a `scan` both stacks a result
    # and goes on to use it.
    return jax.lax.optimization_barrier([written[results.index(result)] for result in returned])


def _attributes(kernel: Kernel, binary: bytes, buffers: Sequence[int], uses_pdl: bool) -> dict[str, Any]:
    """Returns what `Launch` in cc/launcher/plan.h reads. Exported programs hold these names."""
    parameters = kernel.parameters
    names = [*parameters.operands, *parameters.results]
    return {
        "name": kernel.name,
        "cubin": binary,
        # The launcher loads a kernel, and reserves its shared memory, once for each digest.
        "digest": f"{hashlib.sha256(binary).hexdigest()}-{kernel.shared_bytes}",
        "threads": np.int64(kernel.threads),
        "shared_bytes": np.int64(kernel.shared_bytes),
        "can_overlap": uses_pdl,
        "makes_room": kernel.max_carveout,
        "grid": np.array(kernel.grid, np.int64),
        "tensor_maps": np.array(
            [word for each in parameters.tensor_maps.values() for word in each.encode(names)], np.int64
        ),
        "buffers": np.array(buffers, np.int64),
        "scalars": np.array(parameters.words, np.int32),
    }
