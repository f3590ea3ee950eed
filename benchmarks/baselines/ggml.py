"""Runs ggml's CPU matmul as llama.cpp would, on repacked weights. `make ggml` builds the library."""

import ctypes
import itertools
import os
import pathlib
import sys
from typing import Any, NamedTuple

import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import timing


class Type(NamedTuple):
    """A `Type` is ggml's counterpart of one of our formats."""

    name: str
    number: int  # its `ggml_type`
    flipped_bits: int  # the bits in which a byte of its codes differs from ours


TYPES = {"int4_g32": Type("Q4_0", 2, 0x88), "mxfp4": Type("MXFP4", 39, 0)}
DEFAULT_BUILD = pathlib.Path(__file__).parents[2] / "build/ggml"
BLOCK = 32
_F32, _WARNING = 0, 3  # a `ggml_type` and a `ggml_log_level`
_CONTEXT_BYTES = 1 << 24  # a context holds only descriptions of tensors and graphs
_POINTER, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", _SIZE), ("mem_buffer", _POINTER), ("no_alloc", ctypes.c_bool))


# Each function has its result's type, and then its arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (ctypes.c_char_p,),
    "ggml_log_set": (None, _POINTER, _POINTER),
    "ggml_init": (_POINTER, _InitParams),
    "ggml_new_tensor_2d": (_POINTER, _POINTER, _INT, ctypes.c_int64, ctypes.c_int64),
    "ggml_mul_mat": (_POINTER, _POINTER, _POINTER, _POINTER),
    "ggml_new_graph": (_POINTER, _POINTER),
    "ggml_build_forward_expand": (None, _POINTER, _POINTER),
    "ggml_backend_cpu_init": (_POINTER,),
    "ggml_backend_cpu_reg": (_POINTER,),
    "ggml_backend_cpu_set_n_threads": (None, _POINTER, _INT),
    "ggml_backend_get_device": (_POINTER, _POINTER),
    "ggml_backend_reg_get_proc_address": (_POINTER, _POINTER, ctypes.c_char_p),
    "ggml_backend_buft_name": (ctypes.c_char_p, _POINTER),
    "ggml_backend_alloc_ctx_tensors": (_POINTER, _POINTER, _POINTER),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_POINTER, _POINTER, _POINTER),
    "ggml_backend_buffer_clear": (None, _POINTER, ctypes.c_uint8),
    "ggml_backend_buffer_free": (None, _POINTER),
    "ggml_backend_supports_op": (ctypes.c_bool, _POINTER, _POINTER),
    "ggml_backend_tensor_set": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_backend_tensor_get": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_backend_graph_compute": (_INT, _POINTER, _POINTER),
}


@ctypes.CFUNCTYPE(None, _INT, ctypes.c_char_p, _POINTER)
def _log(level: int, text: bytes, _: Any) -> None:
    """Prints ggml's warnings and errors. By default it also reports each weight that it repacks."""
    if level >= _WARNING:
        sys.stderr.write(text.decode())


