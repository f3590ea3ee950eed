"""Implements `quantize --calibrate`, which loads the checkpoint as a language model and takes that model's tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.cli import model as models
from jax_blockscale.cli import text
from jax_blockscale.cli.selection import Selection
from jax_blockscale.transforms.calibration.api import LayerError


class Calibrated(NamedTuple):
    """`Calibrated` holds the chosen tensors that the model has, the other files that it saves, and its errors."""

    tensors: Mapping[str, QuantizedArray]
    files: Mapping[str, bytes]
    errors: Sequence[LayerError]

    @classmethod
    def of(cls, path: Path, selection: Selection, scale_rule: str | None, sample: Path, tokens: int | None) -> Self:
        formats = {name: choice.type.format for name, choice in selection.chosen.items()}
        options = {"format": lambda name, _: formats.get(name), "scale_rule": scale_rule}
        model = models.load(str(path), None, sample, tokens, **options)
        from jax_blockscale.models import saving  # which needs the extra that loading has asked for

        own = {name: saving.as_saved(x) for name, x in saving.tensors_of(model.decoder) if name in formats}
        tensors = {name: x for name, x in own.items() if getattr(x, "format", None) is formats[name]}
        return cls(tensors, saving.files_of(model.decoder), model.calibration_errors)

    def report(self, selection: Selection) -> None:
        rows = [(each.name, f"{each.tokens:,}", f"{each.before:.2%}", f"{each.after:.2%}") for each in self.errors]
        text.print_table([("layer", "tokens", "error of its result: nearest", "calibrated"), *rows], "<>>>")
        if others := [name for name in selection.chosen if name not in self.tensors]:
            example = text.printable(others[0])
            print(f"{len(others)} tensors that the text does not reach, such as {example}, are rounded to nearest.")
        print()
