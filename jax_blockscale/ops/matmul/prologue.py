"""Runs a matmul after its prologue: the function that computes x.

The prologue is plain JAX under `overlap`, so it needs no rules of its own. The fuser here moves it into a kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_blockscale import checks
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.fusing import FusingBackend
from jax_blockscale.fusion.graph import Value
from jax_blockscale.fusion.program import Program
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.ops.core.primitive import Site
from jax_blockscale.ops.matmul import lowering
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.primitive import OPERATIONS
from jax_blockscale.ops.matmul.split_norms import split_norms
from jax_blockscale.ops.overlap.api import run_overlapped
from jax_blockscale.ops.overlap.fusers import FUSERS, REWRITES, Fused, Surroundings

PrologueFunction = Callable[[Any], jax.Array]
Result = TypeVar("Result")


def check_prologue(prologue: object) -> None:
    if prologue is not None and not callable(prologue):
        raise TypeError(f"prologue must be a function or None, not {type(prologue).__name__}")


def after_prologue(prologue: PrologueFunction | None, x: Any, operation: Callable[[Any], Result]) -> Result:
    """Returns `operation(prologue(x))`, with the prologue in that operation's kernel where it can be."""
    if prologue is None:
        return operation(x)
    check_prologue(prologue)

    def run() -> Result:
        activations = prologue(x)
        if not isinstance(activations, QuantizedArray):
            activations = checks.float_array(activations, "the prologue's result")
        return operation(activations)

    return run_overlapped(run, any_rows=True)


def after_prologue_of_either(
    prologue: PrologueFunction, a: Any, b: Any, operation: Callable[[Any, Any], Result]
) -> Result:
    """Returns `operation(a, b)`, with a prologue on the activations. They are `a`, unless only that is quantized."""
    if isinstance(a, QuantizedArray) and not isinstance(b, QuantizedArray):
        return after_prologue(prologue, b, lambda x: operation(a, x))
    return after_prologue(prologue, a, lambda x: operation(x, b))


def _fuse(
    surroundings: Surroundings, operands: MatmulOperands, training: Any, *epilogue_operands: Value, **_: Any
) -> Fused | None:
    backend = surroundings.backend(operands.options.implementation)
    if not isinstance(operands.x, Value) or backend is None or not lowering.has_kernel(backend, operands):
        return None
    if (found := surroundings.prologue_of(operands.x)) is None:
        return None
    prologue, stored = found
    nothing: Any = None
    without_x = dataclasses.replace(operands, x=nothing)
    return Fused(_implement, (prologue, without_x, *epilogue_operands), prologue.names, stored)


def _implement(
    prologue: Prologue, operands: MatmulOperands, *epilogue_operands: jax.Array, program: Program, site: Site, **_: Any
) -> Any:
    backend = registry.choose(operands.options.implementation, site.platform, site.target)[0]
    assert isinstance(backend, FusingBackend)
    operands = dataclasses.replace(operands, x=jnp.zeros(prologue.shape, prologue.dtype))  # nothing reads the zeros
    if lowering.takes_prologue(backend, operands, epilogue_operands, program):
        return lowering.lower_matmul(operands, epilogue_operands, program, site, prologue)
    x, *stored = backend.run_prologue(prologue)
    operands = dataclasses.replace(operands, x=x)
    return lowering.lower_matmul(operands, epilogue_operands, program, site), stored


FUSERS.update({operation.primitive: _fuse for operation in OPERATIONS.values()})
REWRITES.append(split_norms)
