"""Implements `jax-blockscale eval`, which scores a model on a text, alone or beside its original."""

import io
from pathlib import Path
from typing import Any

from jax_blockscale.checkpoints.extras import require
from jax_blockscale.cli import model as models
from jax_blockscale.cli.text import print_table

_CHANGES = ("format", "cache_format", "lora")


def run(text: Path, against: str | None, length: int, max_tokens: int | None, **options: Any) -> None:
    contents, model = _read(text), models.load(**options)
    tokens, original = model.encode(contents)[:max_tokens], None
    if against is not None or any(options[name] for name in _CHANGES):
        revision = options["revision"] if against is None else None
        original = models.load(against or options["source"], revision=revision, dtype=options["dtype"])
        if original.encode(contents)[:max_tokens] != tokens:
            raise ValueError(f"{against} has another tokenizer, so its predictions cannot be compared token by token")

    scores = model.score(tokens, against=original, length=length)
    rows = [("tokens predicted", f"{scores['tokens']:,}"), ("perplexity", f"{scores['perplexity']:.3f}")]
    if original is not None:
        rows += [
            ("original's perplexity", f"{scores['original_perplexity']:.3f}"),
            ("change", f"{scores['perplexity'] / scores['original_perplexity'] - 1:+.2%}"),
            ("KL divergence", f"{scores['kl_divergence']:.5f}"),
            ("top-1 agreement", f"{scores['top1_agreement']:.2%}"),
        ]
    print_table(rows, "<>")


def _read(path: Path) -> str:
    """Reads UTF-8, or UTF-16 after its byte order mark, with any system's line ends."""
    webencodings = require("webencodings", "eval", "models")
    try:
        contents, _ = webencodings.decode(path.expanduser().read_bytes(), "utf-8", errors="strict")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}); save it in that encoding") from error
    if "\0" in contents:
        raise ValueError(f"{path} has zero bytes, so it is not text, or not UTF-8; save it in that encoding")
    return io.StringIO(contents, newline=None).read()
