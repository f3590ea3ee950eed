"""Imports the `checkpoints` extra's packages when they are first needed."""

import importlib
from typing import Any

INSTALL = "pip install 'jax-blockscale[checkpoints]'"


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module.partition('.')[0]}: {INSTALL}") from error
