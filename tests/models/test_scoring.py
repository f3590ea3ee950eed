"""Perplexity, KL divergence and agreement are what float64 gives from the logits."""

import numpy as np
import pytest

from jax_blockscale.models import scoring
from support import tiny_models

pytestmark = pytest.mark.usefixtures("on_cpu")


def log_probabilities(model, rows):
    """Returns them for each token that the rows predict, one after another."""
    logits = np.concatenate([np.asarray(model([row]), np.float64)[0, :-1] for row in rows])
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_scores_weigh_every_token_alike():
    original, packed = (tiny_models.model("mistral", format=format) for format in (None, "mxfp4"))
    rows = tiny_models.prompts(100, 3, 1)
    exact, rounded = (log_probabilities(model, rows[:2]) for model in (original, packed))
    targets = np.arange(101), rows[0][1:] + rows[1][1:]
    expected = {
        "tokens": 101,
        "perplexity": np.exp(-rounded[targets].mean()),
        "original_perplexity": np.exp(-exact[targets].mean()),
        "kl_divergence": (np.exp(exact) * (exact - rounded)).sum(axis=1).mean(),
        "top1_agreement": (exact.argmax(axis=1) == rounded.argmax(axis=1)).mean(),
    }
    assert packed.score(rows, against=original) == pytest.approx(expected, rel=1e-4)
    assert packed.perplexity(rows) == pytest.approx(expected["perplexity"], rel=1e-5)
    assert packed.perplexity(rows[0], length=60) == packed.perplexity([rows[0][:60], rows[0][59:]])
    assert packed.score([0] * 600)["tokens"] == 599
    with pytest.raises(ValueError, match="different vocabularies"):
        packed.score(rows, against=tiny_models.model("mistral", changes={"vocab_size": 7}))


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ([], [[0, 1, 2], [2, 3, 4], [4, 5]]),
        ([0], [[0, 1, 2], [0, 3, 4], [0, 5]]),
        ([9], [[0, 1, 2], [2, 3, 4], [4, 5]]),
    ],
)
def test_rows_predict_each_token_once(start, expected):
    assert [row.tolist() for row in scoring.windows(np.arange(6), 3, start)] == expected
