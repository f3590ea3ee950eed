"""Says which tensor or file an error is about."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts `subject` in front of the message of a `TypeError` or `ValueError` that is raised inside."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{subject}: it is nested too deeply") from None
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}") from error
