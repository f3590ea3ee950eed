"""Defines the reports that `explain` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_blockscale.array.quantized import QuantizedArray


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """A `KernelReport` tells how one operation of a traced function runs.

    Attributes:
        op: the operation's name.
        implementation: the back end that runs it, or "reference".
        fused: what runs inside its kernel besides the matmul itself.
        config: its operands' types, and the kernel's plan.
        outside: the parts of an epilogue that run after the kernel, each as "operations: reason".

    >>> import jax.numpy as jnp, jax_blockscale as jbs
    >>> w = jbs.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
    >>> (report,) = jbs.explain(jbs.matmul, jnp.ones((1, 64)), w, target="reference")
    >>> report.op, report.implementation, report.config["w"]
    ('matmul', 'reference', 'mxfp4[64,8]')
    """

    op: str
    implementation: str
    fused: tuple[str, ...]
    config: Mapping[str, Any]
    outside: tuple[str, ...] = ()


class Reports(list[KernelReport]):
    """`Reports` is a list of reports that prints as a table."""

    def __repr__(self) -> str:
        rows = [("op", "implementation", "fused", "config")]
        for report in self:
            config = " ".join(f"{name}={value}" for name, value in report.config.items())
            rows.append((report.op, report.implementation, ", ".join(report.fused) or "-", config))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        head, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        notes = ("".join(f"\n  outside: {note}" for note in report.outside) for report in self)
        return "\n".join([head, *(line + note for line, note in zip(lines, notes, strict=True))])


def describe(operand: Any) -> str:
    """Returns an array's type as reports show it, such as `mxfp4[64,8]`."""
    kind = operand.format if isinstance(operand, QuantizedArray) else operand.dtype
    return f"{kind}[{','.join(map(str, operand.shape))}]"
