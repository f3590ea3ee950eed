"""Defines `Linear`, the NNX layer on `matmul`."""

from collections.abc import Mapping
from typing import Any, Self

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_blockscale import checks, flax_common
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.nnx.fold import Fold
from jax_blockscale.nnx.layer import Layer
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.epilogue.api import Epilogue
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.ops.matmul.prologue import PrologueFunction, after_prologue
from jax_blockscale.ops.matmul.recipe import Recipe


class Linear(Layer, nnx.Linear):
    """`Linear` is `flax.nnx.Linear` on `matmul`, with its bias and an epilogue fused.

    Args:
        format: for serving: the kernel is quantized, prepared and frozen.
        input_format: quantizes the inputs too, as in `matmul`.
        recipe: for training: the kernel stays a plain `nnx.Param`. A recipe that rounds stochastically draws its keys
            from the stream "rounding" of `rngs`, or else from "params".
        epilogue: a function of the float32 `inputs @ kernel + bias`, as in `matmul`.
        **options: the arguments of `flax.nnx.Linear`, except `dot_general`.

    >>> import jax.numpy as jnp
    >>> layer = Linear(64, 8, format="mxfp4", epilogue=jax.nn.relu, rngs=nnx.Rngs(0))
    >>> layer.kernel.format, layer(jnp.ones((2, 64))).shape
    (<Format.MXFP4: 'mxfp4'>, (2, 8))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        format: Format | str | None = None,
        input_format: Format | str | None = None,
        recipe: Recipe | str | None = None,
        epilogue: Epilogue | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        formats = flax_common.Formats.checked(format, input_format, recipe)
        if "dot_general" in options:
            raise TypeError(flax_common.NO_DOT_GENERAL)
        super().__init__(in_features, out_features, rngs=rngs, **options)
        self._configure(formats, epilogue, rngs)

    @classmethod
    def from_weights(
        cls,
        kernel: jax.Array | QuantizedArray,
        bias: jax.Array | None = None,
        *,
        format: Format | str | None = None,
        input_format: Format | str | None = None,
        epilogue: Epilogue | None = None,
        dtype: DTypeLike | None = None,
        preferred_element_type: DTypeLike | None = None,
    ) -> Self:
        """Returns a layer that holds a `[K, N]` kernel, plain or quantized, sharded as it is.

        For a weight from `load`, pass `weight.T`.

        >>> import jax.numpy as jnp, jax_blockscale as jbs
        >>> weight = jbs.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> Linear.from_weights(weight.T)(jnp.ones((1, 64)))
        Array([[64., 64.]], dtype=float32)
        """
        kernel = arguments.operand(kernel, "kernel", contracted=-2)
        bias = None if bias is None else checks.coefficients(bias, "bias")
        if kernel.ndim != 2 or (bias is not None and bias.shape != kernel.shape[1:]):
            raise ValueError(
                f"kernel must be [K, N] and bias [N], not {kernel.shape} and {getattr(bias, 'shape', None)}"
            )
        return cls(
            *kernel.shape,
            format=format,
            input_format=input_format,
            epilogue=epilogue,
            use_bias=bias is not None,
            dtype=dtype,
            param_dtype=kernel.dtype,
            preferred_element_type=preferred_element_type,
            kernel_init=flax_common.giving(kernel),
            bias_init=flax_common.giving(bias),
            rngs=nnx.Rngs(0),
        )

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        prologue: PrologueFunction | None = None,
        epilogue: Epilogue | None = None,
        key: jax.Array | None = None,
    ) -> Any:
        """Applies the layer to `[..., in_features]` inputs.

        `prologue`, such as a norm, is `matmul`'s. `epilogue` runs after the layer's own, and may close over arrays such
        as a residual. `key` replaces the one that a recipe would draw for stochastic rounding.

        >>> import jax.numpy as jnp
        >>> layer, residual = Linear.from_weights(jnp.ones((64, 2)), format="mxfp4"), jnp.array([[1.0, 2.0]])
        >>> layer(jnp.ones((1, 64)), epilogue=lambda y: y + residual)
        Array([[65., 66.]], dtype=float32)
        """
        options = self._matmul_options(key)

        def run(inputs: jax.Array) -> Any:
            dtype, x, kernel, bias = self._promoted(inputs, self.kernel, self.bias)
            return matmul(
                x,
                kernel,
                bias=bias,
                epilogue=flax_common.composed(self.epilogue, epilogue),
                out_dtype=self.preferred_element_type or dtype,
                out_sharding=out_sharding,
                **options,
            )

        return after_prologue(prologue, inputs, run)

    def _folds(self) -> Mapping[str, Fold]:
        return {"kernel": Fold((self.in_features, self.out_features), contracted=(0,))}
