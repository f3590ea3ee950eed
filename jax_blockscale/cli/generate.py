"""Implements `jax-blockscale generate`, which answers one prompt, or each line of its input."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from jax_blockscale.cli import model as models
from jax_blockscale.cli.text import without_controls

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "stop", "seed")


def run(prompt: str | None, system: str | None, raw: bool, **options: Any) -> None:
    sampling = {name: options.pop(name) for name in _SAMPLING}
    model = models.load(**options)
    if raw or model.chat_template is None:
        if prompt is None or system is not None:
            reason = "--raw leaves out the chat template" if raw else "the model has no chat template"
            raise ValueError(f"{reason}, so give a prompt to continue, and no --system")
        _show(model.stream(prompt, **sampling))
        return

    messages = [] if system is None else [{"role": "system", "content": system}]
    for line in _lines() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": line})
        answer = _show(model.stream(messages, **sampling))
        # The history leaves out reasoning, as the templates of most reasoning models do.
        messages.append({"role": "assistant", "content": answer.rpartition("</think>")[2].lstrip()})


def _lines() -> Iterator[str]:
    """Yields the lines of the input that are not blank. On a terminal it asks for each."""
    if sys.stdin is None:
        raise ValueError("there is no input to chat with; give a prompt")
    if is_terminal := sys.stdin.isatty():
        print("Each line is a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if is_terminal:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := line.removeprefix("\ufeff").strip():
            yield message


def _show(pieces: Iterable[str]) -> str:
    """Prints an answer as it comes, and returns it."""
    shown, encoding = [], sys.stdout.encoding or "utf-8"
    for piece in pieces:
        print(without_controls(piece).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)
