"""Defines `Tokenizer`, which encodes prompts and chats by a checkpoint's own files."""

import dataclasses
import functools
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from jax_blockscale.models.settings import Settings
from jax_blockscale.models.text import template

_CHARACTERS_A_TOKEN = 16  # more than text has on average


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """A `Tokenizer` holds a checkpoint's tokenizer.json, its chat template, and the tokens that the template names."""

    backend: tokenizers.Tokenizer
    chat_template: str | None
    named_tokens: Mapping[str, str]  # such as bos_token

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns the tokenizer in a folder, or None if that has none."""
        if not (path := folder / "tokenizer.json").exists():
            return None
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library has no class of its own
            raise ValueError(f"{path} is not a tokenizer: {error}") from error
        # Training scripts often save these settings, which would change a prompt without a word.
        backend.no_truncation()
        backend.no_padding()
        config = Settings.read(folder / "tokenizer_config.json")
        _add_listed_tokens(backend, config.section("added_tokens_decoder"))
        named = {**Settings.read(folder / "special_tokens_map.json").values, **config.values}
        named = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
        named = {key: token for key, token in named.items() if key.endswith("_token") and isinstance(token, str)}
        return cls(backend, _chat_template(folder, config), named)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Returns a text's ids, after the token that starts every text if there is one. It may spell special tokens."""
        self._check(text, limit)
        return self.backend.encode(text).ids

    def encode_chat(
        self, messages: Sequence[template.Message], variables: Mapping[str, Any], limit: int | None = None
    ) -> list[int]:
        """Returns a chat's ids. Every control token among them is the template's, and none is a message's."""
        if self.chat_template is None:
            raise ValueError("the checkpoint has no chat template, so it takes only a plain prompt")
        control = self._control_tokens
        text, masked = template.render(self.chat_template, messages, variables, self.named_tokens, control.values())
        self._check(text, limit)
        ids, encoded = (self.backend.encode(each, add_special_tokens=False) for each in (text, masked))
        # A normalizer may make a control token of other characters, so the template's must be spelled exactly.
        own = [
            (token, start, stop)
            for token, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True)
            if token in control and control[token] in masked[start:stop]
        ]
        if [token for token in ids.ids if token in control] == [token for token, _, _ in own]:
            return ids.ids
        return self._encode_around(text, own)

    def decode(self, ids: Sequence[int], continues: bool = False) -> str:
        """Returns the text of ids, less special tokens. Unless it `continues` another, it may lose a first space."""
        before, prefix = self._letter if continues else ([], "")
        return self.backend.decode([*before, *ids]).removeprefix(prefix)

    @functools.cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self.backend.encode("a", add_special_tokens=False).ids
        return ids, self.backend.decode(ids)

    @property
    def start(self) -> list[int]:
        """Returns the ids that `encode` puts before every text."""
        return self.encode("")

    @functools.cached_property
    def _control_tokens(self) -> dict[int, str]:
        """Returns the special tokens, and the other added tokens that the template writes, such as DeepSeek's roles."""
        return {
            id: token.content
            for id, token in self.backend.get_added_tokens_decoder().items()
            if token.content.strip()
            and token.content != getattr(self.backend.model, "unk_token", None)  # any text may give that one
            and (
                token.special
                or token.content in (self.chat_template or "")
                or token.content in self.named_tokens.values()
            )
        }

    def _encode_around(self, text: str, own: Sequence[tuple[int, int, int]]) -> list[int]:
        """Encodes `text` as if it spelled no added token, but for the tokens `own`, each with its start and stop."""
        plain, marker = tokenizers.Tokenizer(self.backend.model), uuid.uuid4().hex
        plain.normalizer, plain.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        plain.add_special_tokens([marker])
        edges = [0, *(edge for _, *span in own for edge in span), len(text)]
        between = (text[start:stop] for start, stop in zip(edges[0::2], edges[1::2], strict=True))
        ids = plain.encode(marker.join(between)).ids
        marker_id, tokens = plain.token_to_id(marker), (token for token, _, _ in own)
        if spelled := [self._control_tokens[id] for id in ids if id in self._control_tokens and id != marker_id]:
            raise ValueError(
                f"a message has the text {spelled[0]!r}, which this tokenizer can only encode as a special token"
            )
        return [next(tokens) if id == marker_id else id for id in ids]

    def _check(self, text: str, limit: int | None) -> None:
        """Refuses a text that is far past `limit` tokens, without taking the time to encode all of it."""
        text.encode()  # its error shows a lone surrogate, where the library's blames the type
        beginning = text if limit is None else text[: 2 * limit * _CHARACTERS_A_TOKEN]
        if limit and beginning != text and len(self.backend.encode(beginning)) > 2 * limit:
            raise ValueError(f"a prompt of {len(text)} characters is past the model's context of {limit} tokens")


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: Settings) -> None:
    """Adds the tokens that only tokenizer_config.json has, as transformers does."""
    known = backend.get_added_tokens_decoder()
    for id in sorted(set(map(int, listed.values)) - known.keys()):
        token = listed.section(str(id))
        flags = {flag: token.flag(flag) for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")}
        backend.add_tokens([tokenizers.AddedToken(content := str(token.get("content")), **flags)])
        if backend.token_to_id(content) != id:
            listed.refuse(str(id), f"tokenizer.json gives that the id {backend.token_to_id(content)}")


def _chat_template(folder: Path, config: Settings) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise ValueError(f"{path} is not UTF-8: {error}") from error
    settings = config if config.get("chat_template") else Settings.read(folder / "chat_template.json")
    source = settings.get("chat_template")
    if isinstance(source, list) and all(isinstance(each, dict) for each in source):
        source = next((each.get("template") for each in source if each.get("name") == "default"), None)
    if not isinstance(source, str | None):
        settings.refuse("chat_template", "it must be a string, or a list of templates with names")
    return source
