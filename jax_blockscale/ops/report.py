"""What `explain` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """One operation in a traced function, and how it runs."""

    op: str
    implementation: str
    fused: tuple[str, ...]  # what runs inside the kernel besides the product
    config: Mapping[str, Any]


class Reports(list[KernelReport]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = [("op", "implementation", "fused", "config")]
        for report in self:
            config = " ".join(f"{name}={value}" for name, value in report.config.items())
            rows.append((report.op, report.implementation, ", ".join(report.fused) or "-", config))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
