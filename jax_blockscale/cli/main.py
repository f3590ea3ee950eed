"""Parses the arguments of the `jax-blockscale` command, runs a subcommand, and turns errors into exit codes."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jax_blockscale.backends import registry
from jax_blockscale.checkpoints.shards import size_in_bytes
from jax_blockscale.cli import info, inspect, quantize, selftest
from jax_blockscale.cli.text import printable
from jax_blockscale.formats import RULES, SPECS, Format

_PROGRAM = "jax-blockscale"
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141
_EXAMPLES = """examples:
  jax-blockscale info
  jax-blockscale quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4 --format nvfp4
  jax-blockscale inspect smollm2-nvfp4
  jax-blockscale selftest

exit codes: 0 done, 1 failed, 2 wrong arguments, 130 interrupted"""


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
    except (ImportError, MemoryError, OSError, TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"{_PROGRAM}: error: {printable(message)}", file=sys.stderr)
        return _FAILED
    return 0


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Returns the subcommand's arguments, with its function under "run". It exits if they are wrong."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    if (rule := options.get("scale_rule")) and rule not in (rules := SPECS[options["format"]].scale.rules):
        parser.error(f"--scale-rule {rule} does not apply to {options['format']}; use {' or '.join(rules)}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description="Inspect and quantize checkpoints in block-scaled formats, and test the kernels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "show versions, devices, the kernels in use and what to install"
    commands.add_parser("info", help=summary, description=f"{summary.capitalize()}.").set_defaults(run=info.run)

    command = commands.add_parser(
        "inspect",
        help="list a checkpoint's tensors, formats and sizes",
        description="List a checkpoint's tensors as load would return them. Only the headers are read and checked.",
    )
    command.set_defaults(run=inspect.run)
    _add_source(command)
    command.add_argument("--summary", action="store_true", help="show only the totals for each format")

    command = commands.add_parser(
        "quantize",
        help="write a quantized copy of a checkpoint, and show each layer's error",
        description="Quantize a checkpoint one tensor at a time, along each layer's inputs, and copy the model's "
        "other files. By default it takes the linear layers that other tools can read in that format, except heads, "
        "routers and vision or audio towers.",
    )
    command.set_defaults(run=quantize.run)
    _add_source(command)
    command.add_argument("destination", type=Path, help="the folder to write")
    names = [name.lower() for name in Format.__members__]
    command.add_argument("-f", "--format", required=True, type=_format, help=f"one of {', '.join(names)}")
    command.add_argument("--scale-rule", choices=RULES, help="how to choose a block's scale; mse is slower and closer")
    for option, effect in ("--include", "take just the tensors"), ("--exclude", "leave alone the tensors"):
        help = f"{effect} whose whole names match, as in '*.mlp.*'; may be repeated"
        command.add_argument(option, action="append", default=[], metavar="PATTERN", help=help)
    command.add_argument("--max-shard-size", type=_size, metavar="SIZE", help="split the weights into files, as in 5GB")
    command.add_argument("--overwrite", action="store_true", help="replace files in a destination that is not empty")

    command = commands.add_parser(
        "selftest",
        help="check and time the kernels on this machine, and print a report",
        description="Check each back end that can run on the default device against float64, time a few matmuls, and "
        "print a report. It takes a few minutes, and sends nothing anywhere.",
    )
    command.set_defaults(run=selftest.run)
    help = "test just this back end; may be repeated"
    command.add_argument("--implementation", action="append", default=[], choices=list(registry.BACKENDS), help=help)
    help = "run just the checks whose whole names match, as in '*ragged'; may be repeated"
    command.add_argument("--only", action="append", default=[], metavar="PATTERN", help=help)
    return parser


def _add_source(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", help="a folder, a .safetensors or .gguf file, an index, or a hub id")
    command.add_argument("--revision", help="a hub repository's branch, tag or commit")
    command.add_argument("--subfolder", help="the checkpoint's folder within the source")


def _size(size: str) -> int:
    try:
        return size_in_bytes(size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("max_shard_size=")) from error


def _format(name: str) -> Format:
    try:
        return Format(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("format=")) from error
