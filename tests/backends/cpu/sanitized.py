"""This pytest plugin, for `make sanitize`, swaps the extension's CPU handlers before the package registers them."""

import ctypes
import os
import sys

import _jax_blockscale as extension
import jax

assert "jax_blockscale" not in sys.modules
library = ctypes.CDLL(os.environ["JBS_TEST_SANITIZED"])
library.set_cpu_level.restype = ctypes.c_bool

for name, value in list(vars(extension).items()):
    if name.startswith("cpu_") and type(value).__name__ == "PyCapsule":
        setattr(extension, name, jax.ffi.pycapsule(getattr(library, name)))

_set_own_isa = extension.set_cpu_level
extension.set_cpu_level = lambda name: _set_own_isa(name) and library.set_cpu_level(name.encode())


def pytest_report_header():
    return f"sanitized CPU ISAs: {', '.join(extension.cpu_levels)}"
