"""Runs a program on a product that is already in memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.backends.interface import Backend, EpilogueProblem
from jax_blockscale.fusion.evaluate import evaluate
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.primitive import Site
from jax_blockscale.ops.report import KernelReport


def whole_shape(shape: tuple[int, ...], operands: Sequence[jax.Array]) -> tuple[int, ...]:
    """Under `vmap`, operands may have batch axes that a product of `shape` lacks."""
    return (*jnp.broadcast_shapes(shape[:-2], *(operand.shape[:-2] for operand in operands)), *shape[-2:])


def implement(y: jax.Array, *operands: jax.Array, program: Program, implementation: str | None, site: Site) -> Any:
    backend, reason = registry.choose(implementation, site.platform, site.target)
    site.warn_of_fallback(reason)
    if backend is None or not backend.has_epilogues or 0 in whole_shape(y.shape, operands) or program.only_casts:
        backend = None
    name, fused = (registry.REFERENCE, ()) if backend is None else (backend.name, program.names)
    site.report(KernelReport("apply_epilogue", name, fused, {"y": describe(y)}, program.outside))
    return apply(backend, y, operands, program)


def apply(backend: Backend | None, y: jax.Array, operands: Sequence[jax.Array], program: Program) -> Any:
    shape = whole_shape(y.shape, operands)
    if backend is None or 0 in shape or program.only_casts:
        return evaluate(program, y, operands, shape)
    return backend.apply_epilogue(EpilogueProblem.of(program, shape, (), operands), y, operands)


def describe(operand: Any) -> str:
    kind = operand.format if isinstance(operand, QuantizedArray) else operand.dtype
    return f"{kind}[{','.join(map(str, operand.shape))}]"
