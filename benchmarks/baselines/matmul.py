"""Defines the contenders for a dense matmul: ours, JAX's, cuBLAS's and Humming's."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

import jax_blockscale as jbs
from benchmarks.harness import timing


class Contender:
    """A `Contender` multiplies 16-bit activations by one weight. With an `input_format`, it quantizes them first."""

    dtype: Any = jnp.bfloat16  # the activations are cast to this before the timing
    input_format: str | None = None
    values: torch.Tensor  # the [N, K] weight that it really multiplies by

    def compile(self, x: jax.Array) -> None:
        """Does the slow part of `graph`. It is safe to run on several threads."""

    def graph(self, x: jax.Array) -> timing.Graph:
        raise NotImplementedError

    def expected(self, x: jax.Array) -> torch.Tensor:
        x = x if self.input_format is None else jbs.dequantize(jbs.quantize(x, self.input_format), jnp.float32)
        return torch.from_dlpack(x).float() @ self.values.float().T


class _Copies:
    """`_Copies` holds enough copies of one weight to overflow L2."""

    def __init__(self, make: Callable[[], Any], weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        self._all = [make() for _ in range(timing.weight_copies(weight_bytes))]

    def cycled_with(self, x: jax.Array) -> list[Any]:
        return self._all[: timing.weight_copies(self._weight_bytes, len(x))]


def _values(q: jbs.QuantizedArray) -> torch.Tensor:
    return torch.from_dlpack(jbs.dequantize(q, jnp.float32))


class _InJax(Contender):
    def __init__(self, weight: Any, weight_bytes: int) -> None:
        self._copies = _Copies(lambda: jax.tree.map(jnp.copy, weight), weight_bytes)
        self._graphs: dict[int, timing.Graph] = {}

    def before_timing(self, x: jax.Array) -> Any:
        """Returns the activations as the timed calls take them."""
        return x.astype(self.dtype) if self.input_format is None else jbs.quantize(x, self.input_format)

    def matmul(self, x: Any, weight: Any) -> jax.Array:
        raise NotImplementedError

    def compile(self, x: jax.Array) -> None:
        self._graphs[len(x)] = timing.jax_graph(self.matmul, self.before_timing(x), self._copies.cycled_with(x))

    def graph(self, x: jax.Array) -> timing.Graph:
        return self._graphs[len(x)]


class Ours(_InJax):
    """`Ours` is `jbs.matmul` on a prepared weight. With an `input_format`, x is quantized before the timing."""

    def __init__(
        self,
        weight: jax.Array,
        format: str,
        input_format: str | None = None,
        implementation: str = "sm90",
        dtype: Any = jnp.bfloat16,
        scale_dtype: Any = None,
    ) -> None:
        q = jbs.quantize(weight.astype(scale_dtype or dtype), format)
        q = jbs.prepare(q, input_format=input_format, target=implementation)
        self._implementation, self.dtype = implementation, dtype
        super().__init__(q.T, q.nbytes)
        self.input_format, self.values = input_format, _values(q)

    def matmul(self, x: Any, weight: jbs.QuantizedArray) -> jax.Array:
        return jbs.matmul(x, weight, implementation=self._implementation)


class OursQuantizing(Ours):
    """`OursQuantizing` is `jbs.matmul` with x quantized in every timed call."""

    def before_timing(self, x: jax.Array) -> jax.Array:
        return x

    def matmul(self, x: Any, weight: jbs.QuantizedArray) -> jax.Array:
        return jbs.matmul(x, weight, input_format=self.input_format, implementation=self._implementation)


class ScaledDot(_InJax):
    """`ScaledDot` is `lax.scaled_dot`, JAX's own block-scaled matmul."""

    def __init__(self, weight: jax.Array, format: str, input_format: str | None = None) -> None:
        q = jbs.quantize(weight, format)
        # XLA expands the weight to bfloat16, so that is the size that must overflow L2.
        super().__init__(self._operand(q), weight.nbytes)
        self.input_format, self.values = input_format, _values(q)

    def before_timing(self, x: jax.Array) -> Any:
        return (x, None) if self.input_format is None else self._operand(jbs.quantize(x, self.input_format))

    def matmul(self, x: Any, weight: Any) -> jax.Array:
        options: dict[str, Any] = {
            "dimension_numbers": (((1,), (1,)), ((), ())),
            "preferred_element_type": jnp.bfloat16,
        }
        return lax.scaled_dot(x[0], weight[0], lhs_scale=x[1], rhs_scale=weight[1], **options)

    @staticmethod
    def _operand(q: jbs.QuantizedArray) -> tuple[jax.Array, jax.Array]:
        data, scales, _ = q.to_packed()
        elements = lax.bitcast_convert_type(data, jnp.float4_e2m1fn if q.format == "mxfp4" else jnp.float8_e4m3fn)
        return elements.reshape(q.shape), lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu)


