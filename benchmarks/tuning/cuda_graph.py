"""Runs a planned kernel in a CUDA graph of its own, since XLA would be slow to compile thousands of candidates."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from jax_blockscale.backends.gpu.kernel import Kernel, TensorMap
from jax_blockscale.backends.gpu.launch import CompiledKernel

_ELEMENTS = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}
_TENSOR_MAP_BYTES = 128
_loaded: dict[bytes, Any] = {}


class Graph:
    """A `Graph` calls a kernel once for each list of addresses: those of its operands, and then of its results."""

    def __init__(self, compiled: CompiledKernel, calls: Sequence[Sequence[int]]) -> None:
        kernel = compiled.kernel
        self.calls, self._stream = len(calls), torch.cuda.current_stream().cuda_stream
        graph, last = _checked(driver.cuGraphCreate(0)), list[Any]()
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes = _function(*compiled), kernel.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = kernel.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = kernel.threads, 1, 1
        buffers, maps = [*kernel.parameters.operands, *kernel.parameters.results], dict[Any, bytes]()
        for addresses in calls:
            views = [(view, addresses[buffers.index(view.buffer)]) for view in kernel.parameters.tensor_maps.values()]
            maps |= {key: _encoded(*key) for key in views if key not in maps}
            arguments = [
                np.frombuffer(b"".join(maps[key] for key in views), np.uint8),
                *np.array(addresses, np.uint64)[:, None],
                np.array(kernel.parameters.words, np.int32),
            ]
            pointers = np.array([argument.ctypes.data for argument in arguments], np.uint64)
            node.kernelParams = pointers.ctypes.data
            last = [_checked(driver.cuGraphAddKernelNode(graph, last, len(last), node))]
        self._graph = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))

    def start(self) -> None:
        _checked(driver.cuGraphLaunch(self._graph, self._stream))

    def __del__(self) -> None:
        driver.cuGraphExecDestroy(self._graph)


def microseconds(graphs: Sequence[Graph], rounds: int) -> list[float]:
    """Returns each graph's median time per call, over rounds that interleave them and never let the GPU idle."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds * len(graphs) + 1)]
    for graph in graphs:
        graph.start()
    events[0].record()
    for graph, event in zip([*graphs] * rounds, events[1:], strict=True):
        graph.start()
        event.record()
    events[-1].synchronize()
    times = np.reshape([start.elapsed_time(end) for start, end in itertools.pairwise(events)], (rounds, -1))
    return [1e3 * float(ms) / graph.calls for ms, graph in zip(np.median(times, axis=0), graphs, strict=True)]


def _function(kernel: Kernel, cubin: bytes) -> Any:
    if cubin not in _loaded:
        module = _checked(driver.cuModuleLoadData(cubin))
        function = _loaded[cubin] = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return _loaded[cubin]


def _encoded(view: TensorMap, address: int) -> bytes:
    """Returns the bytes of a `CUtensorMap`. It must match `Encode` in cc/launcher/cuda.cc."""
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            _ELEMENTS[view.element_bytes],
            len(view.sizes),
            address + view.start * view.element_bytes,
            [driver.cuuint64_t(size) for size in view.sizes],
            [driver.cuuint64_t(stride * view.element_bytes) for stride in view.strides[1:]],
            [driver.cuuint32_t(size) for size in view.box],
            [driver.cuuint32_t(1) for _ in view.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{view.box[0] * view.element_bytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver gave {outcome[0].name}")
    return outcome[-1]
