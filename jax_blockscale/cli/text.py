"""Formats plain text for a terminal or a pipe. Each row is one line, however long, so that `grep` can find it."""

import re
from collections.abc import Sequence


def printable(text: object) -> str:
    """Escapes unprintable characters, since names come from files and may hold a terminal's escape sequences."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))


def without_controls(text: str) -> str:
    """Escapes the control characters in a model's answer, but for line ends and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: printable(match[0]), text)


def print_table(rows: Sequence[Sequence[object]], alignment: str) -> None:
    """Prints rows in aligned columns. `alignment` has < or > for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line = "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        print(line.rstrip())


def size(nbytes: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def shape(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes)) or "scalar"
