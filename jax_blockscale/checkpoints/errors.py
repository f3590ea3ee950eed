"""Says which tensor or file an error is about."""

import contextlib
from collections.abc import Iterator

from jax_blockscale import checks


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Names `subject` in errors as `checks.naming` does, also where a file's nesting exhausts the stack."""
    try:
        with checks.naming(subject):
            yield
    except RecursionError:
        raise ValueError(f"{subject}: it is nested too deeply") from None
