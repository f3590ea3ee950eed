"""What `explain` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_blockscale.array.quantized import QuantizedArray


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """One operation in a traced function, and how it runs."""

    op: str
    implementation: str
    fused: tuple[str, ...]  # what runs inside the kernel besides the product
    config: Mapping[str, Any]
    outside: tuple[str, ...] = ()  # what of an epilogue runs after the kernel, each as "operations: reason"


class Reports(list[KernelReport]):
    """A list that prints as a table."""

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
    kind = operand.format if isinstance(operand, QuantizedArray) else operand.dtype
    return f"{kind}[{','.join(map(str, operand.shape))}]"
