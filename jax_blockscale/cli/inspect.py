"""Implements `jax-blockscale inspect`, which lists a checkpoint's tensors from its headers."""

import collections

from jax_blockscale.checkpoints.contents import contents
from jax_blockscale.checkpoints.files.hub import Source
from jax_blockscale.checkpoints.layouts.entries import Entry
from jax_blockscale.cli import text


def run(source: str, revision: str | None, subfolder: str | None, summary: bool) -> None:
    with Source(source, revision, subfolder).local_headers() as path:
        entries = contents(path)
    if not summary:
        rows = [
            (name, _kind(entry), text.shape(entry.type.shape), text.size(entry.nbytes))
            for name, entry in entries.items()
        ]
        text.print_table([("tensor", "format", "shape", "size"), *rows], "<<>>")
        print()

    groups = collections.defaultdict(list)
    for entry in sorted(entries.values(), key=_kind):
        groups[_kind(entry)].append(entry)
    totals = [_totals(kind, group) for kind, group in {**groups, "total": list(entries.values())}.items()]
    text.print_table([("format", "tensors", "values", "size", "bits a value"), *totals], "<>>>>")


def _kind(entry: Entry) -> str:
    return str(entry.type.format if entry.is_quantized else entry.type.dtype)


def _totals(kind: str, entries: list[Entry]) -> tuple[object, ...]:
    values, nbytes = sum(entry.type.size for entry in entries), sum(entry.nbytes for entry in entries)
    return kind, len(entries), f"{values:,}", text.size(nbytes), f"{8 * nbytes / max(values, 1):.2f}"
