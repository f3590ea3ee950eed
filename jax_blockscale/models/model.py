"""Defines `Model`, the public face of a decoder and its tokenizer."""

import collections
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

import jax_blockscale as jbs
from jax_blockscale.models import generation, lora, ranking, saving, scoring
from jax_blockscale.models.buckets import Buckets, batches
from jax_blockscale.models.checks import (
    check_length,
    checked_count,
    checked_ids,
    checked_number,
    is_chat,
    is_list,
    is_one_prompt,
    is_text,
)
from jax_blockscale.models.decoder import Decoder
from jax_blockscale.models.options import Options
from jax_blockscale.models.sampling import Sampler
from jax_blockscale.models.saving import Origin
from jax_blockscale.models.text.detokenizer import detokenizer_of
from jax_blockscale.models.text.reply import Reply
from jax_blockscale.models.text.template import Message
from jax_blockscale.models.text.tokenizer import Tokenizer

Tokens = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
Prompt = str | Sequence[int] | Sequence[Message]


class Model(nnx.Module):
    """A `Model` is a language model with its tokenizer. `load` and `from_config` make one.

    >>> from jax_blockscale import models
    >>> sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1)
    >>> model = models.from_config({"model_type": "llama", **sizes})
    >>> [len(ids) for ids in model.generate([[1, 2, 3], [4]], max_tokens=5)]
    [5, 5]
    """

    decoder: Decoder
    end_tokens: tuple[int, ...]
    cache_format: jbs.Format | None
    calibration_errors: tuple[jbs.LayerError, ...] = ()

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        end_tokens: tuple[int, ...],
        cache_format: jbs.Format | None,
        origin: Origin,
        shows_progress: bool,
    ) -> None:
        self.decoder, self.end_tokens, self.cache_format = decoder, end_tokens, cache_format
        self._tokenizer, self._origin, self._shows_progress = tokenizer, origin, shows_progress

    @property
    def context(self) -> int:
        """Returns the most tokens that a sequence may have."""
        return self.decoder.context

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def chat_template(self) -> str | None:
        return self._tokenizer.templates.get("default") if self._tokenizer else None

    def __call__(self, tokens: Tokens, *, remat: bool = False) -> jax.Array:
        """Returns the float32 logits, `[batch, tokens, vocabulary]`, for `[batch, tokens]` ids.

        Rows may be padded on the right. With `remat`, a gradient keeps only each block's input, and computes the rest
        again.
        """
        if isinstance(tokens, list) and len(set(map(np.shape, tokens))) > 1:
            raise ValueError("the rows of tokens must have one length; pad them on the right")
        ids: Any = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise ValueError(f"tokens must be integers of the shape [batch, tokens], not {ids.dtype}{list(ids.shape)}")
        check_length(ids.shape[1], self.context)
        if not isinstance(ids, jax.core.Tracer):
            checked_ids(np.ravel(np.asarray(ids)), self.vocab_size)
        return self.decoder.logits(self.decoder.hidden(ids.astype(np.int32), remat=remat)[0])

    def generate(
        self,
        prompts: str | Sequence[str] | Tokens,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int = 0,
    ) -> Any:
        """Continues each prompt, and returns what is new: text for text and ids for ids, in a list for a list.

        Args:
            prompts: a string, a list of strings, or a list of lists of ids. They may differ in length.
            max_tokens: the most new tokens. A sequence also ends at an end token, and when it fills the context.
            temperature: divides the logits before sampling; 0 takes the likeliest token.
            top_k: samples among this many of the likeliest tokens.
            top_p: samples among the fewest of the likeliest tokens whose probabilities reach this sum.
            stop: strings before which a sequence ends.
            seed: with a prompt's place in the list, it decides the samples.
        """
        return self._complete(prompts, Options.checked(max_tokens, temperature, top_k, top_p, stop, seed))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        variables: Mapping[str, Any] | None = None,
    ) -> Any:
        """Returns the assistant's reply to a list of messages, or a list of replies to a list of such lists.

        A message is like `{"role": "user", "content": "Hello"}`. `variables`, such as `tools` or `enable_thinking`, go
        to the chat template. The other arguments are those of `generate`.
        """
        if not (is_chat(messages) or (is_list(messages) and len(messages) and all(map(is_chat, messages)))):
            raise TypeError(f'messages must be like [{{"role": "user", "content": "Hello"}}], not {messages!r:.80}')
        return self._complete(messages, Options.checked(max_tokens, temperature, top_k, top_p, stop, seed, variables))

    def stream(
        self,
        prompt_or_messages: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        variables: Mapping[str, Any] | None = None,
    ) -> Iterator[Any]:
        """Yields what `generate` or `chat` gives for one prompt as it comes: pieces of whole characters, or ids."""
        if not is_one_prompt(prompt_or_messages):
            raise TypeError(f"stream takes one string, list of messages or list of ids, not {prompt_or_messages!r:.80}")
        options = Options.checked(max_tokens, temperature, top_k, top_p, stop, seed, variables)
        pieces = self._run([self._sequence(prompt_or_messages, options)], options.sampler)
        if is_text(prompt_or_messages):
            return (text for _, text in pieces if text)
        return (token for ids, _ in pieces for token in ids)

    def encode(self, text_or_messages: str | Sequence[Message], **variables: Any) -> list[int]:
        """Returns the ids of a prompt or a chat. `add_generation_prompt=False` ends a chat with its last message."""
        return list(self._ids(text_or_messages, variables).tolist())

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, without the special tokens."""
        return self._text().decode(checked_ids(ids, self.vocab_size).tolist())

    def perplexity(self, text_or_tokens: str | Tokens, *, length: int = 2048) -> float:
        """Returns e to the mean cross entropy of each token but the first, read through the model's kind of cache.

        A text or a flat list of ids is cut into rows of `length` tokens, or of the context if that is shorter. Rows of
        ids are scored as they are.
        """
        return self.score(text_or_tokens, length=length)["perplexity"]

    def score(
        self,
        text_or_tokens: str | Tokens,
        *,
        against: "Model | None" = None,
        length: int = 2048,
    ) -> dict[str, float]:
        """Returns the number of "tokens" predicted, and the "perplexity".

        Against an original it also has the "original_perplexity", the mean "kl_divergence" from the original's
        distribution in nats, and the "top1_agreement", which is how often both have the same likeliest token.
        """
        if not isinstance(against, Model | None):
            raise TypeError(f"against must be a Model, not {type(against).__name__}")
        models = [self] if against is None else [self, against]
        if models[-1].vocab_size != self.vocab_size:
            raise ValueError(
                f"the models have different vocabularies, of {self.vocab_size} and {models[-1].vocab_size}"
            )
        rows = self._rows(text_or_tokens, checked_count(length, "length", 2), min(each.context for each in models))
        scorers = [scoring.Scorer(each.decoder, each.cache_format) for each in models]
        return scoring.score(scorers, rows, self._shows_progress)

    def rank_layers(
        self, text_or_tokens: str | Tokens, *, against: "Model", length: int = 2048
    ) -> list[tuple[tuple[str, ...], float]]:
        """Returns the blocks' quantized layers, the costliest first. It runs half of the model for each, on average.

        A layer is given by the patterns that select its tensors in `load`'s `format`. Its cost is the KL divergence
        from the original when it alone is quantized.
        """
        if not isinstance(against, Model):
            raise TypeError(f"against must be a Model, not {type(against).__name__}")
        rows = self._rows(text_or_tokens, checked_count(length, "length", 2), min(self.context, against.context))
        return ranking.rank(self.decoder, against.decoder, scoring.checked_rows(rows), self._shows_progress)

    def save(
        self, folder: str | os.PathLike[str], *, max_shard_size: int | str | None = None, overwrite: bool = False
    ) -> None:
        """Writes the model as `jax-blockscale quantize` does, with the other files of its checkpoint.

        It replaces a checkpoint that this model has written, but any other only with `overwrite`.
        """
        if lora.adapters_of(self.decoder):
            raise ValueError("a checkpoint has no place for adapters; call merge_lora first, or save them by save_lora")
        path = Path(folder).expanduser()
        saving.save(self.decoder, self._origin, path, overwrite, max_shard_size, self._shows_progress)

    def add_lora(
        self, rank: int = 8, *, alpha: float | None = None, targets: Collection[str] | None = None, seed: int = 0
    ) -> None:
        """Adds adapters, whose variables are `nnx.LoRAParam`s, and which change nothing until they are trained.

        Args:
            alpha: an adapter's result is multiplied by `alpha / rank`; by default, by 1.
            targets: names such as "q_proj"; by default, all linear layers of the blocks but routers and routed experts.
        """
        rank = checked_count(rank, "rank", 1)
        if (alpha := checked_number(rank if alpha is None else alpha, "alpha")) == 0:
            raise ValueError("alpha must be above 0")
        lora.add(self.decoder, rank, alpha, [targets] if isinstance(targets, str) else targets, seed)

    def save_lora(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapters as PEFT does."""
        lora.save(self.decoder, Path(folder).expanduser(), self._origin.name)

    def load_lora(self, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        """Reads adapters in PEFT's layout from a folder or a hub id, in the place of any that the model has."""
        lora.load(self.decoder, jbs.Checkpoint(source, revision=revision, progress=self._shows_progress))

    def merge_lora(self) -> None:
        """Adds the adapters to their layers' weights, which become plain, in the model's dtype."""
        lora.merge(self.decoder)

    def _complete(self, prompts: Any, options: Options) -> Any:
        if not (isinstance(prompts, str) or is_list(prompts)):
            raise TypeError(f"prompts must be a string or a list, not {type(prompts).__name__}")
        each = [prompts] if is_one_prompt(prompts) else list(prompts)
        sequences = [self._sequence(prompt, options) for prompt in each]
        collections.deque(self._run(sequences, options.sampler), maxlen=0)
        results = [reply.text if is_text(x) else reply.ids for x, (_, reply) in zip(each, sequences, strict=True)]
        return results[0] if is_one_prompt(prompts) else results

    def _sequence(self, prompt: Prompt, options: Options) -> tuple[np.ndarray, Reply]:
        """Returns a prompt's checked ids, and its reply, which is empty so far."""
        ids = self._ids(prompt, options.variables, self.context)
        if not len(ids):
            raise ValueError("a prompt needs at least one token")
        check_length(len(ids), self.context, spare=1)
        limit = min(options.max_tokens, self.context - len(ids))
        if not (options.stop or is_text(prompt)):
            return ids, Reply(limit, self.end_tokens, None, ())
        # A special token has no text in a reply, so a stop string that is one becomes an end token.
        special = self._text().special_ids
        end_tokens = {*self.end_tokens, *(special[stop] for stop in options.stop if stop in special)}
        return ids, Reply(limit, end_tokens, detokenizer_of(self._text(), is_chat(prompt)), options.stop)

    def _run(self, sequences: Sequence[tuple[np.ndarray, Reply]], sampler: Sampler) -> Iterator[tuple[list[int], str]]:
        """Fills the replies, a batch at a time, and yields their ids and text as they become final."""
        totals = [len(ids) + reply.limit for ids, reply in sequences]
        for indices in batches(totals):
            prompts, replies = zip(*(sequences[index] for index in indices), strict=True)
            if not (steps := max(reply.limit for reply in replies)):
                continue
            buckets = Buckets.of(len(prompts), max(map(len, prompts)), max(totals[index] for index in indices))
            padded = [*indices, *[indices[0]] * (buckets.batch - len(indices))]
            rows, own = [sequences[index][0] for index in padded], sampler.for_prompts(padded)
            for tokens in generation.generate(
                self.decoder, rows, steps, buckets, own, self.cache_format, self._shows_progress
            ):
                yield from (r.add(token) for r, token in zip(replies, tokens.tolist(), strict=False) if not r.is_done)
                if all(reply.is_done for reply in replies):
                    break

    def _rows(self, text_or_tokens: Any, length: int, context: int) -> list[np.ndarray]:
        if is_one_prompt(text_or_tokens):
            tokens = self._ids(text_or_tokens, {})
            return scoring.windows(tokens, min(length, context), self._tokenizer.start if self._tokenizer else [])
        rows = [self._ids(row, {}) for row in text_or_tokens]
        check_length(max(map(len, rows), default=0), context)
        return rows

    def _ids(self, prompt: Any, variables: Mapping[str, Any], limit: int | None = None) -> np.ndarray:
        if isinstance(prompt, str):
            prompt = self._text().encode(prompt, limit)
        elif is_chat(prompt):
            prompt = self._text().encode_chat(prompt, variables, limit)
        return checked_ids(prompt, self.vocab_size)

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("the model has no tokenizer.json, so it takes token ids, and no text or stop strings")
        return self._tokenizer