class Cublas(Contender):
    """`Cublas` is the unquantized bfloat16 matmul, through PyTorch."""

    def __init__(self, weight: jax.Array) -> None:
        self.values = torch.from_dlpack(weight)
        self._copies = _Copies(self.values.clone, weight.nbytes)

    def graph(self, x: jax.Array) -> timing.Graph:
        return timing.torch_graph(torch.nn.functional.linear, torch.from_dlpack(x), self._copies.cycled_with(x))


class CublasBlockFp8(Contender):
    """`CublasBlockFp8` is cuBLAS's matmul of `fp8_1x128` by `fp8_128x128`, through `torch._scaled_mm`."""

    input_format = "fp8_1x128"

    def __init__(self, weight: jax.Array) -> None:
        q = jbs.quantize(weight, "fp8_128x128")
        self.values, operand = _values(q), self._operand(q)
        self._copies = _Copies(lambda: [leaf.clone().T for leaf in operand], q.nbytes)

    def graph(self, x: jax.Array) -> timing.Graph:
        codes, scales = self._operand(jbs.quantize(x, self.input_format))
        # cuBLAS wants the scales of x to be contiguous along M.
        return timing.torch_graph(self._matmul, (codes, scales.T.contiguous().T), self._copies.cycled_with(x))

    @staticmethod
    def _operand(q: jbs.QuantizedArray) -> tuple[torch.Tensor, torch.Tensor]:
        data, scales, _ = q.to_packed()
        return torch.from_dlpack(data).view(torch.float8_e4m3fn), torch.from_dlpack(scales)

    @staticmethod
    def _matmul(x: Any, weight: Any) -> torch.Tensor:
        return torch._scaled_mm(x[0], weight[0], x[1], weight[1], out_dtype=torch.bfloat16)


HUMMING_FORMATS: dict[str | None, dict[str, Any] | None] = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "mxfp8": {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "fp8_1x128": {"dtype": "float8e4m3", "group_size": 128},
    "int4_g128": {"dtype": "uint4", "group_size": 128},  # without zero points, its codes are offset by 8
    "uint4_g128": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
    None: None,
}


class Humming(Contender):
    """`Humming` is that library's GEMM. With an `input_format`, every timed call quantizes x."""

    def __init__(
        self, weight: jax.Array, format: str, input_format: str | None = None, dtype: Any = jnp.bfloat16
    ) -> None:
        from humming.layer import HummingLayer

        self.dtype, plain = dtype, torch.from_dlpack(weight.astype(dtype))
        weights, inputs = (copy.copy(HUMMING_FORMATS[each]) for each in (format, input_format))
        layer = HummingLayer(*weight.shape, weight_config=weights, input_config=inputs, torch_dtype=plain.dtype)
        layer.cuda().load_from_unquantized(plain)
        self.input_format, self.values = input_format, layer.weight_schema.dequant_tensors(layer.state_dict())
        layer.transform()
        self._config = layer.humming_config
        self._copies = _Copies(lambda: copy.deepcopy(layer), sum(parameter.nbytes for parameter in layer.parameters()))

    def compile(self, x: jax.Array) -> None:
        from humming.kernel.humming import HummingKernel

        HummingKernel.prepare_kernels(self._config.to_str(), None, self._tuning(len(x)))

    def graph(self, x: jax.Array) -> timing.Graph:
        matmul = functools.partial(self._matmul, tuning=self._tuning(len(x)))
        return timing.torch_graph(matmul, torch.from_dlpack(x.astype(self.dtype)), self._copies.cycled_with(x))

    def _tuning(self, m: int) -> dict[str, Any]:
        """Returns Humming's own choice of kernel for this M. By default it would first compile one for every M."""
        from humming.tune import get_heuristics_config

        return dict(get_heuristics_config(self._config, shape_m=m))

    @staticmethod
    def _matmul(x: torch.Tensor, layer: Any, tuning: dict[str, Any]) -> torch.Tensor:
        return layer(x, tuning_config=tuning)
