"""Defines and checks the arguments of the `jax-blockscale` command."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jax_blockscale.backends import registry
from jax_blockscale.checkpoints.shards import size_in_bytes
from jax_blockscale.cli import eval, generate, info, inspect, quantize, selftest
from jax_blockscale.formats import RULES, SPECS, Format

PROGRAM = "jax-blockscale"
_EXAMPLES = """examples:
  jax-blockscale info
  jax-blockscale generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --format nvfp4
  jax-blockscale quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4 --format nvfp4 --calibrate sample.txt
  jax-blockscale inspect smollm2-nvfp4
  jax-blockscale eval smollm2-nvfp4 --text book.txt --against HuggingFaceTB/SmolLM2-135M-Instruct
  jax-blockscale selftest

exit codes: 0 done, 1 failed, 2 wrong arguments, 130 interrupted"""


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Returns the subcommand's arguments, with its function under "run". It exits if they are wrong."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    if not 0 <= options.get("temperature", 0) < math.inf:
        parser.error("--temperature must be at least 0")
    if options.get("top_p") is not None and not 0 < options["top_p"] <= 1:
        parser.error("--top-p must be above 0 and at most 1")
    if options.get("format"):  # the patterns hold in their order, and a plain format takes the rest
        formats = dict(options["format"])
        options["format"] = dict(sorted(formats.items(), key=lambda item: item[0] == "*"))
    if rule := options.get("scale_rule"):
        if not options["format"]:
            parser.error("--scale-rule needs --format")
        for format in filter(None, options["format"].values()):
            if rule not in (rules := SPECS[format].scale.rules):
                parser.error(f"--scale-rule {rule} does not apply to {format}; use {' or '.join(rules)}")
    if options.get("calibrate_tokens") and not options["calibrate"]:
        parser.error("--calibrate-tokens needs --calibrate")
    if options.get("rank") and not (options["format"] or options["against"]):
        parser.error("--rank needs --format or --against")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM,
        description="Run, quantize and inspect models in block-scaled formats, and test the kernels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in _add_generate, _add_eval, _add_quantize, _add_inspect, _add_info, _add_selftest:
        add(commands)
    return parser


def _add_generate(commands: Any) -> None:
    command = commands.add_parser(
        "generate",
        help="answer a prompt with a language model, or chat with it",
        description="Answer a prompt, by the model's chat template if it has one. With no prompt, chat: each line of "
        "the input is a message.",
    )
    command.set_defaults(run=generate.run)
    _add_model(command)
    # With nargs="?", Python 3.11 would not take a prompt that follows an option.
    command.add_argument("prompt", metavar="[prompt]", help="what to ask, or the text to continue").required = False
    command.add_argument("--system", metavar="TEXT", help="a system message")
    command.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    help = "the most tokens in an answer; by default 256"
    command.add_argument("--max-tokens", type=_at_least(1), default=256, metavar="N", help=help)
    help = "how much to vary; by default 0, which takes the likeliest token"
    command.add_argument("--temperature", type=float, default=0.0, metavar="T", help=help)
    command.add_argument("--top-k", type=_at_least(1), metavar="K", help="sample among the K likeliest tokens")
    help = "sample among the likeliest tokens whose probabilities reach P"
    command.add_argument("--top-p", type=float, metavar="P", help=help)
    command.add_argument("--seed", type=_at_least(0), default=0, help="decides the samples")
    help = "end an answer before this text; may be repeated"
    command.add_argument("--stop", action="append", default=[], metavar="TEXT", help=help)


def _add_eval(commands: Any) -> None:
    command = commands.add_parser(
        "eval",
        help="measure what a format costs a language model on your own text",
        description="Print a model's perplexity on a text. Beside an original, also print the KL divergence from that, "
        "and how often both have the same likeliest token.",
    )
    command.set_defaults(run=eval.run)
    _add_model(command)
    command.add_argument("--text", required=True, type=Path, metavar="FILE", help="the text to predict")
    help = "the model to compare with; by default the same one as it is stored, if an option changes it"
    command.add_argument("--against", metavar="ORIGINAL", help=help)
    help = "cut the text into rows of this many tokens; by default 2048"
    command.add_argument("--length", type=_at_least(2), default=2048, metavar="N", help=help)
    command.add_argument("--max-tokens", type=_at_least(2), metavar="N", help="score only the text's first N tokens")
    help = "also list the quantized layers by what each costs on the first N tokens, by default 1024"
    command.add_argument("--rank", type=_at_least(2), nargs="?", const=1024, metavar="N", help=help)


def _add_info(commands: Any) -> None:
    summary = "show versions, devices, the kernels in use and what to install"
    commands.add_parser("info", help=summary, description=f"{summary.capitalize()}.").set_defaults(run=info.run)


def _add_inspect(commands: Any) -> None:
    command = commands.add_parser(
        "inspect",
        help="list a checkpoint's tensors, formats and sizes",
        description="List a checkpoint's tensors as load would return them. No weights are read, only headers.",
    )
    command.set_defaults(run=inspect.run)
    _add_source(command)
    command.add_argument("--summary", action="store_true", help="show only the totals for each format")


def _add_quantize(commands: Any) -> None:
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
    _add_format(command, is_required=True)
    for option, effect in ("--include", "take just the tensors"), ("--exclude", "leave alone the tensors"):
        help = f"{effect} whose whole names match, as in '*.mlp.*'; may be repeated"
        command.add_argument(option, action="append", default=[], metavar="PATTERN", help=help)
    command.add_argument("--max-shard-size", type=_size, metavar="SIZE", help="split the weights into files, as in 5GB")
    command.add_argument("--overwrite", action="store_true", help="replace files in a destination that is not empty")


def _add_selftest(commands: Any) -> None:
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


def _add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", metavar="model", help="a folder or a hub id")
    command.add_argument("--revision", help="a hub repository's branch, tag or commit")
    _add_format(command, is_required=False)
    command.add_argument("--cache-format", type=_format, metavar="FORMAT", help="quantize the KV cache too")
    help = "the type of the activations and of plain weights; by default bfloat16"
    command.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help=help)
    command.add_argument("--lora", metavar="ADAPTER", help="a folder or a hub id with adapters in PEFT's layout")


def _add_format(command: argparse.ArgumentParser, is_required: bool) -> None:
    help = (
        f"quantize the weights to one of {', '.join(name.lower() for name in Format.__members__)}; may be repeated "
        "with patterns of whole names, as in '*.down_proj.*=fp8_row' or '*.layers.0.*=none'"
    )
    options: dict[str, Any] = {"required": is_required, "action": "append", "metavar": "[PATTERN=]FORMAT"}
    command.add_argument("-f", "--format", type=_pattern_and_format, help=help, **options)
    help = "how to choose a block's scale; by default mse, the most accurate, for the formats that have it"
    command.add_argument("--scale-rule", choices=RULES, help=help)
    help = "round a language model's weights so that it changes least on this sample text, which takes minutes"
    command.add_argument("--calibrate", type=Path, metavar="FILE", help=help)
    help = "the most tokens to take from that text; by default 16384"
    command.add_argument("--calibrate-tokens", type=_at_least(32), metavar="N", help=help)


def _add_source(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", help="a folder, a .safetensors or .gguf file, an index, or a hub id")
    command.add_argument("--revision", help="a hub repository's branch, tag or commit")
    command.add_argument("--subfolder", help="the checkpoint's folder within the source")


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _size(size: str) -> int:
    try:
        return size_in_bytes(size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("max_shard_size=")) from error


def _pattern_and_format(text: str) -> tuple[str, Format | None]:
    pattern, has_pattern, name = text.rpartition("=")
    return pattern if has_pattern else "*", None if has_pattern and name == "none" else _format(name)


def _format(name: str) -> Format:
    try:
        return Format(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("format=")) from error
