"""Replaces files in a folder by rename, after they have been written in full."""

import contextlib
import io
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

_LOCK = ".jax_blockscale.lock"
_DRAFTS = f".*.{'[0-9a-f]' * 32}.tmp"


class Stage:
    """A `Stage` holds hidden drafts of a folder's files until they are published."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._drafts: dict[str, Path] = {}

    @contextlib.contextmanager
    def draft(self, name: str, like: Path | None = None) -> Iterator[BinaryIO]:
        """Opens a draft of the file `name`. It has the mode of the file that it will replace, or of `like`."""
        path = self._drafts[name] = self.folder / f".draft.{uuid.uuid4().hex}.tmp"
        like = like or self.folder / name
        mode = stat.S_IMODE(like.stat().st_mode) if like.exists() else None
        # A private file's contents must not be open to others even for a moment.
        with open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o666 if mode is None else mode)) as file:
            if mode not in (None, stat.S_IMODE(path.stat().st_mode)):  # the umask has narrowed it
                path.chmod(mode or 0)
            yield file
            file.flush()
            os.fsync(file.fileno())

    def copy(self, name: str, source: Path | bytes) -> None:
        """Makes a draft of the file `name` from another file, or from its contents."""
        with self.draft(name) as file, io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as old:
            shutil.copyfileobj(old, file)

    def publish(self, name: str, new_name: str | None = None) -> None:
        """Renames the draft of `name` into place, as `new_name` if that is given."""
        path = self.folder / (new_name or name)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._drafts.pop(name).replace(path)
        self._sync()

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        self._sync()

    def _sync(self) -> None:
        """Flushes each change to the folder before the next begins, so that a power cut keeps their order."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """Locks a folder against other saves, and yields its `Stage`.

    Drafts are cleared away before and after, including those that killed saves left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / _LOCK):
        try:
            _clear(folder)
            yield Stage(folder)
        finally:
            _clear(folder)
            (folder / _LOCK).unlink(missing_ok=True)  # filelock starts again if it has locked a file that is gone


def _clear(folder: Path) -> None:
    for path in folder.glob(_DRAFTS):
        path.unlink()
