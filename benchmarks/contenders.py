"""Each way to multiply bfloat16 activations by one weight."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import torch

import jax_blockscale as jbs
from benchmarks import timing


class Contender(Protocol):
    values: torch.Tensor  # the [N, K] weight that it really multiplies by

    def compile(self, x: jax.Array) -> None:
        """The slow part of `graph`, safe to run on several threads."""

    def graph(self, x: jax.Array) -> timing.Graph: ...


class _Copies:
    """Enough of one weight to overflow L2."""

    def __init__(self, make: Callable[[], Any], weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        self._all = [make() for _ in range(timing.weight_copies(weight_bytes))]

    def cycled_with(self, x: jax.Array) -> list[Any]:
        return self._all[: timing.weight_copies(self._weight_bytes, len(x))]


class _InJax:
    values: torch.Tensor

    def __init__(self, weight: Any, weight_bytes: int, values: jax.Array) -> None:
        self.values = torch.from_dlpack(values)
        self._copies = _Copies(lambda: jax.tree.map(jnp.copy, weight), weight_bytes)
        self._graphs: dict[int, timing.Graph] = {}

    def product(self, x: jax.Array, weight: Any) -> jax.Array:
        raise NotImplementedError

    def compile(self, x: jax.Array) -> None:
        self._graphs[len(x)] = timing.jax_graph(self.product, x, self._copies.cycled_with(x))

    def graph(self, x: jax.Array) -> timing.Graph:
        return self._graphs[len(x)]


class Ours(_InJax):
    def __init__(self, weight: jax.Array, format: str) -> None:
        q = jbs.prepare(jbs.quantize(weight, format))
        super().__init__(q.T, q.nbytes, jbs.dequantize(q, jnp.float32))

    def product(self, x: jax.Array, weight: jbs.QuantizedArray) -> jax.Array:
        return jbs.matmul(x, weight, implementation="sm90")


class ScaledDot(_InJax):
    """JAX's own block-scaled product, on MXFP4."""

    def __init__(self, weight: jax.Array) -> None:
        q = jbs.quantize(weight, "mxfp4")
        data, scales, _ = q.to_packed()
        elements = jax.lax.bitcast_convert_type(data, jnp.float4_e2m1fn).reshape(q.shape)
        # It expands the weight to bfloat16, so that is the size that must overflow L2.
        operands = (elements, jax.lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu))
        super().__init__(operands, weight.nbytes, jbs.dequantize(q, jnp.float32))

    def product(self, x: jax.Array, weight: tuple[jax.Array, jax.Array]) -> jax.Array:
        along_k = (((1,), (1,)), ((), ()))
        return jax.lax.scaled_dot(
            x, weight[0], rhs_scale=weight[1], dimension_numbers=along_k, preferred_element_type=jnp.bfloat16
        )


class Cublas:
    """The unquantized bfloat16 product."""

    def __init__(self, weight: jax.Array) -> None:
        self.values = torch.from_dlpack(weight)
        self._copies = _Copies(self.values.clone, weight.nbytes)

    def compile(self, x: jax.Array) -> None:
        pass

    def graph(self, x: jax.Array) -> timing.Graph:
        return timing.torch_graph(torch.nn.functional.linear, torch.from_dlpack(x), self._copies.cycled_with(x))


_HUMMING_FORMATS = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


class Humming:
    def __init__(self, weight: jax.Array, format: str) -> None:
        from humming.layer import HummingLayer

        config = dict(_HUMMING_FORMATS[format])
        layer = HummingLayer(*weight.shape, weight_config=config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(torch.from_dlpack(weight))
        self.values = layer.weight_schema.dequant_tensors(layer.state_dict())
        layer.transform()
        self._config = layer.humming_config
        self._copies = _Copies(lambda: copy.deepcopy(layer), sum(parameter.nbytes for parameter in layer.parameters()))

    def compile(self, x: jax.Array) -> None:
        from humming.kernel.humming import HummingKernel

        HummingKernel.prepare_kernels(self._config.to_str(), None, self._tuning(len(x)))

    def graph(self, x: jax.Array) -> timing.Graph:
        product = functools.partial(self._product, tuning=self._tuning(len(x)))
        return timing.torch_graph(product, torch.from_dlpack(x), self._copies.cycled_with(x))

    def _tuning(self, tokens: int) -> dict[str, Any]:
        """Humming's own choice for this M. Left to itself it would first compile its choice for every M."""
        from humming.tune import get_heuristics_config

        return dict(get_heuristics_config(self._config, shape_m=tokens))

    @staticmethod
    def _product(x: torch.Tensor, layer: Any, tuning: dict[str, Any]) -> torch.Tensor:
        return layer(x, tuning_config=tuning)
