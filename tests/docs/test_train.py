"""examples/train.py learns with a recipe, at a size that a CPU manages."""

import numpy as np
import train


def test_a_recipe_learns_as_bfloat16_does(monkeypatch):
    monkeypatch.setattr(train, "REPORTS", 2)
    size, texts = train.Size(width=64, layers=1, context=16, batch=4, steps=60), train.read_text([])
    plain, quantized = (train.train(recipe, size, *texts) for recipe in ("bf16", "fp8"))
    assert plain[60] < plain[30] < np.log(256) - 0.5
    assert 0 < abs(quantized[60] / plain[60] - 1) < 0.01
