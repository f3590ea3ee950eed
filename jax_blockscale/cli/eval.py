"""Implements `jax-blockscale eval`, which scores a model on a text, alone or beside its original."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_blockscale.cli import model as models
from jax_blockscale.cli.text import print_table, printable

_CHANGES = ("format", "cache_format", "calibrate", "lora")


def run(text: Path, against: str | None, length: int, max_tokens: int | None, rank: int | None, **options: Any) -> None:
    contents, model = models.read_text(text), models.load(**options)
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
    if rank and original is not None:
        _print_ranking(model.rank_layers(tokens[:rank], against=original, length=length))


def _print_ranking(ranked: Sequence[tuple[Sequence[str], float]]) -> None:
    total = sum(cost for _, cost in ranked) or 1
    rows = [(f"{cost:.5f}", f"{cost / total:.1%}", " ".join(patterns)) for patterns, cost in ranked]
    print()
    print_table([("KL alone", "share", "layer"), *rows], ">><")
    options = " ".join(f"-f {shlex.quote(f'{pattern}=fp8_row')}" for patterns, _ in ranked[:3] for pattern in patterns)
    print(f"\nTo keep the costliest in 8 bits, add: {printable(options)}")
