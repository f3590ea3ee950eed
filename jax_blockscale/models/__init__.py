"""This package has language models that go from a checkpoint to text. It uses only the public API, so it can be copied.

The names below are public, and every submodule is private. Start reading with families/llama.py and decoder.py.

    model.py, loading.py       `Model`, and the functions that make one; checks.py and options.py check arguments
    families/                  a file for each kind of checkpoint, which puts layers together
    decoder.py, layers/        the network
    settings.py                config.json
    sources.py, weights.py     a checkpoint's tensors, read and quantized; placement.py shards them
    generation.py, sampling.py prefill and decoding, in the few shapes of buckets.py
    text/                      the tokenizer, chat templates and stop strings
    calibration.py             rounding the weights by sample text; key_statistics.py holds what it finds for caches
    scoring.py, ranking.py     perplexity, the distance between two models, and each layer's share of that
    lora.py, saving.py         adapters, and writing a checkpoint
"""

try:
    from jax_blockscale.models.loading import from_config, load
    from jax_blockscale.models.model import Model
except ModuleNotFoundError as error:
    raise ImportError(f"the models need {error.name}: pip install 'jax-blockscale[models]'") from error

__all__ = ["Model", "from_config", "load"]
