"""Defines `Tokenizer`, which encodes prompts and chats, and decodes ids."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from jax_blockscale.models.text import template
from jax_blockscale.models.text.control_tokens import ControlTokens

_CHARACTERS_A_TOKEN = 16  # more than text has on average


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """A `Tokenizer` holds a checkpoint's tokenizer.json, its chat templates, and the tokens that those name."""

    backend: tokenizers.Tokenizer
    templates: Mapping[str, str]
    named_tokens: Mapping[str, str]  # such as bos_token

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Returns a text's ids, after the token that starts every text if there is one. It may spell special tokens."""
        self._check(text, limit)
        return self.backend.encode(text).ids

    def encode_chat(
        self, messages: Sequence[template.Message], variables: Mapping[str, Any], limit: int | None = None
    ) -> list[int]:
        """Returns a chat's ids. Every control token among them is the template's, and none is a message's."""
        name = "tool_use" if variables.get("tools") and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise ValueError("the checkpoint has no chat template, so it takes only a plain prompt")
        control = self._control_tokens
        rendered = template.render(self.templates[name], messages, variables, self.named_tokens, control.texts.values())
        self._check(rendered.text, limit)
        return control.encode(rendered)

    def decode(self, ids: Sequence[int], continues: bool = False) -> str:
        """Returns the text of ids, less special tokens. Unless it `continues` another, it may lose a first space."""
        before, prefix = self._letter if continues else ([], "")
        return self.backend.decode([*before, *ids]).removeprefix(prefix)

    @property
    def start(self) -> list[int]:
        """Returns the ids that `encode` puts before every text."""
        return self.encode("")

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in self.backend.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self.backend.encode("a", add_special_tokens=False).ids
        return ids, self.backend.decode(ids)

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self.backend, "".join(self.templates.values()))

    def _check(self, text: str, limit: int | None) -> None:
        """Refuses what is no text, or is far past `limit` tokens, without taking the time to encode all of it."""
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError(f"the text is not valid Unicode, as if read in the wrong encoding: {error}") from error
        beginning = text if limit is None else text[: 2 * limit * _CHARACTERS_A_TOKEN]
        if limit and beginning != text and len(self.backend.encode(beginning)) > 2 * limit:
            raise ValueError(f"a prompt of {len(text)} characters is past the model's context of {limit} tokens")
