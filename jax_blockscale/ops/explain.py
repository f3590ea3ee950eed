"""Defines `explain`, which tells which kernels a function would run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_blockscale.backends import registry
from jax_blockscale.fusion.graph import types_of
from jax_blockscale.ops.core.autodiff import with_replaced
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import KernelReport, Reports
from jax_blockscale.ops.overlap import api as overlap
from jax_blockscale.ops.overlap.region import overlap_p


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> list[KernelReport]:
    """Reports, in order, how each of this package's operations in `fn(*args)` would run. Nothing is run.

    Args:
        fn: any function that `jax.jit` can trace.
        *args: its arguments, or `jax.ShapeDtypeStruct`s in their place. Leaves that are no arrays are not traced.
        target: one of `matmul`'s implementations, to plan and compile for it whether or not its hardware is
            present. By default, the default device.

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((64, 8)), "nvfp4", axis=0)
    >>> [report.implementation for report in explain(jbs.matmul, jnp.ones((1, 64)), w, target="cpu")]
    ['cpu']
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    registry.check_known(target, "target")
    reports = Reports()
    site = Site(registry.platform_of(target), reports.append, target)
    leaves, tree = jax.tree.flatten(args)
    arrays = [index for index, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]

    def of_arrays(*traced: jax.Array) -> None:
        fn(*jax.tree.unflatten(tree, with_replaced(leaves, arrays, traced)))

    _visit(jax.make_jaxpr(of_arrays)(*(leaves[index] for index in arrays)).jaxpr, site)
    return reports


def _visit(jaxpr: Any, site: Site) -> None:
    """Traces the implementation of each operation in `jaxpr`, which reports to `site`, and visits that trace too."""
    for equation in jaxpr.eqns:
        if operation := Operation.by_primitive.get(equation.primitive):
            _visit(_traced(operation.implement, equation, site), site)
        elif equation.primitive is overlap_p and overlap.joins_calls(site):
            _visit(_traced(overlap.implement, equation, site), site)
        else:
            for inner in jaxprs_in_params(equation.params):
                _visit(inner, site)


def _traced(implement: Callable[..., Any], equation: JaxprEqn, site: Site) -> Any:
    operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types_of(equation.invars)]
    return jax.make_jaxpr(functools.partial(implement, **equation.params, site=site))(*operands).jaxpr
