"""Compiled kernels on disk. An entry is its contents' SHA-256 and then the contents, so damage is a miss."""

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
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return contents if hashlib.sha256(contents).digest() == digest else None


def write(key: str, contents: bytes) -> None:
    """By rename, so that a concurrent reader sees all of an entry or none."""
    draft = folder() / f"{key}.{uuid.uuid4().hex}.tmp"
    try:
        folder().mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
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
