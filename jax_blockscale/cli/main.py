"""Runs a subcommand of `jax-blockscale`, and turns its errors into exit codes."""

import os
import sys
from collections.abc import Sequence

import jax

from jax_blockscale.cli.arguments import PROGRAM, parse
from jax_blockscale.cli.text import printable

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141
_EXPECTED = (FloatingPointError, ImportError, MemoryError, OSError, TypeError, ValueError, jax.errors.JaxRuntimeError)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        options.pop("run")(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`; Python would flush into the closed pipe again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except _EXPECTED as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"{PROGRAM}: error: {printable(message)}", file=sys.stderr)
        return _FAILED
    return 0
