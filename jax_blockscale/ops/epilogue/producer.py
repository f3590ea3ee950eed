"""Defines `Producer`, the interface to the kernel that computes an epilogue's input."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.core.saveable import StandIn


class Producer(abc.ABC):
    """A `Producer` computes an epilogue's input: it is a matmul with its operands, or an array that is in memory.

    Subclasses are pytrees of their arrays, since they pass through `jit` and `custom_jvp`.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the accumulators as the kernel sees it, `[..., M, N]`."""

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        """Returns the axes of `shape`, counted from the end, that have size one and that the epilogue does not see."""
        return ()

    @abc.abstractmethod
    def stand_in(self) -> StandIn | None:
        """Returns the product that a checkpoint policy is asked about, or None for an array that is in memory."""

    @abc.abstractmethod
    def fused(self, program: Program, epilogue_operands: Sequence[Any]) -> Sequence[Any]:
        """Runs the kernel with `program` as its epilogue, and returns the program's results."""

    @abc.abstractmethod
    def unfused(self, dtype: np.dtype) -> jax.Array:
        """Returns the epilogue's input in `dtype`, shaped and sharded as the epilogue sees it."""

    @abc.abstractmethod
    def residual_dtype(self, out_dtype: np.dtype) -> np.dtype:
        """Returns the dtype in which derivatives keep the epilogue's input, and its tangent."""

    def row_mask(self) -> jax.Array | None:
        """Returns which rows are in a group, or None if there are no groups. Other rows are zero in every result."""
        return None
