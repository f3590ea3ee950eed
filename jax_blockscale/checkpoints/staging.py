"""Replaces files in a folder by rename, after all of them have been written."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def staged(folder: Path, names: Sequence[str]) -> Iterator[dict[str, BinaryIO]]:
    """Gives a draft of each file. If the block ends well, they take their names in the order given."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f".{name}.{uuid.uuid4().hex}.tmp" for name in names}
    try:
        with contextlib.ExitStack() as stack:
            drafts: dict[str, BinaryIO] = {name: stack.enter_context(path.open("xb")) for name, path in paths.items()}
            yield drafts
            for draft in drafts.values():
                draft.flush()
                os.fsync(draft.fileno())
        for name, path in paths.items():
            path.replace(folder / name)
            _sync(folder)  # each time, so that a power cut keeps their order
    finally:
        for path in paths.values():
            path.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
