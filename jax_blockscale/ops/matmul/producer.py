"""Defines `MatmulProducer`, by which `matmul` and `ragged_dot` run together with their epilogues."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_blockscale.fusion.program import FLOAT32
from jax_blockscale.ops.core.saveable import StandIn, saveable
from jax_blockscale.ops.epilogue.api import Epilogue
from jax_blockscale.ops.epilogue.output_spec import OutputSpec
from jax_blockscale.ops.epilogue.producer import Producer
from jax_blockscale.ops.epilogue.run import run_with_epilogue
from jax_blockscale.ops.matmul.lowering import check_named_implementation
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.recipe import Training
from jax_blockscale.sharding.axes import MeshAxesByDim


@dataclasses.dataclass(frozen=True)
class MatmulProducer(Producer):
    """A `MatmulProducer` is a matmul with its operands. A subclass binds the primitive of its kind."""

    operands: MatmulOperands
    training: Training | None
    out_mesh_axes: MeshAxesByDim | None

    @abc.abstractmethod
    def stand_in(self) -> StandIn: ...

    def run(self, epilogue: Epilogue | None, output_spec: OutputSpec) -> Any:
        """Returns `epilogue` of the product, cast or quantized as `output_spec` says."""
        if self.training is None:
            check_named_implementation(self.operands)
        if epilogue is None and output_spec.format is None:
            return saveable(self.unfused(output_spec.dtype), self.stand_in())
        return run_with_epilogue(self, epilogue, output_spec, self.operands.options.implementation)

    def residual_dtype(self, out_dtype: np.dtype) -> np.dtype:
        """Returns the dtype in which an epilogue's derivative keeps the product: bfloat16 only for a bfloat16 layer.

        A float16 layer's product may exceed that type's range where its epilogue's result does not.
        """
        is_bfloat16 = self.operands.x.dtype == out_dtype == jnp.bfloat16
        return out_dtype if is_bfloat16 and not self.operands.options.is_highest else FLOAT32
