"""Makes a `Model` from a checkpoint, or from a config alone."""

import fnmatch
import json
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

import jax_blockscale as jbs
from jax_blockscale.models import progress as bars
from jax_blockscale.models.calibration import TOKENS, Samples, calibrate
from jax_blockscale.models.decoder import Decoder
from jax_blockscale.models.families import BY_MODEL_TYPE
from jax_blockscale.models.key_statistics import KeyStatistics
from jax_blockscale.models.model import Model
from jax_blockscale.models.placement import Placement
from jax_blockscale.models.saving import Origin
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.sources import Random, Source, Stored
from jax_blockscale.models.text.files import read_tokenizer
from jax_blockscale.models.weights import FormatOf, Weights

FormatLike = jbs.Format | str | None
Formats = FormatLike | Mapping[str, FormatLike] | FormatOf


def load(
    source: str | os.PathLike[str],
    *,
    format: Formats = None,
    dtype: DTypeLike = jnp.bfloat16,
    cache_format: FormatLike = None,
    input_format: FormatLike = None,
    scale_rule: str | None = None,
    calibration: Any = None,
    calibration_tokens: int = TOKENS,
    mesh: Mesh | None = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> Model:
    """Loads a language model a tensor at a time, and quantizes it on the way if there is a `format`.

    Args:
        source: a folder or a hub id, with a config.json and tensors under transformers' names.
        format: for all matrices but embeddings, heads and routers. Or a mapping from patterns of tensors' names, such
            as "*.down_proj.weight", in which the first match holds; it takes those three only by their whole names. Or
            a function of each name and `[..., N, K]` array. What gets None stays as it is stored, quantized or not.
        dtype: of the activations, and of plain matrices: bfloat16, float16 or float32.
        cache_format: for the KV cache; by default it holds `dtype`.
        input_format: quantizes the inputs of the blocks' matmuls too, as in `matmul`.
        scale_rule: as in `quantize`, but by default the most accurate: "mse", for the formats that have it.
        calibration: sample data, by which to round the weights and to condition a 4-bit cache: a text, or a list of
            texts, chats or lists of ids. Rows of ids that have one length are used as they are.
        calibration_tokens: the most tokens to take from other data, in rows of 512 that are spread evenly over it.
        mesh: shards heads, hidden channels and experts over its axis "model", or over all its axes if it has none.
        revision: a hub repository's branch, tag or commit.
        progress: whether to show loading and compiling on stderr; by default, if that is a terminal.

    >>> import tempfile
    >>> sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     from_config({"model_type": "llama", **sizes}).save(folder)
    ...     load(folder, format="nvfp4")([[1, 2, 3]]).shape
    (1, 3, 64)
    """
    build, cache_format = _builder(format, dtype, input_format, scale_rule, mesh), _checked_for_cache(cache_format)
    checkpoint, shows_progress = jbs.Checkpoint(source, revision=revision, progress=progress), bars.is_shown(progress)
    if not (path := checkpoint.folder / "config.json").exists():
        raise FileNotFoundError(f"{os.fspath(source)} has no config.json, which says what model its tensors are")
    settings, tokenizer = Settings.read(path), read_tokenizer(checkpoint.folder)
    settings.choice("model_type", BY_MODEL_TYPE)  # before the weights are downloaded
    end_tokens = _end_tokens(Settings.read(checkpoint.folder / "generation_config.json"), settings)
    if (checkpoint.folder / "adapter_config.json").exists():
        logging.getLogger("jax_blockscale").warning("%s also has an adapter, which only load_lora applies", source)

    samples = None if calibration is None else Samples.of(calibration, tokenizer, calibration_tokens)
    for pattern in format if isinstance(format, Mapping) else ():
        if not any(fnmatch.fnmatchcase(name, pattern) for name in checkpoint):
            raise ValueError(
                f"the pattern {pattern!r} matches no tensor; it must match a whole name, as '*.mlp.*' does"
            )

    with bars.bar("Loading", len(checkpoint), shows_progress) as advance:
        decoder, weights = build(settings, stored := Stored(checkpoint, advance))
    stored.check_nothing_is_left(len(decoder.blocks))
    origin = Origin(json.dumps(settings.values), os.fspath(source), checkpoint.path)
    model = Model(decoder, tokenizer, end_tokens, cache_format, origin, shows_progress)
    if samples:
        model.calibration_errors = calibrate(decoder, weights, samples, shows_progress)
    else:
        keys = decoder.blocks[0].attention.cache_options()
        shape = len(decoder.blocks), keys["kv_heads"], keys["head_dim"]
        decoder.key_statistics = KeyStatistics.read(checkpoint.folder, shape)
    return model


def from_config(
    config: Mapping[str, Any],
    *,
    format: Formats = None,
    dtype: DTypeLike = jnp.bfloat16,
    cache_format: FormatLike = None,
    input_format: FormatLike = None,
    scale_rule: str | None = None,
    calibration: Any = None,
    mesh: Mesh | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Returns a model with random weights and no tokenizer, to try its speed and memory before downloading it.

    `config` holds the keys of a config.json. The other arguments are those of `load`.

    >>> sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1)
    >>> from_config({"model_type": "llama", **sizes}, format="mxfp4").context
    2048
    """
    build, cache_format = _builder(format, dtype, input_format, scale_rule, mesh), _checked_for_cache(cache_format)
    samples = None if calibration is None else Samples.of(calibration, None, TOKENS)
    decoder, weights = build(settings := Settings(config), Random(seed))
    origin, shows_progress = Origin(json.dumps(dict(config))), bars.is_shown(progress)
    model = Model(decoder, None, _end_tokens(settings), cache_format, origin, shows_progress)
    if samples:
        model.calibration_errors = calibrate(decoder, weights, samples, shows_progress)
    return model


def _builder(
    format: Formats, dtype: DTypeLike, input_format: FormatLike, scale_rule: str | None, mesh: Mesh | None
) -> Callable[[Settings, Source], tuple[Decoder, Weights]]:
    """Checks the user's options, and returns the function that builds a decoder by them."""
    if np.dtype(dtype) not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {np.dtype(dtype)}")
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if scale_rule is not None and format is None:
        raise ValueError(f"scale_rule={scale_rule!r} needs a format")
    patterns: Any = format if isinstance(format, Mapping) else {"*": format}
    formats = format if callable(format) else {pattern: _checked(each) for pattern, each in patterns.items()}
    jbs.prepare([], input_format=input_format)  # it refuses a format that is for weights only, before any is read
    options = formats, scale_rule, _checked(input_format), np.dtype(dtype)

    def build(settings: Settings, source: Source) -> tuple[Decoder, Weights]:
        weights = Weights(source, *options, Placement(mesh))
        decoder = BY_MODEL_TYPE[settings.choice("model_type", BY_MODEL_TYPE)](settings, weights)
        if weights.unsharded:
            message = "%d shards would cut heads, blocks or experts, so every device holds all of %s"
            names = ", ".join(sorted(weights.unsharded))
            logging.getLogger("jax_blockscale").warning(message, weights.placement.shards, names)
        return decoder, weights

    return build


def _checked(format: FormatLike) -> jbs.Format | None:
    return None if format is None else jbs.Format(format)


def _checked_for_cache(format: FormatLike) -> jbs.Format | None:
    """Refuses a format that no cache takes, which would otherwise wait until the first token is generated."""
    if (checked := _checked(format)) is not None:
        jax.eval_shape(lambda: jbs.KVCache.create(1, 128, 1, 128, checked))
    return checked


def _end_tokens(*files: Settings) -> tuple[int, ...]:
    """Returns the end tokens of the first file that has any. A multimodal config may have them in its text's."""
    places = *files, files[-1].section("text_config")
    return next(filter(None, (settings.integers("eos_token_id") for settings in places)), ())
