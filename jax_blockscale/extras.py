"""Imports an extra's packages when they are first needed."""

import importlib
from typing import Any


def require(module: str, purpose: str, extra: str = "checkpoints") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}: pip install 'jax-blockscale[{extra}]'"
        ) from error
