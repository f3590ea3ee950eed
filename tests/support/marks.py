"""Gives a test case the markers that say which hardware its back end needs."""

import pytest

NEEDS = {
    "sm80": [pytest.mark.gpu],
    "sm90": [pytest.mark.gpu, pytest.mark.hopper],
    "sm120": [pytest.mark.gpu, pytest.mark.sm120],
    "gfx950": [pytest.mark.gfx950],
}


def on(backend, *values, marks=(), id=None):
    """Returns the test case `(backend, *values)`, marked with what that back end needs."""
    return pytest.param(backend, *values, marks=[*NEEDS.get(backend, ()), *marks], id=id)


GPU_BACKENDS = [on(name) for name in ("sm90", "sm80", "sm120")]
