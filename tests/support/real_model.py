"""Fetches the one published model that the tests run."""

import os

import pytest

import jax_blockscale as jbs
from support.doc_pages import REAL_MODEL


def folder():
    """Returns the model's folder in the hub's cache. Outside CI, it skips the test if there is no network."""
    try:
        len(checkpoint := jbs.Checkpoint(REAL_MODEL))
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {REAL_MODEL}: {error!r}")
    return checkpoint.folder