def blocks(w: jbs.QuantizedArray) -> np.ndarray:
    """Returns a `[K, N]` weight as ggml's blocks: a scale, and 16 bytes of which byte j has elements j and j + 16."""
    packed = w.T.to_packed()
    data, scales = np.asarray(packed.data) ^ TYPES[w.format].flipped_bits, np.asarray(packed.scales)
    assert scales.dtype in (np.float16, np.uint8)
    codes = np.stack([data & 0xF, data >> 4], axis=-1).reshape(*scales.shape, 2, BLOCK // 2)
    return np.concatenate([scales[..., None].view(np.uint8), codes[..., 0, :] | codes[..., 1, :] << 4], axis=-1)


def rounded_activations(x: np.ndarray) -> np.ndarray:
    """Returns float32 values near `x` that ggml's rounding of activations, to Q8_0, leaves as they are."""
    by_block = np.asarray(x, np.float32).reshape(-1, BLOCK)
    scales = (np.abs(by_block).max(axis=1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    return (np.round(by_block / scales) * scales).reshape(x.shape)


class Ggml:
    """`Ggml` is the library's CPU back end, with a thread for each core. What it allocates lasts until the exit."""

    def __init__(self, build: pathlib.Path) -> None:
        path = build / "bin/libggml-cpu.so"
        if not path.exists():
            raise SystemExit(f"{path} is missing: `make ggml` builds it")
        self.c = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            getattr(self.c, name).restype, getattr(self.c, name).argtypes = result, arguments
        self.c.ggml_log_set(_log, None)
        self.version: str = self.c.ggml_version().decode()
        self.backend = self.c.ggml_backend_cpu_init()
        self.c.ggml_backend_cpu_set_n_threads(self.backend, len(os.sched_getaffinity(0)))

    def context(self) -> int:
        return int(self.c.ggml_init(_InitParams(_CONTEXT_BYTES, None, True)))

    def repacking_buffer_type(self, ggml_type: int, k: int, n: int) -> int:
        """Returns llama.cpp's choice for a weight: the first extra buffer type from which ggml can multiply."""
        c = self.c
        address = c.ggml_backend_reg_get_proc_address(c.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        extra_types = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)(address)
        for buffer_type in extra_types(c.ggml_backend_get_device(self.backend)):
            if buffer_type is None:  # the end of the list
                break
            context = self.context()
            w = c.ggml_new_tensor_2d(context, ggml_type, k, n)
            buffer = c.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            product = c.ggml_mul_mat(context, w, c.ggml_new_tensor_2d(context, _F32, k, 1))
            is_supported = c.ggml_backend_supports_op(self.backend, product)
            c.ggml_backend_buffer_free(buffer)
            if is_supported:
                return int(buffer_type)
        raise SystemExit("this build of ggml repacks no such weight; `make ggml` builds one for this CPU")


class Layers:
    """`Layers` holds copies of a square weight in ggml's memory."""

    def __init__(self, ggml: Ggml, w: jbs.QuantizedArray, count: int) -> None:
        c, context, data, ggml_type = ggml.c, ggml.context(), blocks(w), TYPES[w.format].number
        buffer_type = ggml.repacking_buffer_type(ggml_type, *w.shape)
        self.ggml, self.nbytes, self.buffer_name = ggml, data.nbytes, c.ggml_backend_buft_name(buffer_type).decode()
        self.weights = [c.ggml_new_tensor_2d(context, ggml_type, *w.shape) for _ in range(count)]
        if not c.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type):
            raise MemoryError("ggml could not allocate the weights")
        for weight in self.weights:
            c.ggml_backend_tensor_set(weight, data.ctypes.data, 0, data.nbytes)

    def graph(self, x: np.ndarray, is_chain: bool) -> timing.Graph:
        """Chains the layers on float32 `x`, each fed by the one before. Otherwise the layers take turns."""
        c, backend, context = self.ggml.c, self.ggml.backend, self.ggml.context()
        chains = [self.weights] if is_chain else [[weight] for weight in self.weights]
        source = c.ggml_new_tensor_2d(context, _F32, *x.shape[::-1])

        def multiply(rows: int, weight: int) -> int:
            return int(c.ggml_mul_mat(context, weight, rows))

        values = [list(itertools.accumulate(chain, multiply, initial=source)) for chain in chains]
        graphs = [c.ggml_new_graph(context) for _ in chains]
        for graph, (*_, last) in zip(graphs, values, strict=True):
            c.ggml_build_forward_expand(graph, last)
        if not (buffer := c.ggml_backend_alloc_ctx_tensors(context, backend)):
            raise MemoryError("ggml could not allocate the activations")
        c.ggml_backend_buffer_clear(buffer, 0)  # so that no timed call waits for fresh pages
        c.ggml_backend_tensor_set(source, x.ctypes.data, 0, x.nbytes)
        cycle = itertools.cycle(graphs)

        def compute(graph: int) -> None:
            if status := c.ggml_backend_graph_compute(backend, graph):
                raise RuntimeError(f"ggml's graph failed with status {status}")

        def first_output() -> np.ndarray:
            compute(graphs[0])
            result = np.empty_like(x)
            c.ggml_backend_tensor_get(values[0][1], result.ctypes.data, 0, result.nbytes)
            return result

        return timing.Graph(len(chains[0]), lambda: compute(next(cycle)), lambda: None, first_output)
