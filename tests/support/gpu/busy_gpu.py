"""Keeps a GPU busy beside JAX, whose own work all goes through one stream."""

import concurrent.futures
import contextlib
import ctypes
import threading

from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.device import local_gpu

_BYTES, _THREADS = 1 << 27, 512
_SOURCE = """
extern "C" __global__ void churn(unsigned* words, unsigned count) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) words[i] += i;
}
"""


@contextlib.contextmanager
def busy_gpu():
    """Runs a kernel on another stream that takes a changing share of the SMs, and sweeps through L2."""
    started, is_over = threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        job = pool.submit(_churn, started, is_over)
        job.add_done_callback(lambda _: started.set())
        started.wait()
        try:
            yield
        finally:
            is_over.set()
        job.result()


def _churn(started, is_over):
    from cuda.bindings import driver

    def checked(outcome):
        assert outcome[0] == driver.CUresult.CUDA_SUCCESS, outcome[0]
        return outcome[-1]

    gpu, device = local_gpu(), checked(driver.cuDeviceGet(0))
    with contextlib.ExitStack() as stack:
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        stack.callback(driver.cuDevicePrimaryCtxRelease, device)
        module = checked(driver.cuModuleLoadData(compiler.cubin(_SOURCE, "sm_{}{}".format(*gpu.capability))))
        stack.callback(driver.cuModuleUnload, module)
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        stack.callback(driver.cuStreamDestroy, stream)
        words = checked(driver.cuMemAlloc(_BYTES))
        stack.callback(driver.cuMemFree, words)

        kernel = checked(driver.cuModuleGetFunction(module, b"churn"))
        arguments = (int(words), _BYTES // 4), (ctypes.c_void_p, ctypes.c_uint)
        while not is_over.is_set():
            for blocks in (gpu.multiprocessors // 3, gpu.multiprocessors, 3 * gpu.multiprocessors):
                checked(driver.cuLaunchKernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0))
            started.set()
            checked(driver.cuStreamSynchronize(stream))
