"""This module keeps compiled kernels on disk.

An entry is the SHA-256 of its key and contents, followed by the contents. A damaged entry is therefore a miss, and so
is another key's entry.
"""

import hashlib
import os
import pathlib
import uuid
import warnings

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> pathlib.Path:
    if chosen := os.environ.get("JAX_BLOCKSCALE_CACHE_DIR"):
        return pathlib.Path(chosen)
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jax_blockscale")


def read(key: str) -> bytes | None:
    path = folder() / key
    try:
        entry = path.read_bytes() if path.is_file() else b""  # reading a pipe or a device might never end
    except OSError:
        return None
    digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return contents if _digest(key, contents) == digest else None


def write(key: str, contents: bytes) -> None:
    """Stores an entry by renaming a finished file, so that a concurrent reader sees all of it or none."""
    draft = folder() / f"{key}.{uuid.uuid4().hex}.tmp"
    try:
        folder().mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_digest(key, contents) + contents)
            draft.replace(folder() / key)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"jax_blockscale cannot keep compiled kernels in {folder()} ({error.strerror}); "
            "set JAX_BLOCKSCALE_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=2,
        )


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + contents).digest()
